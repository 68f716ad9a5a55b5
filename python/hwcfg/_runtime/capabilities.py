"""What one device can run, and the attention kernel to use on it."""

import sys

from hwcfg._base import device_string, no_fork
from hwcfg._runtime.device_survey import detect_for_device, warn_of_cpu_fallback
from hwcfg._runtime.lazy_dataclass import dataclass, fields_for_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    import torch

    from hwcfg._gpu.records import Gpu

    Kernel = Literal["sdpa", "flash_attn2", "flash_attn3", "block_sparse", "triton_block_sparse"]

_GIB = 2**30
_OPTIONAL_KERNELS = ("flash_attn2", "flash_attn3", "block_sparse", "triton_block_sparse")
_SPARSE_KERNELS: "tuple[Kernel, ...]" = ("block_sparse", "triton_block_sparse", "sdpa")
_DENSE_KERNELS: "tuple[Kernel, ...]" = ("flash_attn3", "flash_attn2", "sdpa")


@dataclass(frozen=True)
class HardwareCapabilities:
    """What one device can run, as a frozen dataclass. `detect_hardware` makes it.

    A kernel's flag is true when its package is installed and this GPU can run it.

    Attributes:
        device: The device as it was asked for, such as "cuda:0".
        device_name: The GPU's name, or "CPU".
        compute_capability: The GPU's compute capability, such as (9, 0); None for the CPU.
        total_memory_gib: The GPU's memory in GiB; 0.0 for the CPU.
        cuda: Whether this is a GPU that the installed torch can use.
        bf16: Whether it computes in bfloat16 natively.
        flash_attn2: FlashAttention 2, from the package flash_attn.
        flash_attn3: FlashAttention 3, from flash_attn_interface.
        block_sparse: Block-sparse attention, from block_sparse_attn.
        triton_block_sparse: Block-sparse attention in Triton, from flashvsr_attn.

    Example:
        >>> import hwcfg
        >>> capabilities = hwcfg.detect_hardware()
        >>> capabilities.sm, capabilities.bf16, capabilities.supports("sdpa")
        (90, True, True)
    """

    __module__ = "hwcfg"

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

    def __init__(
        self,
        device: str,
        device_name: str,
        compute_capability: tuple[int, int] | None,
        total_memory_gib: float,
        cuda: bool,
        bf16: bool,
        flash_attn2: bool,
        flash_attn3: bool,
        block_sparse: bool,
        triton_block_sparse: bool,
    ) -> None:
        given = locals()
        for name in HardwareCapabilities.__annotations__:
            object.__setattr__(self, name, given[name])

    @property
    def sm(self) -> int | None:
        """The compute capability as one number: 90 for (9, 0)."""
        if self.compute_capability is None:
            return None
        major, minor = self.compute_capability
        return 10 * major + minor

    def supports(self, kernel: str) -> bool:
        """Whether an attention kernel can be used.

        Args:
            kernel: "sdpa", which is always supported, or a flag's name. Other names give False.
        """
        if kernel in _OPTIONAL_KERNELS:
            return bool(self.cuda and getattr(self, kernel))
        return kernel == "sdpa"

    def to_dict(self) -> "dict[str, Any]":
        """Every field by name, ready for JSON."""
        return fields_for_json(self)


