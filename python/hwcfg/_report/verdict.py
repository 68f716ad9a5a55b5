"""Says what a report's figures mean. It reads stored reports too, so any key may be missing."""

from collections.abc import Mapping
from typing import Any

from hwcfg._base.lookup import number_at, value_at
from hwcfg._base.units import binary_size, counted, figure

# The rest of the cache goes to activations, code and stacks.
_L3_SHARE_FOR_WEIGHTS = 0.85
_RUNGS = {"l2_class": "L2", "l3_class": "L3", "dram_class": "RAM"}
_INT8_DOT_PRODUCTS = {
    "amx_int8": "AMX",
    "avx512_vnni": "AVX-512 VNNI",
    "avx_vnni": "AVX-VNNI",
    "i8mm": "Arm i8mm",
    "asimddp": "Arm dotprod",
}
Report = Mapping[str, Any]


def _model_in_l3(data: Report) -> str | None:
    kb = number_at(data, "cpu", "cache", "per_level_kb", "l3")
    if kb is None:
        return None
    mb = kb * 1024 * _L3_SHARE_FOR_WEIGHTS / 1e6
    size = f"{int(mb)}" if mb >= 20 else f"{mb:.{1 if mb >= 2 else 2}f}"
    return (
        f"A model of up to about {size} MB ({size}M int8 weights) stays in one L3 cache of "
        f"{binary_size(kb * 1024)}; a larger one streams from RAM."
    )


def _ladder(data: Report) -> str | None:
    rates = {
        name: rate
        for key, name in _RUNGS.items()
        if (rate := number_at(data, "bandwidth_ladder", key, "gbps"))
    }
    if not rates:
        return None
    parts = [f"{rate:.1f} GB/s from {name}" for name, rate in rates.items()]
    if len(parts) == 1:
        return f"One core reads {parts[0]}."
    first, *_, last = rates
    return (
        f"One core reads {', '.join(parts[:-1])} and {parts[-1]}: "
        f"{first} is {rates[first] / rates[last]:.1f}x as fast as {last}."
    )


def _barrier(data: Report) -> str | None:
    sleeping = number_at(data, "thread_sync_us_per_round")
    if sleeping is None:
        return None
    spinning = number_at(data, "probes", "sync_spin", "value")
    aside = f" ({figure(spinning)} if they spin)" if spinning else ""
    # Two threads halve the work and pay one round trip, so they break even at twice its cost.
    return (
        f"A barrier costs about {figure(sleeping)} microseconds between threads that sleep{aside}, "
        f"so one thread is better for steps shorter than {figure(2 * sleeping)} microseconds."
    )


def _int8(data: Report) -> str | None:
    isa = value_at(data, "isa")
    if not isinstance(isa, Mapping):
        return None
    listed = isa.get("features")

    def has(feature: str) -> bool:
        return isa.get(feature) is True or (isinstance(listed, list) and feature in listed)

    if found := [name for feature, name in _INT8_DOT_PRODUCTS.items() if has(feature)]:
        return f"int8 has hardware dot products here: {', '.join(found)}."
    if has("avx2") and has("fma"):
        return (
            "int8 has no hardware dot products here, only AVX2 with FMA: quantizing mostly saves "
            "memory traffic."
        )
    if any(isinstance(value, bool) for value in isa.values()):
        return "int8 has no hardware dot products here: quantizing mostly saves memory traffic."
    return None


def _quota(data: Report) -> str | None:
    quota = number_at(data, "virtualization", "vcpu_quota")
    if quota is None:
        return None
    usable = number_at(data, "limits", "usable_cpus") or max(quota, 1)
    return (
        f"The CPU quota is {quota:g} CPUs' worth of time, and a process that takes more is "
        f"throttled; run at most {counted(int(usable), 'busy thread')}."
    )


def verdict(data: Report) -> list[str]:
    """Says what a report's figures mean for running a model.

    Args:
        data: A report from `collect()` or from a file, whole or in part.

    Returns:
        A sentence on each of these that `data` shows: the model that fits the L3 cache, the read
        rates, the cost of a barrier, int8 dot products and the CPU quota.

    Raises:
        TypeError: `data` is not a mapping.

    Example:
        >>> from hwcfg import report
        >>> report.verdict({"isa": {"avx512_vnni": True}})
        ['int8 has hardware dot products here: AVX-512 VNNI.']
    """
    if not isinstance(data, Mapping):
        raise TypeError(f"data must be a report's dict, not {type(data).__name__}")
    topics = (_model_in_l3, _ladder, _barrier, _int8, _quota)
    return [sentence for topic in topics if (sentence := topic(data))]
