"""The facts of get_amdsmi_specs without amd-smi, from the GPU's driver."""

from typing import Any

from hwcfg._gpu.survey import specs_of


def describe(number: int) -> dict[str, Any]:
    """GPU `number` as the vendor's own tool counts, with no mask; empty if there is none."""
    gpu = specs_of(number)
    if not gpu:
        return {}
    level = (gpu["performance_level"] or "").rpartition("_")[2].lower()
    return {
        "gpuid": None if gpu["device_id"] is None else f"{gpu['device_id']:#06x}",
        "market_name": gpu["name"],
        "vbios_version": gpu["vbios"],
        "vram": gpu["total_bytes"],
        # amd-smi's word for it, so that specs taken either way are equal.
        "performance_level": "std" if level == "standard" else level or None,
        "system_clk": None if gpu["core_mhz"] is None else f"{gpu['core_mhz']}Mhz",
        "memory_clk": None if gpu["memory_mhz"] is None else f"{gpu['memory_mhz']}Mhz",
    }
