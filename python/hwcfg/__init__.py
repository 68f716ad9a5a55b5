"""What hardware a training script may use, and how to use it."""

from hwcfg import _core
from hwcfg._core import Cache, Cpu, Memory

__all__ = [
    "Binding",
    "Cache",
    "Cpu",
    "DeviceError",
    "Gpu",
    "HardwareCapabilities",
    "HardwareConfig",
    "InferencePlan",
    "Launch",
    "Memory",
    "MemoryEstimate",
    "OutOfMemoryError",
    "Plan",
    "TorchBuild",
    "bind",
    "cpu",
    "detect_hardware",
    "estimate_memory",
    "get_training_strategy",
    "gpu_problems",
    "gpus",
    "launch",
    "memory",
    "plan",
    "plan_inference",
    "require_gpus",
    "select_kernels",
    "torch_build",
]

# Each further import would slow a cold start noticeably. So cpu(), memory() and gpus(), which every
# script calls, go straight to C from here, and the other names are imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg import device as device
    from hwcfg import report as report
    from hwcfg import specs as specs
    from hwcfg._base.errors import DeviceError, OutOfMemoryError
    from hwcfg._base.user_files import StrPath
    from hwcfg._cost.estimate import MemoryEstimate, estimate_memory
    from hwcfg._gpu.detection import gpu_problems, require_gpus
    from hwcfg._gpu.records import Gpu
    from hwcfg._gpu.software import TorchBuild, torch_build
    from hwcfg._inference import InferencePlan, plan_inference
    from hwcfg._plan import Plan, plan
    from hwcfg._runtime.binding import Binding, bind
    from hwcfg._runtime.capabilities import HardwareCapabilities, detect_hardware, select_kernels
    from hwcfg._runtime.config import HardwareConfig, get_training_strategy
    from hwcfg._runtime.launch import Launch, launch

    __version__: str
else:
    _LAZY_NAMES = {
        "hwcfg._base.errors": ("DeviceError", "OutOfMemoryError"),
        "hwcfg._base.version": ("__version__",),
        "hwcfg._gpu.detection": ("gpu_problems", "require_gpus"),
        "hwcfg._gpu.records": ("Gpu",),
        "hwcfg._gpu.software": ("TorchBuild", "torch_build"),
        "hwcfg._runtime.binding": ("Binding", "bind"),
        "hwcfg._runtime.capabilities": (
            "HardwareCapabilities",
            "detect_hardware",
            "select_kernels",
        ),
        "hwcfg._runtime.config": ("HardwareConfig", "get_training_strategy"),
        "hwcfg._runtime.launch": ("Launch", "launch"),
        "hwcfg._cost.estimate": ("MemoryEstimate", "estimate_memory"),
        "hwcfg._plan": ("Plan", "plan"),
        "hwcfg._inference": ("InferencePlan", "plan_inference"),
    }

    def __getattr__(name: str) -> object:
        if name in ("device", "report", "specs"):
            with _core.no_fork:
                return __import__(f"hwcfg.{name}", fromlist=["__name__"])
        for module_name, names in _LAZY_NAMES.items():
            if name in names:
                with _core.no_fork:
                    module = __import__(module_name, fromlist=names)
                value = globals()[name] = getattr(module, name)
                return value
        raise AttributeError(f"module 'hwcfg' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "device", "report", "specs"]


del TYPE_CHECKING


def cpu(*, sysroot: "StrPath | None" = None, cpuid_dump: "StrPath | None" = None) -> Cpu:
    """The machine's CPUs, and this process's share of them as it is now.

    Args:
        sysroot: A folder with another Linux machine's proc/ and sys/, or a file from
            `hwcfg capture`, to describe in place of this machine.
        cpuid_dump: A file with the output of `cpuid -r`, to describe in place of this CPU.

    Returns:
        A Cpu, in which a fact that cannot be read is None.

    Raises:
        TypeError: An argument is not a path.
        ValueError: A path is absent, or holds something else.

    Example:
        >>> import hwcfg
        >>> threads = hwcfg.cpu().usable
        >>> has_avx2 = "avx2" in hwcfg.cpu().features
    """
    if sysroot is None and cpuid_dump is None:
        return _core.cpu(None, None)
    with _core.no_fork:
        from hwcfg._machine import facts
    return facts.cpu(sysroot=sysroot, cpuid_dump=cpuid_dump)


def memory(*, sysroot: "StrPath | None" = None) -> Memory:
    """The host's memory, and this process's share of it as it is now.

    Args:
        sysroot: A folder with another Linux machine's proc/ and sys/, or a file from
            `hwcfg capture`, to describe in place of this machine.

    Returns:
        A Memory, in which a fact that cannot be read is None.

    Raises:
        TypeError: `sysroot` is not a path.
        ValueError: `sysroot` is absent, or holds something else.

    Example:
        >>> import hwcfg
        >>> cache_bytes = hwcfg.memory().usable_available_bytes // 4
    """
    if sysroot is None:
        return _core.memory(None)
    with _core.no_fork:
        from hwcfg._machine import facts
    return facts.memory(sysroot=sysroot)


def gpus(*, sysroot: "StrPath | None" = None) -> "tuple[Gpu, ...]":
    """The GPUs that this process can see, found without starting CUDA in it.

    Args:
        sysroot: A folder with another Linux machine's proc/ and sys/, or a file from
            `hwcfg capture`, to describe in place of this machine.

    Returns:
        A Gpu for each, where `gpus()[N]` is torch's `cuda:N`. If one is missing, gpu_problems()
        says why.

    Raises:
        TypeError: `sysroot` is not a path.
        ValueError: `sysroot` is absent or holds something else, or HWCFG_GPU_TIMEOUT is malformed.

    Example:
        >>> import hwcfg
        >>> for gpu in hwcfg.gpus():
        ...     print(gpu.index, gpu.name, gpu.bf16)
        0 NVIDIA H100 80GB HBM3 True
        1 NVIDIA H100 80GB HBM3 True
    """
    with _core.no_fork:
        if sysroot is None and not _core.gpu_vendors():
            return ()
        from hwcfg._gpu import detection
    return detection.gpus(sysroot=sysroot)