def _current_index() -> int:
    """Returns torch's current device, or 0 if CUDA has not started, as asking would start it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    started = getattr(cuda, "is_initialized", None)
    return int(cuda.current_device()) if cuda and started and started() else 0


def _device_name(gpu: "Gpu") -> str:
    return gpu.name or f"{gpu.vendor.upper()} {gpu.arch or 'GPU'}"


def detect_hardware(device: "str | int | torch.device" = "cuda:0") -> HardwareCapabilities:
    """What a device can run, found without importing torch or any kernel's package.

    Args:
        device: What `torch.device` takes: a string, a GPU's index or a `torch.device`. Plain
            "cuda" is torch's current device if torch has started CUDA, else GPU 0.

    Returns:
        The device's capabilities. The CPU's are returned if the device is not cuda, if there is no
        usable GPU, or if the installed torch cannot use this GPU. If torch was built for an
        accelerator that this machine has, a RuntimeWarning explains the fallback.

    Raises:
        DeviceError: The device is malformed, or there are usable GPUs but none of that index.
        TypeError: `device` is of another type.
        ValueError: HWCFG_GPU_TIMEOUT is malformed.

    Example:
        >>> import hwcfg
        >>> hwcfg.detect_hardware("cuda:1").device_name
        'NVIDIA H100 80GB HBM3'
    """
    kind, index = device_string.parse(device)
    text = device_string.text_of(device)
    flags = dict.fromkeys(("cuda", "bf16", *_OPTIONAL_KERNELS), False)
    cpu = HardwareCapabilities(text, "CPU", None, 0.0, **flags)
    if kind in ("cpu", "meta", "mps"):
        return cpu
    survey = detect_for_device(look_for_cards=False)
    if survey is None or not survey.usable:
        warn_of_cpu_fallback(survey, 0)
        return cpu
    if kind != "cuda" or survey.device_type != "cuda":
        return cpu

    gpus = survey.gpus
    index = _current_index() if index is None else index
    if index >= len(gpus):
        visible = "only cuda:0" if len(gpus) == 1 else f"cuda:0 to cuda:{len(gpus) - 1}"
        message = f"there is no device cuda:{index}: this process sees {visible}"
        raise device_string.device_error(message)
    if index in survey.obstacles:
        warn_of_cpu_fallback(survey, index)
        return cpu
    with no_fork:
        from hwcfg._gpu.survey import can_run_kernel

    gpu = gpus[index]
    return HardwareCapabilities(
        device=text,
        device_name=_device_name(gpu),
        compute_capability=gpu.compute_capability,
        total_memory_gib=(gpu.total_bytes or 0) / _GIB,
        cuda=True,
        bf16=bool(gpu.bf16),
        **{kernel: can_run_kernel(kernel, gpu) for kernel in _OPTIONAL_KERNELS},
    )


def select_kernels(
    capabilities: HardwareCapabilities,
    *,
    attention: "Kernel | Literal['auto']" = "auto",
    sparse: bool = True,
) -> "Kernel":
    """The best supported attention kernel, or the one named if it is supported.

    Args:
        capabilities: What `detect_hardware` returned.
        attention: "auto", or the kernel to insist on.
        sparse: Whether "auto" prefers "block_sparse" and then "triton_block_sparse", or else
            "flash_attn3" and then "flash_attn2". Either way the last resort is "sdpa".

    Returns:
        The kernel's name.

    Raises:
        RuntimeError: The kernel named is unavailable. The text gives the cause and the remedy.
        TypeError: An argument is of another type.

    Example:
        >>> import hwcfg
        >>> hwcfg.select_kernels(hwcfg.detect_hardware("cpu"), sparse=False)
        'sdpa'
    """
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
    if kernel not in _OPTIONAL_KERNELS:
        return f"there is no such kernel; choose from auto, sdpa, {', '.join(_OPTIONAL_KERNELS)}"
    if not capabilities.cuda:
        return (
            "it needs a GPU that torch can use; pass attention='auto', or see "
            "hwcfg.gpu_problems() if this machine has one"
        )
    with no_fork:
        from hwcfg._gpu import detection
        from hwcfg._gpu.records import Gpu
        from hwcfg._gpu.survey import VENDORS, vendor_named

    # `capabilities` names no vendor and may describe another machine. If it matches no GPU here,
    # assume the most common vendor.
    capability = capabilities.compute_capability
    described = Gpu(index=0, vendor=VENDORS[0], compute_capability=capability)
    gpu = next(
        (gpu for gpu in detection.gpus() if _device_name(gpu) == capabilities.device_name),
        described,
    )
    vendor = vendor_named(gpu.vendor)
    if reason := vendor.kernel_obstacle(kernel, gpu):
        return f"{reason}; pass attention='auto' for the best kernel that it runs"
    module = vendor.missing_module(kernel) or vendor.kernel_modules(kernel)[0]
    return f"the module {module} was not found; install it, or pass attention='auto'"
