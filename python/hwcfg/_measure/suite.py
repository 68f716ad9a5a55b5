"""The report's measurements, within their time budget."""

import time
from typing import Any

from hwcfg._gpu.survey import vendor_named
from hwcfg._machine import facts, host
from hwcfg._measure import gpu_copies, probes
from hwcfg._measure.buffers import Buffer, Buffers
from hwcfg._measure.cpus import Cpus
from hwcfg._measure.probes import Progress
from hwcfg._measure.series import Measurement, Series

RUNGS = {"l1": "L1", "l2": "L2", "l3": "L3", "dram": "RAM"}
_SECONDS, _FAST_SECONDS = 1.0, 0.3
_SAMPLES = 3  # in a burst, unless they are very short


class Bench:
    """This machine's probes, sized for it."""

    def __init__(self, *, fast: bool) -> None:
        cpu = facts.cpu()
        self.usable = cpu.usable or 1
        self.cpus = Cpus(host.placement())
        self.buffers = Buffers(cpu.caches, facts.memory(), fast=fast)
        self._burst_ns = 2_500_000 if fast else 5_000_000

    def bandwidth(self, buffer: Buffer, threads: int = 1) -> Series:
        samples, sample_ns = probes.split_reading(buffer.size, threads, self._burst_ns)
        # A sample reads the whole buffer, so a very large one would break the budget.
        least = _SAMPLES if buffer.size <= 2**29 * threads else 2
        cpus = self.cpus.spread(threads)
        series = probes.bandwidth(buffer.size, cpus, max(samples, least), sample_ns)
        series.flags = buffer.flags
        return series

    def latency(self, buffer: Buffer) -> Series:
        cpu, sample_ns = self.cpus.spread(1)[0], self._burst_ns // 5
        series = probes.latency(buffer.size, self.buffers.line, cpu, _SAMPLES, sample_ns)
        series.flags = buffer.flags
        return series

    def round_trip(self, pair: list[int], *, spin: bool) -> Series:
        series = probes.round_trip(pair, _SAMPLES, self._burst_ns // _SAMPLES, spin=spin)
        if spin and self.usable < 2:
            series.error = "needs two usable CPUs"
        return series


def _all_series(bench: Bench) -> dict[str, tuple[str, Series]]:
    """Each figure's key in the report, its name for a person, and its series."""
    buffers, pair = bench.buffers, bench.cpus.neighbours()
    found = {}
    for rung, name in RUNGS.items():
        buffer = buffers.ram() if rung == "dram" else buffers.cache(rung)
        chain = buffer if rung == "dram" else buffers.chase(rung)
        found[f"bandwidth_{rung}"] = f"{name} bandwidth", bench.bandwidth(buffer)
        found[f"latency_{rung}"] = f"{name} latency", bench.latency(chain)
    all_cores = bench.bandwidth(buffers.ram(bench.usable), bench.usable)
    return found | {
        "bandwidth_dram_all_cores": ("RAM bandwidth on all cores", all_cores),
        "sync_spin": ("spinning threads", bench.round_trip(pair, spin=True)),
        "sync_block": ("sleeping threads", bench.round_trip(pair, spin=False)),
    }


def _measure_cpus(*, fast: bool, progress: Progress) -> dict[str, Measurement]:
    """Goes round all the probes until the time is up.

    Samples taken back to back share whatever else the host is doing, and so agree by accident.
    A RAM probe must fill a large buffer for each burst, so the others all run between two of those.
    """
    bench, budget = Bench(fast=fast), _FAST_SECONDS if fast else _SECONDS
    figures = _all_series(bench)
    in_ram = [key for key in figures if "dram" in key]
    quick = [key for key in figures if key not in in_ram]
    start = time.monotonic()

    def sample(keys: list[str]) -> float:
        for label, series in map(figures.__getitem__, keys):
            progress(label, min((time.monotonic() - start) / budget, 1))
            series.try_burst()
        return time.monotonic() - start

    elapsed = sample(quick)
    while True:
        before, elapsed = elapsed, sample([key for slow in in_ram for key in (slow, *quick)])
        if elapsed + (elapsed - before) / 2 >= budget:
            break

    # Sleeping threads cannot tell that others wanted their CPUs; a probe beside them can.
    witness = figures["sync_spin" if bench.usable > 1 else "bandwidth_dram_all_cores"][1]
    if "busy" in witness.result()["flags"]:
        figures["sync_block"][1].flags = ["busy"]
    return {key: series.result() for key, (_, series) in figures.items()}


def _rung(result: Measurement) -> dict[str, Any]:
    if result["error"]:
        return {"error": result["error"]}
    return {"buffer_mb": round(result["setup"]["buffer_bytes"] / 1e6, 2), "gbps": result["value"]}


def run(facts: dict[str, Any], *, fast: bool, progress: Progress) -> dict[str, Any]:
    """The sections `bandwidth_ladder`, `thread_sync_us_per_round` and `probes`."""
    gpus = [g["index"] for g in facts.get("gpus", ()) if vendor_named(g["vendor"]).supports_copies]
    parts = 2 if gpus else 1
    results = _measure_cpus(fast=fast, progress=lambda label, done: progress(label, done / parts))
    if gpus:
        progress("GPU copies", 1 / parts)
        results |= gpu_copies.measure_all(gpus, fast=fast)
    return {
        "bandwidth_ladder": {
            f"{rung}_class": _rung(results[f"bandwidth_{rung}"]) for rung in ("l2", "l3", "dram")
        },
        "thread_sync_us_per_round": results["sync_block"]["value"],
        "probes": results,
    }
