"""What `hwcfg run` costs a job, and how long `hwcfg explain` takes, on a quiet machine."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.harness import Row, alternate, at_least, at_most, milliseconds, timed
from hwcfg._watch.record_format import read_record
from support.long_runs import long_run
from support.records import save

_HWCFG = str(Path(sysconfig.get_path("scripts"), "hwcfg"))
_SETTLING_SECONDS, _MEASURED_SECONDS = 22, 120
# This has a launcher, ranks and four loader workers for each rank, all with a few threads. Every
# process runs, writes and faults between any two samples, so none can be skipped as idle.
_BUSY_JOB = """
import os, select, subprocess, sys, threading, time
processes, stop = int(sys.argv[1]), time.monotonic() + float(sys.argv[2])
if "RANK" not in os.environ:
    for rank in range(processes // 5):
        subprocess.Popen(sys.orig_argv, env={**os.environ, "RANK": str(rank)})
elif not all(os.fork() for _ in range(4)):
    with open("/proc/self/comm", "w") as name:
        name.write("pt_data_worker")
for _ in range(3):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
while time.monotonic() < stop:
    os.write(1, bytes(len(bytearray(1 << 18))))
    select.select([], [], [], 0.5)
"""
_TRAINING_JOB = """
import time, torch
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
torch.set_num_threads(1)
layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 2)
optimizer = torch.optim.AdamW(model.parameters())
batches = DataLoader(TensorDataset(torch.randn(3200, 64, 128)), 16, num_workers=2)
start = time.perf_counter()
for (batch,) in batches:
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(time.perf_counter() - start)
"""


class _Cost(NamedTuple):
    """CPU time is in seconds per second. Memory is that of the supervisor and the watcher."""

    ours: float
    psutil_basics: float
    psutil_all: float
    resident_bytes: int
    proportional_bytes: int


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """Reads the scheduler's own count, since psutil's comes in steps of 10 ms."""
    files = (path for p in processes for path in Path(f"/proc/{p.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in files) / 1e9


def _read(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.read().split()


def _psutil_sample(job: psutil.Process, known: dict[int, psutil.Process]) -> None:
    """Reads a sample's main facts: with psutil where it has them, and else from /proc."""
    for found in (job, *job.children(recursive=True)):
        process = known.setdefault(found.pid, found)
        with contextlib.suppress(psutil.Error), process.oneshot():
            process.name(), process.status(), process.cpu_times(), process.num_threads()
            process.memory_info(), process.io_counters(), process.num_fds()
            _read(f"/proc/{process.pid}/schedstat")
    psutil.virtual_memory(), psutil.disk_usage("/dev/shm"), psutil.disk_usage(".")
    for name in ("vmstat", "pressure/cpu", "pressure/memory", "pressure/io", "self/cgroup"):
        _read(f"/proc/{name}")


def _psutil_remaining_facts(known: dict[int, psutil.Process]) -> None:
    """Reads what else a sample holds. hwcfg refreshes these facts less often than once a second."""
    for process in known.values():
        with contextlib.suppress(psutil.Error, OSError):
            process.rlimit(psutil.RLIMIT_NOFILE), process.cpu_affinity()
            _read(f"/proc/{process.pid}/wchan")
            for thread in set(os.listdir(f"/proc/{process.pid}/task")) - {str(process.pid)}:
                _read(f"/proc/{process.pid}/task/{thread}/schedstat")


def _cost_of_watching(processes: int, folder: str) -> _Cost:
    seconds = _SETTLING_SECONDS + _MEASURED_SECONDS + 3
    job = [sys.executable, "-c", _BUSY_JOB, str(processes), str(seconds)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [_HWCFG, "run", "--", *job], cwd=folder, stdout=quiet, stderr=quiet
    ) as run:
        time.sleep(_SETTLING_SECONDS)
        supervisor = psutil.Process(run.pid)
        watcher, first = sorted(supervisor.children(), key=lambda p: p.name() != "job-watcher")
        assert len(first.children(recursive=True)) == processes
        ours, known = [supervisor, watcher], dict[int, psutil.Process]()
        start, ours_before, loop_before = time.monotonic(), _cpu_seconds(ours), time.thread_time()
        remaining_seconds = 0.0
        for second in range(1, _MEASURED_SECONDS + 1):
            _psutil_sample(first, known)
            before = time.thread_time()
            _psutil_remaining_facts(known)
            remaining_seconds += time.thread_time() - before
            time.sleep(max(start + second - time.monotonic(), 0))
        loop_seconds, elapsed = time.thread_time() - loop_before, time.monotonic() - start
        our_seconds = _cpu_seconds(ours) - ours_before
        memory = [process.memory_full_info() for process in ours]
    return _Cost(
        our_seconds / elapsed,
        (loop_seconds - remaining_seconds) / elapsed,
        loop_seconds / elapsed,
        sum(each.rss for each in memory),
        sum(each.pss for each in memory),
    )


