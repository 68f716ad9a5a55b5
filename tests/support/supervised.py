"""Runs jobs under the supervisor with a stand-in watcher, and the same jobs without it."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

TIMEOUT = 60
# Each watcher is the body of a function of `job`, `supervisor` and `events`.
READ_EVENTS = """
seen = []
while not seen or seen[-1][0] != job:
    seen.append(tuple(memoryview(os.read(events, 8)).cast("i")))
"""
# Takes every signal, and prints its number. It starts with its pid, and ends with its input.
SIGNAL_PRINTER = """
import os, signal, _thread
signals = signal.valid_signals()
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
_thread.start_new_thread(lambda: (os.read(0, 1), os._exit(0)), ())
print(os.getpid(), flush=True)
while True:
    print(int(signal.sigwaitinfo(signals).si_signo), flush=True)
"""


def python(code):
    return [sys.executable, "-S", "-c", textwrap.dedent(code)]


def supervised(command, watcher=READ_EVENTS, setup=""):
    """Returns the command line that runs `command` through run_job()."""
    body = textwrap.indent(textwrap.dedent(watcher), "    ")
    program = (
        f"import os, sys\n{textwrap.dedent(setup)}\n"
        f"def watch(job, supervisor, events):\n{body}\n"
        "from hwcfg._watch.supervisor import run_job\n"
        "sys.exit(run_job(sys.argv[1:], watch))"
    )
    return [sys.executable, "-c", program, *command]


def outcome(command, **options):
    """Returns the status and the two outputs of a command."""
    options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
    done = subprocess.run(command, capture_output=True, timeout=TIMEOUT, **options)
    return done.returncode, done.stdout, done.stderr


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def proc_file(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def stat_of(pid):
    """Returns the state, the parent, the process group, the session and so on."""
    return proc_file(pid, "stat").rpartition(b")")[2].decode().split()


def state_of(pid):
    """Returns a letter such as "T" for stopped. A process that has gone counts as a zombie."""
    return (stat_of(pid) or ["Z"])[0]


def children_of(pid):
    return [int(child) for child in proc_file(pid, f"task/{pid}/children").split()]


def watcher_of(supervisor):
    def find():
        return [c for c in children_of(supervisor) if proc_file(c, "cmdline") == b"job-watcher\0"]

    return wait_until(find)[0]


def kill_session(session):
    for name in filter(str.isdigit, os.listdir("/proc")):
        if stat_of(name)[3:4] == [str(session)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(name), signal.SIGKILL)


def read_line(stream):
    assert select.select([stream], [], [], TIMEOUT)[0], "no line came"
    return stream.readline().decode().strip()


@contextlib.contextmanager
def running(command, **options):
    """Starts a command in a session of its own with three pipes, and leaves nothing behind."""
    options = {**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE), **options}
    with subprocess.Popen(command, bufsize=0, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            kill_session(process.pid)
