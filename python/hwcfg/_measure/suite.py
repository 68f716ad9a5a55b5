"""Runs the report's standard set of probes within a time budget."""

import itertools
import time
from typing import Any, NamedTuple

from hwcfg._base.stored import value_at
from hwcfg._gpu.survey import vendor_named
from hwcfg._machine import facts, host
from hwcfg._measure import compute, gpu_copies, probes
from hwcfg._measure.buffers import Buffer, BufferSizer
from hwcfg._measure.cpus import CpuPicker
from hwcfg._measure.probes import Progress
from hwcfg._measure.series import Measurement, Series

# Each level's name in the report's keys, and its label on the page.
MEMORY_LEVELS = {"l1": "L1", "l2": "L2", "l3": "L3", "dram": "RAM"}
_BUDGET_SECONDS, _FAST_BUDGET_SECONDS = 1.0, 0.3
_BURSTS_FOR_A_RATE = 5
_SAMPLES_PER_BURST = 3  # A bandwidth burst has more if its samples are very short.
_HUGE_BYTES_PER_THREAD = 2**29
# Two threads of one core compute at half of a core's rate each. A lower clock costs less than that.
_SHARED_CORE_BELOW = 0.55


class ProbeFactory:
    """Sets up probes with the CPUs, buffers and durations that suit this machine."""

    def __init__(self, *, fast: bool) -> None:
        cpu = facts.cpu()
        self.usable_cpus = cpu.usable or 1
        self.cpus = CpuPicker(host.placement())
        self.buffers = BufferSizer(cpu.caches, facts.memory(), fast=fast)
        self._burst_ns = 2_500_000 if fast else 5_000_000

    def bandwidth(self, buffer: Buffer, threads: int = 1) -> Series:
        samples, sample_ns = probes.split_into_samples(buffer.size, threads, self._burst_ns)
        # Every sample reads the whole buffer, so the budget allows fewer samples of a huge one.
        min_samples = _SAMPLES_PER_BURST if buffer.size <= _HUGE_BYTES_PER_THREAD * threads else 2
        cpus = self.cpus.spread_out(threads)
        series = probes.bandwidth(buffer.size, cpus, max(samples, min_samples), sample_ns)
        series.flags = buffer.flags
        return series

    def compute(self, dtype: str, threads: int = 1) -> Series:
        sample_ns = self._burst_ns // 5
        return compute.peak_rate(
            dtype, self.cpus.spread_out(threads), _SAMPLES_PER_BURST, sample_ns
        )

    def latency(self, buffer: Buffer) -> Series:
        cpu, sample_ns = self.cpus.spread_out(1)[0], self._burst_ns // 5
        line_bytes = self.buffers.line_bytes
        series = probes.latency(buffer.size, line_bytes, cpu, _SAMPLES_PER_BURST, sample_ns)
        series.flags = buffer.flags
        return series

    def round_trip(self, pair: list[int], *, spin: bool) -> Series:
        sample_ns = self._burst_ns // _SAMPLES_PER_BURST
        series = probes.round_trip(pair, _SAMPLES_PER_BURST, sample_ns, spin=spin)
        if spin and self.usable_cpus < 2:
            series.error = "needs two usable CPUs"
        return series


class _LabelledSeries(NamedTuple):
    progress_label: str
    series: Series


def read_rate(size: int) -> tuple[float, bool]:
    """Returns the most bytes a second at which the usable CPUs read so many bytes repeatedly.

    Any size that the caches cannot hold is read at the RAM's rate, so the buffer is no larger. The
    second result says whether the CPUs were busy or throttled.
    """
    factory = ProbeFactory(fast=False)
    threads = factory.usable_cpus
    size = min(max(size, threads << 16), factory.buffers.for_ram(threads).size)
    series = factory.bandwidth(Buffer(size), threads)
    for _ in range(_BURSTS_FOR_A_RATE):
        best = series.measure()  # of all the bursts so far
    return float(best["value"]) * 1e9, not {"busy", "throttled"}.isdisjoint(best["flags"])


def _standard_probes(factory: ProbeFactory) -> dict[str, _LabelledSeries]:
    """Returns the CPU and memory probes under their keys in the report's `probes` section."""
    buffers, pair, threads = factory.buffers, factory.cpus.adjacent_pair(), factory.usable_cpus
    by_key = {}

    def add(key: str, progress_label: str, series: Series) -> None:
        by_key[key] = _LabelledSeries(progress_label, series)

    for level, name in MEMORY_LEVELS.items():
        if level == "dram":
            read_buffer = latency_buffer = buffers.for_ram()
        else:
            read_buffer, latency_buffer = buffers.for_cache(level), buffers.for_cache_latency(level)
        add(f"bandwidth_{level}", f"{name} bandwidth", factory.bandwidth(read_buffer))
        add(f"latency_{level}", f"{name} latency", factory.latency(latency_buffer))
    all_cores = factory.bandwidth(buffers.for_ram(threads), threads)
    add("bandwidth_dram_all_cores", "RAM bandwidth on all cores", all_cores)
    for dtype in compute.BYTES_PER_ELEMENT:
        add(compute.key_of(dtype, all_cores=False), dtype, factory.compute(dtype))
        all_cores = factory.compute(dtype, threads)
        add(compute.key_of(dtype, all_cores=True), f"{dtype} on all cores", all_cores)
    add("sync_spin", "spinning threads", factory.round_trip(pair, spin=True))
    add("sync_block", "sleeping threads", factory.round_trip(pair, spin=False))
    return by_key


