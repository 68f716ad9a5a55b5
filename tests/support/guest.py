"""Creates real cgroups, for the tests that scripts/kernel_check.sh runs in a QEMU guest."""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from support.process import environment

TOP = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "cpu", "cpuset")
_PERIOD_US = 100_000
_numbers = itertools.count()


class Outcome(NamedTuple):
    status: int  # -9 for a program that the kernel killed
    output: str  # standard output and standard error together
    oom_kills: int  # in the whole group
    peak_bytes: int  # of the whole group, with its page cache


def in_guest() -> bool:
    """Returns whether this process runs in the guest that scripts/kernel_check.sh boots."""
    arguments = Path("/proc/cmdline")
    return arguments.exists() and "hwcfg_test_guest" in arguments.read_text().split()


def has_version_2() -> bool:
    return (TOP / "cgroup.controllers").exists()


def node_bytes(node) -> int:
    words = Path(f"/sys/devices/system/node/node{node}/meminfo").read_text().split()
    return int(words[words.index("MemTotal:") + 1]) << 10


class Group(NamedTuple):
    """One cgroup. Under cgroup v1 it has a separate folder for each controller."""

    path: str

    def folder(self, controller) -> Path:
        return TOP / self.path if has_version_2() else TOP / controller / self.path

    def folders(self) -> set[Path]:
        return {*map(self.folder, _CONTROLLERS)}

    def file(self, in_version_2, in_version_1=None) -> Path:
        name = in_version_2 if has_version_2() else in_version_1 or in_version_2
        return self.folder(name.partition(".")[0]) / name

    def joining(self) -> list[str]:
        """Returns a command prefix that runs the rest of the command in this cgroup."""
        steps = [f"echo $$ >{folder}/cgroup.procs" for folder in self.folders()]
        return ["sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]

    def counters(self) -> tuple[int, int]:
        """Returns the cgroup's number of OOM kills and its peak memory in bytes."""
        events = self.file("memory.events", "memory.oom_control").read_text()
        kills = dict(line.split() for line in events.splitlines())["oom_kill"]
        return int(kills), int(self.file("memory.peak", "memory.max_usage_in_bytes").read_text())


@contextlib.contextmanager
def new_group(parent=None, *, name="test", memory=None, quota=None, cpus=None, nodes=None):
    """Yields a new Group with the given limits.

    `memory` is in bytes, `quota` is in CPUs, and `cpus` and `nodes` are lists such as "0-3".
    """
    assert in_guest(), "cgroups are made only in the guest of scripts/kernel_check.sh"
    group = Group(f"{parent.path + '/' if parent else ''}{name}_{next(_numbers)}")
    if parent and has_version_2():
        parent.file("cgroup.subtree_control").write_text("+memory +cpu +cpuset")
    with contextlib.ExitStack() as stack:
        for folder in group.folders():
            folder.mkdir()
            stack.callback(folder.rmdir)
        if memory:
            group.file("memory.max", "memory.limit_in_bytes").write_text(str(memory))
        if quota:
            group.file("cpu.max", "cpu.cfs_quota_us").write_text(str(int(quota * _PERIOD_US)))
        if cpus:
            group.file("cpuset.cpus").write_text(cpus)
        if nodes:
            group.file("cpuset.mems").write_text(nodes)
        yield group


def run_in(group, programs, *, through=(), env=None, timeout=1800) -> list[Outcome]:
    """Runs Python source strings concurrently in `group`. `through` prefixes each command."""
    with contextlib.ExitStack() as stack:
        started = []
        for program in programs:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [*group.joining(), *through, sys.executable, "-c", textwrap.dedent(program)]
            process = subprocess.Popen(command, env=environment(env), stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((process, log))
        for process, log in started:
            process.wait(timeout)
            log.seek(0)
        counters = group.counters()
        return [Outcome(process.returncode, log.read(), *counters) for process, log in started]


def answers_in(group, programs, **options) -> list:
    """Runs the programs, asserts that all succeed, and returns the JSON that each one printed."""
    outcomes = run_in(group, programs, **options)
    assert not any(outcome.status for outcome in outcomes), outcomes
    return [json.loads(outcome.output) for outcome in outcomes]


def run_together(programs, limit_bytes, **options) -> list[Outcome]:
    """Runs Python source strings concurrently in one new cgroup with a memory limit."""
    with new_group(memory=limit_bytes) as group:
        return run_in(group, programs, **options)


def run_limited(program, limit_bytes, **options) -> Outcome:
    """Runs one Python program, given as source, in a new cgroup with a memory limit."""
    return run_together([program], limit_bytes, **options)[0]
