"""Apple silicon's GPU, which is part of the processor."""

import os

from hwcfg import _core
from hwcfg._gpu.records import make_gpus
from hwcfg._gpu.vendors.interface import Vendor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.vendors.interface import GpuEntry

# Darwin 23 is macOS 14. The kernel's version is used because macOS reports its own as 10.16 to
# programs built with an old SDK.
_FIRST_DARWIN_WITH_BF16 = 23


class Apple(Vendor):
    name = "apple"
    device_type = "mps"
    supports_ranks = False

    def __init__(self) -> None:
        # Current torch has no x86-64 build for macOS, so Intel Macs and Rosetta have no usable GPU.
        self.entries = self.visible = [_gpu_entry()] if os.uname().machine == "arm64" else []
        self.gpus = make_gpus(self.name, self.visible)


def _gpu_entry() -> "GpuEntry":
    memory = _core.memory(None)
    return {
        "name": _core.cpu(None, None).name,
        "total_bytes": memory.total_bytes,
        "free_bytes": memory.available_bytes,
        "bf16": int(os.uname().release.partition(".")[0]) >= _FIRST_DARWIN_WITH_BF16,
        "tf32": False,
        "fp8": False,
        "unified_memory": True,
        "mig": False,
    }
