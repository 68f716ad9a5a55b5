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
from hwcfg._measure import compute, probes
from hwcfg._measure.cpus import CpuPicker
from hwcfg._report.roofline import Ridge

_LIKWID_KERNELS = {"avx512": "load_avx512", "avx2": "load_avx", "sse2": "load_sse"}
_ROUNDS = 7
# likwid-bench times one run. It is given about as much to read as hwcfg reads in all of its reps,
# and each side's figure is the best of its rounds.
_CACHE_BYTES_READ, _RAM_PASSES = 5_000_000_000, 3
# Each side's rate of arithmetic is timed for this long in every round.
_COMPUTE_SECONDS, _COMPUTE_ROUNDS = 0.03, 30
_WEIGHTS_SHAPE, _WEIGHTS_BYTES = (4096, 4096), 2**29
_ROUND_TRIPS = 200_000
_REPORTS = 20


def _stdout_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True, timeout=120
    ).stdout


def _likwid_figure(text: str, label: str) -> float:
    return float(re.findall(rf"^{label}:\s*(\S+)", text, re.MULTILINE)[0])


def _likwid_gbps(size: int, threads: int) -> float:
    kernel = _LIKWID_KERNELS.get(_core.read_kernels()[0], "load")
    passes = max(_CACHE_BYTES_READ // size, _RAM_PASSES)
    # -W has each thread write its own share first, as hwcfg's do.
    text = _stdout_of("likwid-bench", "-t", kernel, "-i", passes, "-W", f"N:{size}B:{threads}")
    return _likwid_figure(text, "MByte/s") / 1000


def _hwcfg_gbps(size: int, threads: int) -> float:
    """Measures with 10 ms samples. probe_bandwidth's much shorter ones would favour hwcfg."""
    cpus = CpuPicker(host.placement()).spread_out(threads)
    return float(probes.bandwidth(size, cpus, 5, 10_000_000).measure()["value"])


def _bandwidth_rows() -> Iterator[Row]:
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


def _likwid_arithmetic(kernel: str, threads: int, iterations: int, label: str) -> float:
    """Each thread's 16 kB stay in its L1 cache."""
    workgroup = f"N:{16 * threads}kB:{threads}"
    text = _stdout_of("likwid-bench", "-t", kernel, "-i", iterations, "-W", workgroup)
    return _likwid_figure(text, label)


def _fastest_likwid_kernels() -> dict[str, int]:
    """Returns the two fastest float32 kernels, each with the iterations that fill one round."""
    trial, found = 5000, []
    for kernel in re.findall(r"^peakflops_sp\w*", _stdout_of("likwid-bench", "-a"), re.MULTILINE):
        # A kernel for instructions that this CPU lacks crashes.
        with contextlib.suppress(subprocess.CalledProcessError):
            mflops = max(_likwid_arithmetic(kernel, 1, trial, "MFlops/s") for _ in range(3))
            flops = _likwid_arithmetic(kernel, 1, 1, "Number of Flops")
            found.append((mflops, kernel, round(_COMPUTE_SECONDS * mflops * 1e6 / flops)))
    return {kernel: iterations for _, kernel, iterations in sorted(found)[-2:]}


def _hwcfg_gflops(threads: int) -> float:
    """Takes a single sample, as likwid-bench does. probe_compute's nine would favour hwcfg."""
    cpus = CpuPicker(host.placement()).spread_out(threads)
    series = compute.peak_rate("float32", cpus, 1, int(_COMPUTE_SECONDS * 1e9))
    return float(series.measure()["value"])


def _race_likwid(kernel: str, iterations: int, threads: int) -> tuple[float, float, float]:
    """Returns the median ratio of hwcfg's rate to the kernel's, and the best GFLOP/s of each.

    The clock drifts by more than the target allows, so each ratio is of two runs in a row.
    likwid-bench goes first, because it sleeps for a second before it measures.
    """
    pairs = [
        (_likwid_arithmetic(kernel, threads, iterations, "MFlops/s") / 1000, _hwcfg_gflops(threads))
        for _ in range(_COMPUTE_ROUNDS)
    ]
    best_peer, best_ours = map(max, zip(*pairs, strict=True))
    return statistics.median(ours / peer for peer, ours in pairs), best_ours, best_peer


def _compute_rows() -> Iterator[Row]:
    kernels, usable = _fastest_likwid_kernels(), hwcfg.cpu().usable or 1
    for cores, threads in (("one core", 1), (f"all {usable} cores", usable)):
        races = ((*_race_likwid(name, count, threads), name) for name, count in kernels.items())
        ratio, ours, peer, kernel = min(races)
        yield at_least(
            f"float32 arithmetic on {cores}",
            f"{ours:.1f} GFLOP/s",
            f"likwid-bench's {kernel} {peer:.1f} GFLOP/s",
            ratio,
            0.98,
        )


def _matrix_product_rows() -> Iterator[Row]:
    """Times torch's linear layers, with weights in RAM, around the report's batch size."""
    import torch

    threads = hwcfg.cpu().usable or 1
    torch.set_num_threads(threads)

    def gflops_of(inputs: torch.Tensor, layers: list[torch.Tensor]) -> float:
        start = time.perf_counter()
        for weights in layers:
            torch.nn.functional.linear(inputs, weights)
        flops = 2 * len(inputs) * sum(weights.numel() for weights in layers)
        return flops / (time.perf_counter() - start) / 1e9

    for name in ("float32", "bfloat16"):
        if report.probe_compute(name) is None:
            continue
        peak, gbps = alternate(
            lambda name=name: report.probe_compute(name, threads=threads) or 0,  # type: ignore[misc]
            partial(report.probe_bandwidth, _WEIGHTS_BYTES / 1e6, threads=threads),
            rounds=_ROUNDS,
            summary=max,
        )
        ridge = Ridge(name, threads, peak, peak / gbps).batch_size
        first = torch.rand(_WEIGHTS_SHAPE).to(getattr(torch, name))
        layers = [first.clone() for _ in range(_WEIGHTS_BYTES // first.nbytes)]
        batches = [1, max(ridge // 2, 1), *(ridge * factor for factor in (1, 2, 4, 16))]
        products = (partial(gflops_of, first[:batch], layers) for batch in batches)
        rates = alternate(*products, rounds=_ROUNDS, summary=max)
        shares = (f"{rate / peak:.0%} at {n}" for n, rate in zip(batches, rates, strict=True))
        measure = f"torch's share of the {name} peak, by batch size"
        yield Row(measure, f"RAM limits below {ridge}", ", ".join(shares), "", "", None)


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
    arithmetic = [key for key in keys if key.startswith("compute")]
    yield _repeatability_row("Caches' figures", caches, reports)
    yield _repeatability_row("Rates of arithmetic", arithmetic, reports)
    yield _repeatability_row(
        "RAM's and round trips'", [k for k in keys if k not in caches + arithmetic], reports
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
    if shutil.which("likwid-bench"):
        yield from _bandwidth_rows()
        yield from _compute_rows()
    else:
        yield Row("Bandwidth and arithmetic", "", "", "likwid-bench is not installed", "", False)
    yield from _matrix_product_rows()
    yield _spin_row()
    yield from _repeatability_rows()
    slowest = max(map(_interrupt_seconds, (0.01, 0.05, 0.1, 0.3, 0.6, 1.0)))
    measure = "Ctrl-C during a 1 GB probe, slowest of 6"
    yield Row(measure, f"{slowest:.3f} s", "", "", "at most 0.2 s", slowest <= 0.2)
    full, fast = alternate(
        partial(_report_seconds, fast=False), partial(_report_seconds, fast=True), rounds=5
    )
    yield Row("The report's probes", f"{full:.2f} s", "", "", "at most 1.3 s", full <= 1.3)
    yield Row("The report's probes with `--fast`", f"{fast:.2f} s", "", "", "about 0.3 s", None)
