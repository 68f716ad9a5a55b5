"""The C sampler against real processes, whose accounts of themselves are the expected values."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from hwcfg import _core
from hwcfg._watch.recorder import Recorder
from hwcfg._watch.roles import RANK_VARIABLES, WORKER_NAME, Roles
from hwcfg._watch.sample import ProcessUsage, System
from support import REPOSITORY
from support.process import environment
from support.records import MIB

pytestmark = pytest.mark.linux

PRELUDE = """
import json, os, resource, subprocess, sys, threading, time
def report(value=None):
    os.write(1, json.dumps(value).encode() + b"\\n")
def pause(value=None):
    report(value)
    if not os.read(0, 1):
        os._exit(0)
def rename(name):
    with open("/proc/self/comm", "wb") as file:
        file.write(name)
"""


class Watched:
    """A program that stops at each pause() until the test has looked at it."""

    def __init__(self, process):
        self.process, self.sampler = process, _core.new_sampler()
        self.answer = json.loads(process.stdout.readline())
        assert self.sampler.follow(process.pid, 0, RANK_VARIABLES, WORKER_NAME) == "found"
        self.recorder = Recorder(self.sampler, os.devnull, print, attached=True)
        self.record = self.recorder.record
        self.sample()

    def sample(self):
        self.sampler.wait_until(self.sampler.now() + 0.002)
        time.sleep(0.002)
        self.recorder.take_sample()
        return self.record.samples[-1]

    def step(self):
        self.process.stdin.write(b"x")
        self.answer = json.loads(self.process.stdout.readline())
        return self.sample()

    def sample_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(sample := self.sample()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return sample

    def id_of(self, pid):
        return next(p.id for p in self.record.processes.values() if p.pid == pid)


@pytest.fixture
def watch():
    with contextlib.ExitStack() as stack:

        def start(code, env=None):
            command = [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(code)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            process = subprocess.Popen(
                command, env=environment(env), start_new_session=True, **pipes
            )
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            return Watched(process)

        yield start


def test_c_and_python_list_the_same_fields():
    text = (REPOSITORY / "csrc/decode/sample.h").read_text()
    names = [word[2:-1] for word in text.split() if word.startswith("X(")]
    assert names == [*System._fields, *ProcessUsage._fields]


def test_counters_match_what_the_process_did(watch):
    job = watch("""
        pause()
        start = time.process_time()
        block = b"x" * (64 << 20)
        files = [open(os.devnull, "wb", buffering=0) for _ in range(50)]
        files[0].write(block)
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        while time.process_time() < start + 0.2:
            pass
        pause([time.process_time() - start, len(os.listdir("/proc/self/fd")) - 1])
    """)
    before, after = job.record.samples[0], job.step()
    seconds, open_files = job.answer
    usage = after.processes[0]
    assert before.system.cpu_ms <= 10
    assert usage.cpu_ms == after.system.cpu_ms == pytest.approx(1000 * seconds, abs=30)
    assert (after.system.job_bytes - before.system.job_bytes) / MIB == pytest.approx(64, abs=3)
    assert 64 * MIB <= usage.written_bytes < 64 * MIB + 100
    assert (usage.open_files, usage.open_files_limit) == (open_files, 100)
    assert after.system.open_files_percent == open_files
    assert after.system.cpus == len(os.sched_getaffinity(0))


def test_the_work_of_children_counts_once_whether_or_not_they_were_seen(watch):
    job = watch("""
        def child(seen):
            if os.fork() == 0:
                while time.process_time() < 0.15:
                    pass
                os.write(os.open(os.devnull, os.O_WRONLY), bytes(1 << 20))
                if seen:
                    pause()
                os._exit(0)
            os.wait()
        pause()
        child(seen=True)
        child(seen=False)
        pause(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
    """)
    assert len(job.step().processes) == 2
    job.process.stdin.write(b"x")
    children_seconds = json.loads(job.process.stdout.readline())
    job.sample()
    system = job.sample().system
    assert system.cpu_ms == pytest.approx(1000 * children_seconds, abs=70)
    assert system.written_bytes // MIB == 2


def test_a_fork_is_charged_only_for_the_pages_that_it_copies(watch):
    job = watch("""
        block = bytearray(b"x") * (96 << 20)
        pause()
        if os.fork() == 0:
            pause(os.getpid())
            block[: 48 << 20 : 4096] = bytes(12288)
            # The sampler walks the pages only once the memory in use has grown.
            extra = b"x" * (64 << 20)
            pause()
        os.wait()
    """)
    alone, shared = job.record.samples[0], job.step()
    child = job.id_of(job.answer)
    assert shared.processes[child].anonymous_kib >> 10 >= 96
    assert (shared.system.job_bytes - alone.system.job_bytes) / MIB < 8
    job.step()
    copied = job.sample_until(lambda sample: sample.processes[child].copied_kib > 8 << 10)
    assert copied.processes[child].copied_kib / 1024 == pytest.approx(48, abs=6)


def test_ranks_and_workers_are_told_apart_and_nothing_else_is_kept(watch):
    rank = f"{PRELUDE}os.fork() or rename(b'pt_data_worker'); time.sleep(100)"
    job = watch(
        f"""
        for number in (4, 5):
            variables = {{**os.environ, "RANK": str(number), "TOKEN": "secret"}}
            subprocess.Popen([sys.executable, "-S", "-c", {rank!r}, "secret"], env=variables)
        pause()
        """,
        env={"RANK": "1"},
    )
    job.sample_until(lambda s: sum(map(Roles(job.record).is_worker, s.processes)) == 2)
    labels = [Roles(job.record).label(process).split(" (")[0] for process in job.record.processes]
    assert sorted(labels[1:]) == [
        *("a loader worker of rank 4", "a loader worker of rank 5", "rank 4", "rank 5")
    ]
    assert Roles(job.record).rank_of(0) is None
    assert "secret" not in repr(job.record.entries())


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({"SLURM_PROCID": "0"}, None),
        ({"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967291"}, None),
        ({"SLURM_PROCID": "3", "SLURM_STEP_ID": "0"}, 3),
        ({"SLURM_PROCID": "3", "SLURM_STEP_ID": "0", "OMPI_COMM_WORLD_RANK": "7"}, 7),
        ({"RANK": "first", "MY_RANK": "2"}, None),
    ],
)
def test_only_a_launchers_variable_gives_a_rank(watch, variables, rank):
    assert watch("pause()", env=variables).record.processes[0].rank == rank


def test_a_child_of_another_thread_is_found(watch):
    job = watch("""
        def start():
            report(subprocess.Popen(["sleep", "100"]).pid)
            time.sleep(100)
        threading.Thread(target=start).start()
    """)
    job.sample_until(lambda sample: len(sample.processes) == 2)
    assert job.record.processes[job.id_of(job.answer)].parent == 0


@pytest.mark.parametrize(
    ("ending", "status"), [("os._exit(3)", 3 << 8), ("os.kill(os.getpid(), 9)", 9)]
)
def test_the_status_of_a_grandchild_is_read(watch, ending, status):
    job = watch(f"""
        if os.fork() == 0:
            pause(os.getpid())
            report()
            {ending}
        time.sleep(100)
    """)
    child = job.id_of(job.answer)
    job.step()
    job.sample_until(lambda _: child in job.record.exits)
    assert job.record.exits[child].status == status
    # Its parent never reaps it, and the zombie must not be taken for a new process.
    assert list(job.sample().processes) == [0] and len(job.record.processes) == 2


def test_a_process_whose_main_thread_has_ended_is_still_alive(watch):
    job = watch("""
        import ctypes
        pause()
        threading.Thread(target=lambda: (time.sleep(0.05), pause())).start()
        ctypes.CDLL(None).pthread_exit(None)
    """)
    job.step()
    job.sample_until(lambda sample: sample.processes[0].state == ord("Z"))
    assert not job.record.exits


def test_a_name_with_brackets_and_control_bytes_stays_text(watch):
    job = watch("rename(b') Z 1 \\x1b[2J\\n\\xff('); pause()")
    assert job.record.processes[0].name == ") Z 1 \x1b[2J\n\\xff("
    assert not job.record.exits
    assert Roles(job.record).label(0).isprintable()


def test_a_sleeping_worker_is_told_from_an_idle_one(watch):
    job = watch("""
        import select
        pids = []
        for wait in (lambda: time.sleep(100), lambda: select.poll().poll(100_000)):
            pids.append(os.fork())
            if pids[-1] == 0:
                rename(b"pt_data_worker")
                wait()
        pause(pids)
    """)
    if _core.read_file(None, f"proc/{job.process.pid}/wchan") is None:
        pytest.skip("this kernel does not say where a process waits")
    sleeping, idle = map(job.id_of, job.answer)
    sample = job.sample_until(lambda sample: sample.processes[sleeping].other_wait_ms > 50)
    assert sample.processes[idle].other_wait_ms == 0


def test_a_sampler_leaves_no_descriptor_open(watch):
    job = watch("pause()")
    before = set(os.listdir("/proc/self/fd"))
    sampler = _core.new_sampler()
    assert set(os.listdir("/proc/self/fd")) == before
    sampler.follow(job.process.pid, 0, RANK_VARIABLES, WORKER_NAME)
    sampler.sample()
    assert len(os.listdir("/proc/self/fd")) > len(before)
    del sampler
    assert set(os.listdir("/proc/self/fd")) == before


def test_a_script_is_known_to_be_a_shell(watch, tmp_path):
    script = tmp_path / "train.sh"
    script.write_text("#!/bin/sh\necho 0\nread line\n")
    script.chmod(0o755)
    first = watch(f"os.execv({str(script)!r}, ['train.sh'])").record.processes[0]
    assert (first.name, first.is_shell) == ("train.sh", True)


def test_an_environment_that_was_empty_is_read_again(watch):
    """A process has no environment for a moment during exec(). This one has none for longer."""
    third = f"{PRELUDE}pause()"
    execute = "os.execve(sys.executable, [sys.executable, '-S', '-c', {!r}], {})"
    second = f"{PRELUDE}pause(); {execute.format(third, {'RANK': '3'})}"
    job = watch(execute.format(second, {}))
    assert job.record.processes[0].rank is None
    job.step()
    assert job.record.processes[0].rank == 3
