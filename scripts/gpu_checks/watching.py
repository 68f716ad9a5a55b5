"""Compares what `hwcfg run` reads from a GPU with nvidia-smi, and measures what that costs."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench.harness import Row
from gpu_checks._runner import Checks, require
from gpu_checks.health import nvidia_smi
from hwcfg._gpu.vendors.meter import ACTIVITY, COUNTERS, PROCESSES, Meter
from hwcfg._gpu.vendors.nvidia import Nvidia

MIB = 1 << 20
SETTLE_SECONDS, COST_SECONDS, JOB_SECONDS = 3.0, 60.0, 30.0
# Takes the seconds to run for, and the share of that time in which to keep cuda:0 busy.
JOB = """
import sys, time, torch
seconds, share = map(float, sys.argv[1:])
a = torch.randn(8192, 8192, device="cuda")
(a @ a).sum().item()
print("started", flush=True)
end = time.monotonic() + seconds
while (start := time.monotonic()) < end:
    (a @ a).sum().item()
    time.sleep((time.monotonic() - start) * (1 / share - 1))
"""
# Takes the seconds to measure for, and the PID of the job.
MONITOR = """
import os, sys, time
import hwcfg._watch.record
from hwcfg import _core

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

def cpu_seconds_for(seconds):
    start, end = time.process_time(), time.monotonic() + seconds
    while time.monotonic() < end:
        monitor.poll()
        time.sleep(min(seconds, 1))
    return time.process_time() - start

before, start, seconds, pid = resident(), time.monotonic(), float(sys.argv[1]), int(sys.argv[2])
_core.gpu_vendors()
from hwcfg._watch.gpu_monitor import GpuMonitor
monitor = GpuMonitor(lambda: time.monotonic() - start, lambda: {pid: 0})
print(cpu_seconds_for(seconds / 6), cpu_seconds_for(seconds) / seconds, resident() - before)
"""


def _first_gpu() -> Meter:
    return next(meter for meter in Nvidia.meters(masks=True) if meter.card.index == 0)


@contextlib.contextmanager
def _busy_gpu() -> Iterator[int]:
    """Keeps the first GPU busy, and gives the PID of the process that does so."""
    require("torch")
    with subprocess.Popen([sys.executable, "-c", JOB, "600", "1"], stdout=subprocess.PIPE) as job:
        try:
            if not (job.stdout and job.stdout.readline()):
                raise RuntimeError("the job did not start")
            time.sleep(SETTLE_SECONDS)
            yield job.pid
        finally:
            job.kill()


def _compare(meter: Meter, field: str, ours: float | None, tolerance: float, unit: str) -> Row:
    output = nvidia_smi(meter.card.pci_bus_id or "", field) or "N/A"
    theirs = float(output) if output.replace(".", "", 1).isdecimal() else None
    agrees = ours == theirs if ours is None or theirs is None else abs(ours - theirs) <= tolerance
    shown = "unknown" if ours is None else f"{ours:.0f} {unit}"
    return Row(field, shown, f"nvidia-smi {output}", "", f"within {tolerance:.0f} {unit}", agrees)


def against_nvidia_smi() -> Iterator[Row]:
    meter = _first_gpu()
    with _busy_gpu() as pid:
        now = meter.read(ACTIVITY)
        memory = None if now.memory_bytes is None else now.memory_bytes / MIB
        watts = None if now.power_mw is None else now.power_mw / 1000
        yield _compare(meter, "utilization.gpu", now.busy_percent, 10, "%")
        yield _compare(meter, "memory.used", memory, 16, "MiB")
        yield _compare(meter, "power.draw", watts, 0.15 * (watts or 0), "W")

        start, before = time.monotonic(), meter.read(COUNTERS).energy_mj
        time.sleep(SETTLE_SECONDS)
        after, seconds = meter.read(COUNTERS).energy_mj, time.monotonic() - start
        if before is not None and after is not None:
            mean = (after - before) / 1000 / seconds
            row = _compare(meter, "power.draw", mean, 0.15 * mean, "W")
            yield Row("energy counter's rate", row.ours, row.peer, "", row.target, row.met)
        pids = meter.read(PROCESSES).pids
        listed = "is listed" if pid in (pids or ()) else f"is not among {pids}, as in a container"
        yield Row("The job's PID", listed, "", "", "", None)


def _cost_of(name: str, call: Callable[[], object], rounds: int = 10) -> Row:
    """The pause keeps the driver from answering out of a cache that a watcher would not hit."""
    cpu = wall = 0.0
    for _ in range(rounds):
        time.sleep(SETTLE_SECONDS / rounds)
        cpu_start, start = time.process_time(), time.perf_counter()
        call()
        cpu, wall = cpu + time.process_time() - cpu_start, wall + time.perf_counter() - start
    cost = f"{1000 * cpu / rounds:.3f} ms of CPU, {1000 * wall / rounds:.3f} ms in all"
    return Row(f"Reading one GPU's {name}", cost, "", "", "", None)


def cost() -> Iterator[Row]:
    meter = _first_gpu()
    with _busy_gpu() as pid:
        for name, part in (("use", ACTIVITY), ("counters", COUNTERS), ("processes", PROCESSES)):
            yield _cost_of(name, partial(meter.read, part))
        yield _cost_of("health", meter.read_health)
        command = [sys.executable, "-c", MONITOR, str(COST_SECONDS), str(pid)]
        start, share, resident = map(float, subprocess.check_output(command).split())
    yield Row("The monitor's start", f"{start:.2f} s of CPU", "", "", "", None)
    yield Row("The monitor's CPU", f"{share:.3%} of a core", "", "", "under 0.25%", share < 0.0025)
    yield Row("The monitor's memory, with NVML", f"{resident / 1e6:.1f} MB", "", "", "", None)


def _watched_job(share: float, expected: list[str]) -> Iterator[Row]:
    require("torch")
    hwcfg = [sys.executable, "-m", "hwcfg"]
    with tempfile.TemporaryDirectory() as folder:
        path = os.fspath(Path(folder, "record"))
        job = [sys.executable, "-c", JOB, str(JOB_SECONDS), str(share)]
        subprocess.run([*hwcfg, "run", "--out", path, "--", *job], check=True)
        done = subprocess.run([*hwcfg, "explain", path, "--json"], capture_output=True, check=False)
    result = json.loads(done.stdout)
    gpu, ids = result["nodes"][0]["usage"]["gpus"][0], [f["id"] for f in result["findings"]]
    yield Row("GPU 0", str(gpu), "", "", "used by the job", gpu["used_by_job"])
    yield Row("Findings", str(ids), "", "", str(expected), ids == expected)


def checks() -> Checks:
    return {
        "against_nvidia_smi": against_nvidia_smi,
        "cost": cost,
        "busy_job": partial(_watched_job, 1, []),
        "idle_job": partial(_watched_job, 0.1, ["gpu-idle"]),
    }
