"""Reads the Python stacks of a job's processes with py-spy, where it is installed and permitted."""

import json
import os
import shutil
import subprocess
import sysconfig

from hwcfg._base.child import run_command
from hwcfg._watch.record import Process, Stack

_TIMEOUT_SECONDS = 10
_MAX_FRAMES = 40


def _find_py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def _main_frames(dump: bytes, pid: int) -> list[str]:
    """Takes only functions, file names and lines. The rest of a dump can hold the arguments."""
    threads = json.loads(dump)
    # Without pausing the process py-spy may not learn the threads' ids. It lists the first last.
    is_main = [t for t in threads if t["os_thread_id"] == pid or t["thread_name"] == "MainThread"]
    frames = (is_main or threads)[-1]["frames"][:_MAX_FRAMES]
    return [
        f"{frame['name']} ({_short_path(frame['filename'])}:{frame['line']})"[:200]
        for frame in frames
    ]


def _short_path(path: str) -> str:
    """Returns a library's file by its path below site-packages, and any other by its name alone."""
    _, separator, below = path.rpartition("-packages/")
    return below if separator else os.path.basename(path)


def read_stack(process: Process, time: float) -> Stack:
    """Returns the stack of the process's main thread, without pausing the process."""
    py_spy = _find_py_spy()
    if not py_spy:
        return Stack(process.id, time, [], "py-spy is not installed (it is the extra 'stacks')")
    command = [py_spy, "dump", "--nonblocking", "--json", "--pid", str(process.pid)]
    try:
        done = run_command(command, timeout=_TIMEOUT_SECONDS)
        if done.returncode == 0:
            return Stack(process.id, time, _main_frames(done.stdout, process.pid))
    except (LookupError, OSError, TypeError, ValueError, subprocess.TimeoutExpired):
        return Stack(process.id, time, [], "py-spy failed")
    if b"permission denied" in (done.stdout + done.stderr).lower():
        reason = "py-spy may not read them without CAP_SYS_PTRACE or kernel.yama.ptrace_scope=0"
        return Stack(process.id, time, [], reason)
    return Stack(process.id, time, [], "py-spy found no Python stack")
