"""What hardware a training script may use, and how to use it."""

from hwcfg._base import no_fork as _no_fork

__all__ = [
    "Cache",
    "Cpu",
    "DeviceError",
    "Gpu",
    "HardwareCapabilities",
    "HardwareConfig",
    "Launch",
    "Memory",
    "MemoryEstimate",
    "OutOfMemoryError",
    "Plan",
    "cpu",
    "detect_hardware",
    "estimate_memory",
    "get_training_strategy",
    "gpu_problems",
    "gpus",
    "launch",
    "memory",
    "plan",
    "require_gpus",
    "select_kernels",
]

# Importing typing or dataclasses takes longer than all of detection, so names load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg import device as device
    from hwcfg import report as report
    from hwcfg import specs as specs
    from hwcfg._base.errors import DeviceError, OutOfMemoryError
    from hwcfg._facts import Cache, Cpu, Memory, cpu, memory
    from hwcfg._gpu import Gpu, gpu_problems, gpus, require_gpus
    from hwcfg._training.capabilities import HardwareCapabilities, detect_hardware, select_kernels
    from hwcfg._training.config import HardwareConfig, get_training_strategy
    from hwcfg._training.launch import Launch, launch
    from hwcfg._training.planning import MemoryEstimate, Plan, estimate_memory, plan

    __version__: str
else:
    _HOMES = {
        "_training.capabilities": ("HardwareCapabilities", "detect_hardware", "select_kernels"),
        "_training.config": ("HardwareConfig", "get_training_strategy"),
        "_base.errors": ("DeviceError", "OutOfMemoryError"),
        "_facts": ("Cache", "Cpu", "Memory", "cpu", "memory"),
        "_gpu": ("Gpu", "gpu_problems", "gpus", "require_gpus"),
        "_training.launch": ("Launch", "launch"),
        "_training.planning": ("MemoryEstimate", "Plan", "estimate_memory", "plan"),
    }

    def __getattr__(name: str) -> object:
        if name in ("device", "report", "specs"):
            with _no_fork:
                return __import__(f"hwcfg.{name}", fromlist=["__name__"])
        if name == "__version__":
            with _no_fork:
                from hwcfg._base.version import VERSION
            return VERSION
        for home, names in _HOMES.items():
            if name in names:
                with _no_fork:
                    module = __import__(f"hwcfg.{home}", fromlist=names)
                value = globals()[name] = getattr(module, name)
                return value
        raise AttributeError(f"module 'hwcfg' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "device", "report", "specs"]


del TYPE_CHECKING
