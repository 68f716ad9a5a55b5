"""Makes the meters of NVIDIA's GPUs, which use NVML alone."""

from typing import TYPE_CHECKING, Any

from hwcfg import _core
from hwcfg._gpu.vendors.meter import Meter, Reading, make_meter

if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import GpuEntry


def meters(entries: "list[GpuEntry]", visible: "list[GpuEntry]") -> list[Meter]:
    def meter(entry: "GpuEntry") -> Meter:
        number = entry["number"]
        # The listing has each card followed by its slices, so a whole card gets -1.
        on_card = [other for other in entries if other["number"] == number]
        mig_slice = next(i for i, other in enumerate(on_card) if other is entry) - 1

        def read(part: int) -> Reading:
            return Reading._make(_core.nvml_usage(number, mig_slice, part))

        def read_health() -> dict[str, Any] | None:
            return _core.nvml_health(number, False)

        return make_meter(entry, visible, read, read_health)

    return [meter(entry) for entry in entries if not entry["fault"] and not entry["mig_mode"]]