def _flag_shared_cores(by_key: dict[str, _LabelledSeries], cores: int) -> None:
    """A hypervisor may put two virtual cores on one real core, for as long as a whole report."""
    for dtype in compute.BYTES_PER_ELEMENT:
        one, every = (
            by_key[compute.key_of(dtype, all_cores=each)].series for each in (False, True)
        )
        alone, together = one.result()["value"], every.result()["value"]
        if cores > 1 and alone and together and together < _SHARED_CORE_BELOW * cores * alone:
            every.flags = [*every.flags, "shared_cores"]


def _measure_cpus(*, fast: bool, is_virtual: bool, progress: Progress) -> dict[str, Measurement]:
    """Runs the probes round-robin, a burst at a time, until the time budget is spent.

    Samples taken back to back all see the same load from the rest of the host, so they would agree
    even if that load distorted them. A RAM probe is slow because it fills a large buffer for each
    burst, so all the quick probes run after each RAM probe. The formats' arithmetic takes turns as
    the RAM probes do.
    """
    factory = ProbeFactory(fast=fast)
    budget = _FAST_BUDGET_SECONDS if fast else _BUDGET_SECONDS
    by_key = _standard_probes(factory)
    ram_keys = [key for key in by_key if "dram" in key]
    quick_keys = [key for key in by_key if key not in ram_keys and not key.startswith("compute")]
    turns = [
        [ram_key, *(compute.key_of(dtype, all_cores=each) for each in (False, True)), *quick_keys]
        for ram_key, dtype in zip(ram_keys, compute.BYTES_PER_ELEMENT, strict=True)
    ]
    start = time.monotonic()

    def run_bursts(keys: list[str]) -> float:
        """Returns the seconds since the start."""
        for key in keys:
            progress(by_key[key].progress_label, min((time.monotonic() - start) / budget, 1))
            by_key[key].series.try_burst()
        return time.monotonic() - start

    elapsed = run_bursts(quick_keys)
    for turns_taken, keys in enumerate(itertools.cycle(turns), start=1):
        turn_start, elapsed = elapsed, run_bursts(keys)
        # Once every probe has run, stop unless another turn would end closer to the budget.
        if turns_taken >= len(turns) and elapsed + (elapsed - turn_start) / 2 >= budget:
            break

    # Sleeping threads use little CPU time anyway, so their probe cannot detect a busy machine. It
    # takes that flag from a probe that ran on the same CPUs.
    same_cpus = by_key["sync_spin" if factory.usable_cpus > 1 else "bandwidth_dram_all_cores"]
    if "busy" in same_cpus.series.result()["flags"]:
        by_key["sync_block"].series.flags = ["busy"]
    if is_virtual:
        _flag_shared_cores(by_key, min(factory.usable_cpus, factory.cpus.performance_cores))
    return {key: probe.series.result() for key, probe in by_key.items()}


def _ladder_entry(result: Measurement) -> dict[str, Any]:
    if result["error"]:
        return {"error": result["error"]}
    return {"buffer_mb": round(result["setup"]["buffer_bytes"] / 1e6, 2), "gbps": result["value"]}


def run(report: dict[str, Any], *, fast: bool, progress: Progress) -> dict[str, Any]:
    """Returns the sections `bandwidth_ladder`, `thread_sync_us_per_round` and `probes`.

    GPU copies are measured on the GPUs that `report` lists, if any.
    """
    gpus = [g["index"] for g in report.get("gpus", ()) if vendor_named(g["vendor"]).supports_copies]
    stages = 2 if gpus else 1
    results = _measure_cpus(
        fast=fast,
        is_virtual=bool(value_at(report, "virtualization", "detected")),
        progress=lambda label, done: progress(label, done / stages),
    )
    if gpus:
        progress("GPU copies", 1 / stages)
        results |= gpu_copies.measure_all(gpus, fast=fast)
    return {
        "bandwidth_ladder": {
            f"{level}_class": _ladder_entry(results[f"bandwidth_{level}"])
            for level in ("l2", "l3", "dram")
        },
        "thread_sync_us_per_round": results["sync_block"]["value"],
        "probes": results,
    }
