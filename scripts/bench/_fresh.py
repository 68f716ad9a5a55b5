"""Measures code inside a fresh interpreter."""

import json
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from typing import Any


def result_of(code: str, env: Mapping[str, str] | None = None) -> Any:
    """Runs `code` in a new interpreter, and returns the value that it assigns to `result`."""
    program = f"{textwrap.dedent(code)}\nimport json\nprint(json.dumps(result))"
    return json.loads(
        subprocess.check_output([sys.executable, "-c", program], env=env, timeout=300)
    )


def seconds(statements: str, env: Mapping[str, str] | None = None) -> float:
    """Returns how long the statements take, not counting the interpreter's startup."""
    timed = f"from time import perf_counter\nstart = perf_counter()\n{statements}\n"
    return float(result_of(f"{timed}result = perf_counter() - start", env))


def peak_bytes(statements: str) -> float:
    """Returns the peak resident memory of an interpreter that runs the statements."""
    status = "status = open('/proc/self/status').read()"
    return (
        float(result_of(f"{statements}\n{status}\nresult = status.split('VmHWM:')[1].split()[0]"))
        * 1024
    )
