"""Writes the sentences that explain what a report's numbers mean for running a model.

The report may have been loaded from a file, so any key may be missing. No sentence rests on a
figure that the report marks as doubtful.
"""

from collections.abc import Mapping
from typing import Any

from hwcfg._base.stored import number_at, value_at
from hwcfg._base.units import binary_size, counted, figure
from hwcfg._measure.series import is_doubtful, trusted_value
from hwcfg._report.roofline import ridges

# The rest of the cache goes to activations, code and stacks.
_L3_SHARE_FOR_WEIGHTS = 0.85
_LADDER_LABELS = {"l2": "L2", "l3": "L3", "dram": "RAM"}
_INT8_DOT_PRODUCTS = {
    "amx_int8": "AMX",
    "avx512_vnni": "AVX-512 VNNI",
    "avx_vnni": "AVX-VNNI",
    "i8mm": "Arm i8mm",
    "asimddp": "Arm dotprod",
}
Report = Mapping[str, Any]


def _sweep_disputes_l3(data: Report) -> bool:
    checks = value_at(data, "sweep", "caches")
    return isinstance(checks, list) and any(
        value_at(check, "level") == "l3" and value_at(check, "agrees") is False for check in checks
    )


def _explain_l3_size(data: Report) -> str | None:
    kb = number_at(data, "cpu", "cache", "per_level_kb", "l3")
    if kb is None or _sweep_disputes_l3(data):
        return None
    mb = kb * 1024 * _L3_SHARE_FOR_WEIGHTS / 1e6
    if mb >= 20:
        size = str(int(mb))
    elif mb >= 2:
        size = f"{mb:.1f}"
    else:
        size = f"{mb:.2f}"
    return (
        f"A model of up to about {size} MB ({size}M int8 weights) stays in one L3 cache of "
        f"{binary_size(kb * 1024)}; a larger one streams from RAM."
    )


def _explain_bandwidth(data: Report) -> str | None:
    rates = {
        name: rate
        for level, name in _LADDER_LABELS.items()
        if (rate := number_at(data, "bandwidth_ladder", f"{level}_class", "gbps"))
        and not is_doubtful(value_at(data, "probes", f"bandwidth_{level}"))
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


def _explain_batch_size(data: Report) -> str | None:
    found = ridges(data, all_cores=True) or ridges(data, all_cores=False)
    if not found:
        return None
    *others, last = (f"{ridge.batch_size} in {ridge.dtype}" for ridge in found)
    sizes = f"{', '.join(others)} and {last}" if others else last
    return (
        f"At the peak rates of {counted(found[0].threads, 'thread')}, a matrix product stops "
        f"waiting for its weights from RAM at a batch size of about {sizes}. A real library stays "
        "below the peak, so it can stop waiting sooner, and it still gains from larger batches."
    )


def _explain_barrier_cost(data: Report) -> str | None:
    sleeping = number_at(data, "thread_sync_us_per_round")
    if sleeping is None or is_doubtful(value_at(data, "probes", "sync_block")):
        return None
    spinning = trusted_value(value_at(data, "probes", "sync_spin"))
    if_spinning = f" ({figure(spinning)} if they spin)" if spinning else ""
    # A second thread saves half of a step's time and adds one round trip, so it breaks even when
    # the step takes two round trips.
    return (
        f"A barrier costs about {figure(sleeping)} microseconds between threads that sleep"
        f"{if_spinning}, so one thread is better for steps shorter than {figure(2 * sleeping)} "
        "microseconds."
    )


def _explain_int8_support(data: Report) -> str | None:
    isa = value_at(data, "isa")
    if not isinstance(isa, Mapping):
        return None
    features = isa.get("features")

    def has(feature: str) -> bool:
        return isa.get(feature) is True or (isinstance(features, list) and feature in features)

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


def _explain_cpu_quota(data: Report) -> str | None:
    quota = number_at(data, "virtualization", "vcpu_quota")
    if quota is None:
        return None
    usable = number_at(data, "limits", "usable_cpus") or max(quota, 1)
    return (
        f"The CPU quota is {quota:g} CPUs' worth of time, and a process that takes more is "
        f"throttled; run at most {counted(int(usable), 'busy thread')}."
    )


def verdict(data: Report) -> list[str]:
    """Explains what a report's numbers mean for running a model.

    Args:
        data: A report from `collect()` or from a file, whole or in part.

    Returns:
        One sentence for each of these topics that `data` covers: the model size that fits in the L3
        cache, read bandwidth, the batch size at which a matrix product stops waiting for RAM, the
        cost of a barrier, int8 dot products and the CPU quota. A measurement that is flagged as
        doubtful is left out, and so is an L3 size that the sweep contradicts.

    Raises:
        TypeError: `data` is not a mapping.

    Example:
        >>> from hwcfg import report
        >>> report.verdict({"isa": {"avx512_vnni": True}})
        ['int8 has hardware dot products here: AVX-512 VNNI.']
    """
    if not isinstance(data, Mapping):
        raise TypeError(f"data must be a report's dict, not {type(data).__name__}")
    explainers = (
        _explain_l3_size,
        _explain_bandwidth,
        _explain_batch_size,
        _explain_barrier_cost,
        _explain_int8_support,
        _explain_cpu_quota,
    )
    return [sentence for explain in explainers if (sentence := explain(data))]
