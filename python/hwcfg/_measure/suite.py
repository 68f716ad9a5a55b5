"""The report's measurements, within their time budget."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hwcfg import _facts
from hwcfg._facts import host
from hwcfg._measure import gpu_copies
from hwcfg._measure import probes as _probes
from hwcfg._measure.buffers import Buffer, Buffers
from hwcfg._measure.cpus import Cpus
from hwcfg._measure.probes import Measurement, Progress, measurement

RUNGS = {"l1": "L1", "l2": "L2", "l3": "L3", "dram": "RAM"}


def _attempt(
    unit: str, method: str, probe: Callable[[], Measurement], flags: tuple[str, ...] = ()
) -> Measurement:
    try:
        result = probe()
    except (MemoryError, OSError) as error:
        return measurement(None, unit, method, error=str(error))
    return result | {"flags": sorted({*result["flags"], *flags})}


class Bench:
    """This machine's probes, sized for it. One that the system refuses gives an `error`."""

    def __init__(self, *, fast: bool) -> None:
        cpu = _facts.cpu()
        self.usable = cpu.usable or 1
        self.cpus = Cpus(host.placement())
        self.buffers = Buffers(cpu.caches, _facts.memory(), fast=fast)
        self._samples, self._sample_ns = (3, 2_500_000) if fast else (5, 8_000_000)

    def bandwidth(self, buffer: Buffer, threads: int = 1) -> Measurement:
        # A sample reads the whole buffer, so a very large cache would break the budget.
        samples = max(min(self._samples, self._samples * 2**29 * threads // buffer.size), 2)
        cpus = self.cpus.spread(threads)
        probe = partial(_probes.bandwidth, buffer.size, cpus, samples, self._sample_ns)
        return _attempt("GB/s", "streaming read", probe, buffer.flags)

    def latency(self, buffer: Buffer) -> Measurement:
        cpu, line, sample_ns = self.cpus.spread(1)[0], self.buffers.line, self._sample_ns // 2
        probe = partial(_probes.latency, buffer.size, line, cpu, self._samples, sample_ns)
        return _attempt("ns", "random pointer chase", probe, buffer.flags)

    def round_trip(self, pair: list[int], *, spin: bool) -> Measurement:
        if spin and self.usable < 2:
            return measurement(None, "us", "ping-pong", error="needs two usable CPUs")
        probe = partial(_probes.round_trip, pair, self._samples, self._sample_ns, spin=spin)
        return _attempt("us", "ping-pong", probe)


def _rung(result: Measurement) -> dict[str, Any]:
    if result["error"]:
        return {"error": result["error"]}
    return {"buffer_mb": round(result["setup"]["buffer_bytes"] / 1e6, 2), "gbps": result["value"]}


def run(facts: dict[str, Any], *, fast: bool, progress: Progress) -> dict[str, Any]:
    """The sections `bandwidth_ladder`, `thread_sync_us_per_round` and `probes`."""
    bench = Bench(fast=fast)
    buffers, pair = bench.buffers, bench.cpus.neighbours()
    steps: dict[str, tuple[str, Callable[[], Measurement]]] = {}
    for rung, name in RUNGS.items():
        buffer = buffers.ram() if rung == "dram" else buffers.cache(rung)
        chain = buffer if rung == "dram" else buffers.chase(rung)
        steps[f"bandwidth_{rung}"] = f"{name} bandwidth", partial(bench.bandwidth, buffer)
        steps[f"latency_{rung}"] = f"{name} latency", partial(bench.latency, chain)
    all_cores = partial(bench.bandwidth, buffers.ram(bench.usable), bench.usable)
    steps["bandwidth_dram_all_cores"] = "RAM bandwidth on all cores", all_cores
    steps["sync_spin"] = "spinning threads", partial(bench.round_trip, pair, spin=True)
    steps["sync_block"] = "sleeping threads", partial(bench.round_trip, pair, spin=False)

    probes: dict[str, Measurement] = {}
    nvidia_gpus = [gpu["index"] for gpu in facts.get("gpus", ()) if gpu["vendor"] == "nvidia"]
    total = len(steps) + len(nvidia_gpus)
    for key, (label, step) in steps.items():
        progress(label, len(probes) / total)
        probes[key] = step()
    for done, gpu in enumerate(nvidia_gpus, len(steps)):
        progress(f"copies on GPU {gpu}", done / total)
        probes |= gpu_copies.measure(gpu, fast=fast)

    # Sleeping threads cannot tell that others wanted their CPUs; the probe just before them can.
    witness = probes["sync_spin" if bench.usable > 1 else "bandwidth_dram_all_cores"]
    if "busy" in witness["flags"]:
        probes["sync_block"]["flags"].insert(0, "busy")
    return {
        "bandwidth_ladder": {
            f"{rung}_class": _rung(probes[f"bandwidth_{rung}"]) for rung in ("l2", "l3", "dram")
        },
        "thread_sync_us_per_round": probes["sync_block"]["value"],
        "probes": probes,
    }
