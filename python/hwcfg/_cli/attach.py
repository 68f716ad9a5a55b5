"""`hwcfg run --pid` watches a job that is already running."""

import os
import signal

from hwcfg import _core
from hwcfg._cli.render.live_view import LiveView, terminal_of_standard_error
from hwcfg._watch.record import Record
from hwcfg._watch.watcher import watch_process


def run(pid: int, out: str | None) -> int:
    """Returns the exit status. Raises ValueError if the process cannot be watched."""
    terminal = terminal_of_standard_error()
    greeting = [f"hwcfg: Watching process {pid}. Ctrl-C ends the watch, and the job goes on."]
    if terminal and _writes_to(pid, terminal):
        # Redrawing would erase the lines that the job prints.
        greeting.append("hwcfg: The job prints to this terminal. Use another for the live view.")
        terminal = None
    view = LiveView(redraws=terminal is not None)

    def greet() -> None:
        """Greets only once the watch has begun, since the process may be refused before that."""
        while greeting:
            view.say(greeting.pop(0))

    def on_sample(record: Record) -> None:
        greet()
        view.update(record)

    def say(line: str) -> None:
        greet()
        view.say(line)

    # After Ctrl-Z and `fg`, the lines above the cursor are the shell's.
    previous_handler = signal.signal(signal.SIGCONT, lambda *_: view.forget())
    try:
        explanation = watch_process(pid, out, on_sample=on_sample, say=say)
    finally:
        view.close()
        signal.signal(signal.SIGCONT, previous_handler)
    return 0 if explanation.ok else 1


def _writes_to(pid: int, terminal: str) -> bool:
    outputs = (_core.read_link(None, f"proc/{pid}/fd/{descriptor}") for descriptor in (1, 2))
    return os.fsencode(terminal) in outputs
