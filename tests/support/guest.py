"""Real memory limits, for the tests that scripts/kernel_check.sh runs in a guest of their own."""

import contextlib
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from support.process import environment


class Outcome(NamedTuple):
    status: int  # -9 for a program that the kernel killed
    output: str  # standard output and standard error together
    oom_kills: int  # in the whole group
    peak_bytes: int  # of the whole group, with its page cache


def in_guest() -> bool:
    """Whether this is the kernel that scripts/kernel_check.sh boots."""
    arguments = Path("/proc/cmdline")
    return arguments.exists() and "hwcfg_test_guest" in arguments.read_text().split()


def run_together(programs, limit_bytes, *, env=None, timeout=1800) -> list[Outcome]:
    """Runs Python programs, given as source, at once in one new cgroup with a memory limit."""
    assert in_guest(), "cgroups are made only in the guest of scripts/kernel_check.sh"
    with contextlib.ExitStack() as stack:
        group = Path(tempfile.mkdtemp(dir="/sys/fs/cgroup"))
        stack.callback(group.rmdir)
        group.chmod(0o755)
        (group / "memory.max").write_text(str(limit_bytes))
        join = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]
        started = []
        for program in programs:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [*join, sys.executable, "-c", textwrap.dedent(program)]
            process = subprocess.Popen(command, env=environment(env), stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((process, log))
        for process, log in started:
            process.wait(timeout)
            log.seek(0)
        events = dict(line.split() for line in (group / "memory.events").read_text().splitlines())
        counters = int(events["oom_kill"]), int((group / "memory.peak").read_text())
        return [Outcome(process.returncode, log.read(), *counters) for process, log in started]


def run_limited(program, limit_bytes, **options) -> Outcome:
    """Runs one Python program, given as source, in a new cgroup with a memory limit."""
    return run_together([program], limit_bytes, **options)[0]
