"""The facts of get_amdsmi_specs without amd-smi: from NVML, or from sysfs."""

from typing import Any

from hwcfg import _core
from hwcfg._base import no_fork
from hwcfg._gpu import amd, ask_nvml, nvidia


def describe(number: int, amd_root: object = None) -> dict[str, Any]:
    """GPU `number` as the vendor's own tool counts, with no mask; empty if there is none."""
    with no_fork:
        if cards := nvidia.cards(ask_nvml()):
            gpu = next((card for card in cards if card["number"] == number), None)
            if gpu is None:
                return {}
            return _facts(nvidia.with_host_memory(gpu), _core.gpu_state(None, False, number))

    nodes = sorted(amd.accessible(_core.amd_gpus(amd_root)), key=lambda n: n["pci_bus_id"] or "")
    if number >= len(nodes):
        return {}
    gpu = nodes[number]
    # Of a card's partitions, only the first has the card's files.
    first = next(
        (n for n in nodes if n["pci_bus_id"] and n["pci_bus_id"] == gpu["pci_bus_id"]), gpu
    )
    return _facts(gpu, _core.gpu_state(amd_root, True, first["number"] or -1))


def _facts(gpu: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    level = (state["performance_level"] or "").rpartition("_")[2].lower()
    return {
        "gpuid": None if gpu["device_id"] is None else f"{gpu['device_id']:#06x}",
        "market_name": gpu["name"],
        "vbios_version": state["vbios"],
        "vram": gpu["total_bytes"],
        # amd-smi's word for it, so that specs taken either way are equal.
        "performance_level": "std" if level == "standard" else level or None,
        "system_clk": None if state["core_mhz"] is None else f"{state['core_mhz']}Mhz",
        "memory_clk": None if state["memory_mhz"] is None else f"{state['memory_mhz']}Mhz",
    }
