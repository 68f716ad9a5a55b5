"""Runs a function in a fresh interpreter, for work that starts CUDA or may hang in a driver."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from hwcfg._base import no_fork
from hwcfg._base.errors import DeviceError

TIMEOUT_VARIABLE = "HWCFG_GPU_TIMEOUT"
_DEFAULT_SECONDS = 30.0
_MAX_SECONDS = 86400

# The first line keeps the working folder from shadowing a module. The answer gets a descriptor of
# its own because drivers print, and os._exit skips their teardown, which can hang.
_PROGRAM = """\
import sys; sys.path[:] = sys.argv[3:]
import importlib, json, os
answer = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
module, _, name = sys.argv[1].partition(":")
try:
    reply = {"value": getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))}
except Exception as error:
    reply = {"error": f"{type(error).__name__}: {error}"}
answer.write("\\n" + json.dumps(reply))
answer.flush()
os._exit(0)
"""


class ChildError(DeviceError):
    """The child gave no answer. The text continues a sentence: "the child process ..."."""


def deadline() -> float:
    """The seconds that a child is given."""
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    if not text:
        return _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MAX_SECONDS:
            return float(text)
    raise ValueError(
        f"{TIMEOUT_VARIABLE} must be a number of seconds above 0 and up to {_MAX_SECONDS}, "
        f"not {text!r}"
    )


def call(
    function: str,
    *arguments: object,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    site: bool = True,
) -> Any:
    """The value of "module:name" for these arguments, both by way of JSON; else ChildError.

    `env` adds to the environment. `site=False` starts sooner and runs none of the user's start-up
    code, but leaves out what .pth files and a virtual environment's prefix provide.
    """
    seconds = deadline() if timeout is None else timeout
    if not sys.executable or getattr(sys, "frozen", False):
        raise ChildError("could not start, as this program has no Python interpreter to run")
    home = os.path.dirname(os.path.dirname(__file__))
    paths = [path for path in (*sys.path, home) if path and isinstance(path, str)]
    options = [] if site else ["-S"]
    command = [sys.executable, *options, "-c", _PROGRAM, function, json.dumps(arguments), *paths]
    try:
        with no_fork:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, **(env or {})},
            )
    except OSError as error:
        raise ChildError(f"could not start ({error})") from error
    try:
        output, errors = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        setting = f" ({TIMEOUT_VARIABLE} sets the deadline)" if timeout is None else ""
        raise ChildError(f"gave no answer in {seconds:g} s and was ended{setting}") from None
    finally:
        _end(child)
    return _value(output, errors, child.returncode)


def _end(child: "subprocess.Popen[bytes]") -> None:
    """A process stuck in the kernel survives even this, and is left behind."""
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout=1)
    # On Windows a thread may still be reading, and closing would wait for it.
    for pipe in (child.stdout, child.stderr):
        if pipe and os.name == "posix":
            pipe.close()


def _value(output: bytes, errors: bytes, status: int) -> Any:
    try:
        reply = json.loads(output.rpartition(b"\n")[2])
    except ValueError:
        reply = None
    if isinstance(reply, dict) and "value" in reply:
        return reply["value"]
    if isinstance(reply, dict) and "error" in reply:
        raise ChildError(f"failed with {reply['error']}")
    ending = f"crashed with signal {-status}" if status < 0 else f"exited with status {status}"
    last_words = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
    raise ChildError(f"{ending} ({last_words!r})" if last_words else ending)