def _under(measure: str, ours: str, value: float, target: float, words: str) -> Row:
    return Row(measure, ours, "", "", f"under {words}", value < target)


def _sampling_rows(folder: str) -> Iterator[Row]:
    few, many = _cost_of_watching(40, folder), _cost_of_watching(400, folder)
    share = f"{few.ours:.3%} of a core"
    yield _under("Watching 40 processes", share, few.ours, 0.0025, "0.25%")
    peer, ratio = f"psutil {few.psutil_all:.2%}", few.psutil_all / few.ours
    yield at_least("The same, against a loop that reads the same facts", share, peer, ratio, 10)
    peer, ratio = f"psutil {few.psutil_basics:.2%}", few.psutil_basics / few.ours
    yield Row(
        "The same, if that loop skips threads and limits", share, peer, f"{ratio:.2f}x", "", None
    )
    ratio, peer = many.ours / few.ours, f"40 processes {few.ours:.3%}"
    yield at_most("Watching 400 processes", f"{many.ours:.3%} of a core", peer, ratio, 10)
    memory = f"{few.resident_bytes / 1e6:.1f} MB (PSS {few.proportional_bytes / 1e6:.1f} MB)"
    yield _under("RSS of hwcfg's two processes", memory, few.resident_bytes, 25e6, "25 MB")


def _seconds_until_started(prefix: list[str], folder: str) -> float:
    start = time.time()
    done = subprocess.run([*prefix, "date", "+%s.%N"], cwd=folder, capture_output=True, check=True)
    return float(done.stdout) - start


def _start_row(folder: str) -> Row:
    ours, direct = alternate(
        lambda: _seconds_until_started([_HWCFG, "run", "--"], folder),
        lambda: _seconds_until_started([], folder),
        rounds=41,
    )
    peer = f"without hwcfg {milliseconds(direct)}"
    return Row("Until the job starts", milliseconds(ours), peer, "", "under 50 ms", ours < 0.05)


def _week_rows(folder: str) -> Iterator[Row]:
    path = save(long_run(7 * 86400, ranks=8, workers=4, gpus=8), Path(folder, "week.hwrun"))
    size = os.path.getsize(path)
    yield _under("A week's record of 41 processes", f"{size / 1e6:.1f} MB", size, 50e6, "50 MB")
    tracemalloc.start()
    record = read_record(path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    measure = f"Memory that its {len(record.samples):,} samples add to the watcher"
    yield Row(measure, f"{held / 1e6:.1f} MB", "", "", "", None)
    command = [_HWCFG, "explain", path]
    (seconds,) = alternate(timed(lambda: subprocess.check_output(command)), rounds=5)
    yield _under("`hwcfg explain` of that record", milliseconds(seconds), seconds, 2, "2 s")


def _training_row(folder: str) -> Row:
    def seconds(*prefix: str) -> float:
        command = [*prefix, sys.executable, "-c", _TRAINING_JOB]
        return float(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)

    watched, alone = alternate(lambda: seconds(_HWCFG, "run", "--"), seconds, rounds=11)
    measure = "200 training steps of a small transformer, with two loader workers"
    peer = f"without hwcfg {milliseconds(alone)}"
    return Row(measure, milliseconds(watched), peer, f"{watched / alone:.3f}x", "", None)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _sampling_rows(folder)
        yield _start_row(folder)
        yield from _week_rows(folder)
        yield _training_row(folder)
