"""Reads the same values as get_amdsmi_specs from the GPU's driver, without amd-smi."""

from typing import Any

from hwcfg._gpu.survey import specs_of


def read_gpu_specs(number: int) -> dict[str, Any]:
    """The specs of the GPU with index `number` in amd-smi or nvidia-smi; empty if there is none."""
    gpu = specs_of(number)
    if not gpu:
        return {}
    level = (gpu["performance_level"] or "").rpartition("_")[2].lower()
    return {
        "gpuid": None if gpu["device_id"] is None else f"{gpu['device_id']:#06x}",
        "market_name": gpu["name"],
        "vbios_version": gpu["vbios"],
        "vram": gpu["total_bytes"],
        # amd-smi calls this level "std". Matching it keeps specs from the two sources equal.
        "performance_level": "std" if level == "standard" else level or None,
        "system_clk": None if gpu["core_mhz"] is None else f"{gpu['core_mhz']}Mhz",
        "memory_clk": None if gpu["memory_mhz"] is None else f"{gpu['memory_mhz']}Mhz",
    }
