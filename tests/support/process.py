"""Runs code in a new interpreter, to test the dynamic loader, environment or import order."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import unittest


def environment(changes=None):
    """Returns this process's environment with `changes` applied. None unsets a variable."""
    merged = {**os.environ, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def unshared(namespace):
    """Returns a prefix that runs a command as root in a new namespace, such as "net"."""
    start = ["unshare", "--map-root-user", f"--{namespace}"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*start, "true"], capture_output=True).returncode
    ):
        raise unittest.SkipTest(f"not permitted to create a {namespace} namespace")
    return start


def preloading(source, folder):
    """Compiles a C file into a library in `folder`, and returns the LD_PRELOAD that loads it."""
    library = folder / f"{source.stem}.so"
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}"}


def run_python(*arguments, env=None, timeout=120, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment({"PYTHONUTF8": "1", **(env or {})}),
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        check=False,
        **options,
    )


def run_hwcfg(*arguments, **options):
    return run_python("-m", "hwcfg", *arguments, **options)


def evaluate(code, **options):
    """Runs `code` in a new process with hwcfg imported, and returns its `result` through JSON."""
    program = f"import hwcfg\n{textwrap.dedent(code)}\nimport json\nprint(json.dumps(result))"
    done = run_python("-c", program, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
