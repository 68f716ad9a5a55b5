"""Reads this process's ancestors from /proc. Other systems reveal only the parent's PID."""

import os

from hwcfg import _core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SHELLS = (b"sh", b"bash", b"dash", b"zsh", b"ksh", b"csh", b"tcsh", b"fish")


def read_proc_file(pid: int, name: str) -> bytes | None:
    """Returns the contents of /proc/PID/NAME, or None if it cannot be read."""
    return _core.read_file(None, f"proc/{pid}/{name}")


def in_interactive_shell() -> bool:
    """Whether this process's session leader is a shell that was given no script or command."""
    leader = os.getsid(0) if hasattr(os, "getsid") else 0
    program, *arguments = (read_proc_file(leader, "cmdline") or b"").rstrip(b"\0").split(b"\0")
    is_shell = os.path.basename(program).lstrip(b"-") in _SHELLS
    return is_shell and all(argument.startswith(b"-") for argument in arguments)


def pids() -> "Iterator[int]":
    """Yields the ancestors' PIDs, parent first. PID 1 is skipped, as every container has one."""
    pid = os.getppid()
    while pid > 1:
        yield pid
        fields = (read_proc_file(pid, "stat") or b"").rpartition(b")")[2].split()
        pid = int(fields[1]) if fields else 0


def variable_set_last(first: str, second: str) -> str | None:
    """Returns whichever of two environment variables was set closer to this process.

    An ancestor has `first` only if the value equals this process's, and `second` with any value.
    The result is None if the ancestors' environments do not show the order.
    """
    first_entry = os.fsencode(f"\0{first}={os.environ.get(first, '')}\0")
    second_prefix = os.fsencode(f"\0{second}=")
    for pid in pids():
        environment = b"\0" + (read_proc_file(pid, "environ") or b"")
        has_first, has_second = first_entry in environment, second_prefix in environment
        if not (has_first and has_second):
            return second if has_first else first if has_second else None
    return None
