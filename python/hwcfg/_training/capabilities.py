"""What one device can run, and the attention kernel to use on it."""

import sys
from dataclasses import dataclass

from hwcfg import _gpu
from hwcfg._base import device_string
from hwcfg._base.errors import DeviceError
from hwcfg._gpu.records import Gpu
from hwcfg._gpu.software import KERNEL_PACKAGES
from hwcfg._gpu.survey import runs, vendor_named

TYPE_CHECKING = False
if TYPE_CHECKING:
    import torch

_GIB = 2**30
_SPARSE_KERNELS = ("block_sparse", "triton_block_sparse", "sdpa")
_DENSE_KERNELS = ("flash_attn3", "flash_attn2", "sdpa")


@dataclass(frozen=True)
class HardwareCapabilities:
    """A kernel's flag is true when its package is installed and this GPU can run it."""

    device: str
    device_name: str
    compute_capability: tuple[int, int] | None
    total_memory_gib: float
    cuda: bool
    bf16: bool
    flash_attn2: bool
    flash_attn3: bool
    block_sparse: bool
    triton_block_sparse: bool

    @property
    def sm(self) -> int | None:
        """The compute capability as one number: 90 for (9, 0)."""
        if self.compute_capability is None:
            return None
        major, minor = self.compute_capability
        return 10 * major + minor

    def supports(self, kernel: str) -> bool:
        if kernel in tuple(KERNEL_PACKAGES):
            return bool(self.cuda and getattr(self, kernel))
        return kernel == "sdpa"


HardwareCapabilities.__module__ = "hwcfg"


def _current_index() -> int:
    """torch's current device if it has started CUDA. Asking earlier would start it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    started = getattr(cuda, "is_initialized", None)
    return int(cuda.current_device()) if cuda and started and started() else 0


def _name(gpu: Gpu) -> str:
    return gpu.name or f"{gpu.vendor.upper()} {gpu.arch or 'GPU'}"


def detect_hardware(device: "str | torch.device" = "cuda:0") -> HardwareCapabilities:
    """What a device can run. Where torch would have no GPU, that is the CPU's answer."""
    kind, index = device_string.parse(device)
    text = device_string.text_of(device)
    available, gpus = _gpu.usable() if kind == "cuda" else ("cpu", ())
    if available != "cuda":
        flags = dict.fromkeys(("cuda", "bf16", *KERNEL_PACKAGES), False)
        return HardwareCapabilities(text, "CPU", None, 0.0, **flags)

    index = _current_index() if index is None else index
    if index >= len(gpus):
        visible = "only cuda:0" if len(gpus) == 1 else f"cuda:0 to cuda:{len(gpus) - 1}"
        raise DeviceError(f"there is no device cuda:{index}: this process sees {visible}")
    gpu = gpus[index]
    return HardwareCapabilities(
        device=text,
        device_name=_name(gpu),
        compute_capability=gpu.compute_capability,
        total_memory_gib=(gpu.total_bytes or 0) / _GIB,
        cuda=True,
        bf16=bool(gpu.bf16),
        **{kernel: runs(kernel, gpu) for kernel in KERNEL_PACKAGES},
    )


def select_kernels(
    capabilities: HardwareCapabilities, *, attention: str = "auto", sparse: bool = True
) -> str:
    """The best supported attention kernel, or the one named if it is supported."""
    if not hasattr(capabilities, "supports"):
        kind = type(capabilities).__name__
        raise TypeError(f"capabilities must come from detect_hardware(), not be a {kind}")
    if not isinstance(attention, str):
        raise TypeError(f"attention must be a string, not {type(attention).__name__}")
    if attention == "auto":
        return next(filter(capabilities.supports, _SPARSE_KERNELS if sparse else _DENSE_KERNELS))
    if capabilities.supports(attention):
        return attention
    raise RuntimeError(
        f"attention kernel {attention!r} is unavailable on {capabilities.device_name}: "
        f"{_cause_and_remedy(capabilities, attention)}"
    )


def _cause_and_remedy(capabilities: HardwareCapabilities, kernel: str) -> str:
    if kernel not in KERNEL_PACKAGES:
        return f"there is no such kernel; choose from auto, sdpa, {', '.join(KERNEL_PACKAGES)}"
    if not capabilities.cuda:
        return (
            "it needs a GPU that torch can use; pass attention='auto', or see "
            "hwcfg.gpu_problems() if this machine has one"
        )
    # The record has no vendor and may describe another machine.
    described = Gpu(
        index=0, mig=False, vendor="nvidia", compute_capability=capabilities.compute_capability
    )
    gpu = next((gpu for gpu in _gpu.gpus() if _name(gpu) == capabilities.device_name), described)
    if reason := vendor_named(gpu.vendor).kernel_obstacle(kernel, gpu):
        return f"{reason}; pass attention='auto' for the best kernel that it runs"
    package = vendor_named(gpu.vendor).missing_module(kernel) or KERNEL_PACKAGES[kernel]
    return f"the module {package} was not found; install it, or pass attention='auto'"
