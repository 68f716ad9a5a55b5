"""Decodes a status from waitpid() by Linux's rules, on whichever system the record is read."""

SIGABRT, SIGBUS, SIGKILL, SIGSEGV, SIGPIPE, SIGTERM = 6, 7, 9, 11, 13, 15
SIGXCPU, SIGXFSZ = 24, 25
_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)


def signal_name(number: int) -> str:
    names = _NAMES.split()
    return f"SIG{names[number - 1]}" if 0 < number <= len(names) else f"signal {number}"


def signal_of(status: int | None) -> int | None:
    """Returns the signal that ended the process, or None if it exited or its status is unknown."""
    return (status or 0) & 0x7F or None


def exit_code_of(status: int | None) -> int | None:
    return None if status is None or signal_of(status) else status >> 8 & 0xFF


def describe(status: int | None) -> str:
    """Returns words that follow a subject: "exited with status 1" or "was ended by SIGTERM"."""
    if number := signal_of(status):
        return f"was ended by {signal_name(number)}"
    return "ended" if status is None else f"exited with status {exit_code_of(status)}"
