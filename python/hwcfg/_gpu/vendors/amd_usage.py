"""Makes the meters of AMD's GPUs, which read the amdgpu driver's files in sysfs."""

from typing import TYPE_CHECKING, Any

from hwcfg import _core
from hwcfg._gpu.vendors.meter import PROCESSES, Meter, Reading, make_meter

if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import GpuEntry


def meters(entries: "list[GpuEntry]", visible: "list[GpuEntry]", root: object) -> list[Meter]:
    def meter(entry: "GpuEntry") -> Meter:
        address = entry["pci_bus_id"]
        partitions = [other for other in entries if address and other["pci_bus_id"] == address]
        # Of a card's partitions, only the first has the card's files.
        card = partitions[0] if partitions else entry

        def read(part: int) -> Reading:
            # The figures in those files are the whole card's, and say nothing of one partition.
            if part != PROCESSES and len(partitions) > 1:
                return Reading()
            reading = Reading._make(_core.amd_usage(root, entry["number"], part))
            # An integrated GPU allocates from the host's RAM, which the driver's VRAM leaves out.
            return reading._replace(memory_bytes=None) if entry["unified_memory"] else reading

        def read_health() -> dict[str, Any] | None:
            return _core.amd_health(root, card["number"])

        return make_meter(entry, visible, read, read_health)

    entries = [entry for entry in entries if entry["number"] is not None]
    return [*map(meter, entries)]
