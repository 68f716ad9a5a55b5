"""Compares the probes with likwid-bench and a bare C loop, and times the whole report."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import hwcfg
from bench.harness import Row, alternate, at_least, at_most
from hwcfg import _core, report
from hwcfg._machine import host
from hwcfg._measure import probes
from hwcfg._measure.cpus import CpuPicker

_LIKWID_KERNELS = {"avx512": "load_avx512", "avx2": "load_avx", "sse2": "load_sse"}
_ROUNDS = 7
# likwid-bench times one run. It is given about as much to read as hwcfg reads in all of its reps,
# and each side's figure is the best of its rounds.
_CACHE_BYTES_READ, _RAM_PASSES = 5_000_000_000, 3
_ROUND_TRIPS = 200_000
_REPORTS = 20


def _stdout_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True, timeout=120
    ).stdout


def _likwid_gbps(size: int, threads: int) -> float:
    kernel = _LIKWID_KERNELS.get(_core.read_kernels()[0], "load")
    passes = max(_CACHE_BYTES_READ // size, _RAM_PASSES)
    # -W has each thread write its own share first, as hwcfg's do.
    text = _stdout_of("likwid-bench", "-t", kernel, "-i", passes, "-W", f"N:{size}B:{threads}")
    return float(re.findall(r"^MByte/s:\s*(\S+)", text, re.MULTILINE)[0]) / 1000


def _hwcfg_gbps(size: int, threads: int) -> float:
    """Measures with 10 ms samples. probe_bandwidth's much shorter ones would favour hwcfg."""
    cpus = CpuPicker(host.placement()).spread_out(threads)
    return float(probes.bandwidth(size, cpus, 5, 10_000_000).measure()["value"])


def _bandwidth_rows() -> Iterator[Row]:
    if not shutil.which("likwid-bench"):
        yield Row("Read bandwidth", "", "", "likwid-bench is not installed", "", False)
        return
    usable = hwcfg.cpu().usable or 1
    for measure, size, threads, target in (
        ("One core reading 16 kB", 16_000, 1, 0.95),
        ("One core reading 256 kB", 256_000, 1, 0.95),
        ("One core reading 1 GB", 10**9, 1, 1.25),
        (f"All {usable} cores reading 1 GB", 10**9, usable, 1.25),
    ):
        ours, peer = alternate(
            partial(_hwcfg_gbps, size, threads),
            partial(_likwid_gbps, size, threads),
            # A neighbour on the same core halves a cache's rate for seconds at a time.
            rounds=_ROUNDS * (3 if size < 10**6 else 1),
            summary=max,
        )
        yield at_least(
            measure, f"{ours:.1f} GB/s", f"likwid-bench {peer:.1f} GB/s", ours / peer, target
        )


def _spin_row() -> Row:
    measure = "Spinning round trip"
    if (hwcfg.cpu().usable or 1) < 2:
        return Row(measure, "", "", "needs two usable CPUs", "", None)
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "bare"), Path(__file__).with_name("bare_ping_pong.c")
        _stdout_of(
            *shlex.split(os.environ.get("CC", "cc")), "-O2", "-pthread", source, "-o", program
        )
        pair = CpuPicker(host.placement()).adjacent_pair()
        ours, peer = alternate(
            partial(report.probe_thread_sync, _ROUND_TRIPS, mode="spin"),
            lambda: float(_stdout_of(program, *pair, _ROUND_TRIPS)),
            rounds=3 * _ROUNDS,
        )
    return at_most(
        measure, f"{ours * 1000:.0f} ns", f"bare C loop {peer * 1000:.0f} ns", ours / peer, 1.2
    )


def _repeatability_row(name: str, keys: list[str], reports: list[dict[str, Any]]) -> Row:
    """Counts the measurements that are far from the median of all reports but carry no flag."""
    unflagged_outliers, flagged = 0, 0
    for key in keys:
        median = statistics.median(each[key]["value"] for each in reports)
        for result in (each[key] for each in reports):
            has_flag = not {"noisy", "busy", "throttled"}.isdisjoint(result["flags"])
            unflagged_outliers += not has_flag and abs(result["value"] / median - 1) > 0.1
            flagged += has_flag
    return Row(
        f"{name} over 10% from the median of {_REPORTS} reports, and not flagged",
        f"{unflagged_outliers} of {len(keys) * len(reports)}",
        "",
        f"{flagged} flagged",
        "0",
        not unflagged_outliers,
    )


def _repeatability_rows() -> Iterator[Row]:
    """Each report comes from a process of its own, as a user's would."""
    command = sys.executable, "-m", "hwcfg.report", "--json"
    reports = [json.loads(_stdout_of(*command))["probes"] for _ in range(_REPORTS)]
    keys = [key for key, first in reports[0].items() if not first["error"]]
    caches = [key for key in keys if key.endswith(("l1", "l2", "l3"))]
    yield _repeatability_row("Caches' figures", caches, reports)
    yield _repeatability_row(
        "RAM's and round trips'", [k for k in keys if k not in caches], reports
    )


def _report_seconds(*, fast: bool) -> float:
    start = time.perf_counter()
    report.collect(fast=fast)
    return time.perf_counter() - start


def _interrupt_seconds(delay: float) -> float:
    sent = []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(delay, interrupt).start()
    with contextlib.suppress(KeyboardInterrupt):
        report.probe_bandwidth(1000, reps=10**6)
    signal.signal(signal.SIGINT, previous)
    return time.perf_counter() - sent[0]


def rows() -> Iterator[Row]:
    yield from _bandwidth_rows()
    yield _spin_row()
    yield from _repeatability_rows()
    slowest = max(map(_interrupt_seconds, (0.01, 0.05, 0.1, 0.3, 0.6, 1.0)))
    measure = "Ctrl-C during a 1 GB probe, slowest of 6"
    yield Row(measure, f"{slowest:.3f} s", "", "", "at most 0.2 s", slowest <= 0.2)
    full, fast = alternate(
        partial(_report_seconds, fast=False), partial(_report_seconds, fast=True), rounds=5
    )
    yield Row("The report's probes", f"{full:.2f} s", "", "", "about 1 s", None)
    yield Row("The report's probes with `--fast`", f"{fast:.2f} s", "", "", "about 0.3 s", None)
