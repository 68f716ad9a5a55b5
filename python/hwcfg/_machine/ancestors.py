"""The processes above this one. Only Linux tells of more than the parent's number."""

import os

from hwcfg import _core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SHELLS = (b"sh", b"bash", b"dash", b"zsh", b"ksh", b"csh", b"tcsh", b"fish")


def file_of(pid: int, file: str) -> bytes | None:
    return _core.read_file(None, f"proc/{pid}/{file}")


def in_interactive_shell() -> bool:
    """Whether this process's session is led by a shell that was given no script or command."""
    leader = os.getsid(0) if hasattr(os, "getsid") else 0
    program, *arguments = (file_of(leader, "cmdline") or b"").rstrip(b"\0").split(b"\0")
    is_shell = os.path.basename(program).lstrip(b"-") in _SHELLS
    return is_shell and all(argument.startswith(b"-") for argument in arguments)


def upward() -> "Iterator[int]":
    """From the parent on. Process 1 is left out, as every container has its own."""
    pid = os.getppid()
    while pid > 1:
        yield pid
        fields = (file_of(pid, "stat") or b"").rpartition(b")")[2].split()
        pid = int(fields[1]) if fields else 0


def set_later(first: str, second: str) -> str | None:
    """Which of two variables entered this process's environment last, if its ancestors show that.

    `first` counts only with the value that it has here, and `second` with any.
    """
    entry, name = (
        os.fsencode(f"\0{first}={os.environ.get(first, '')}\0"),
        os.fsencode(f"\0{second}="),
    )
    for pid in upward():
        variables = b"\0" + (file_of(pid, "environ") or b"")
        has_first, has_second = entry in variables, name in variables
        if not (has_first and has_second):
            return second if has_first else first if has_second else None
    return None
