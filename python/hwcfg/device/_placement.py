"""Where a tensor or a layer lives."""

import functools
from dataclasses import dataclass

from hwcfg._base import device_string
from hwcfg._base.arguments import whole_number
from hwcfg._base.errors import DeviceError

_LAST_GPU = 127


@dataclass(frozen=True)
class DevicePlacement:
    """The CPU, or the GPU that torch calls `cuda:gpu`."""

    __module__ = "hwcfg.device"

    type: str = "cpu"
    gpu: int = -1

    def __post_init__(self) -> None:
        if not isinstance(self.type, str):
            raise TypeError(f"type must be 'cpu' or 'cuda', not {type(self.type).__name__}")
        if self.type not in ("cpu", "cuda"):
            raise ValueError(f"type must be 'cpu' or 'cuda', not {self.type!r}")
        object.__setattr__(self, "gpu", whole_number("gpu", self.gpu))

    def normalize(self) -> "DevicePlacement":
        """The same place, with gpu -1 for the CPU and 0 for a GPU that was left open."""
        gpu = max(self.gpu, 0) if self.type == "cuda" else -1
        return self if gpu == self.gpu else DevicePlacement(self.type, gpu)


CPU = DevicePlacement()


@functools.cache
def of_gpu(gpu: int) -> DevicePlacement:
    """The CPU for -1."""
    return DevicePlacement("cuda", gpu) if gpu >= 0 else CPU


def checked_gpu(gpu: int) -> int:
    if gpu > _LAST_GPU:
        raise DeviceError(f"there is no cuda:{gpu}: the index is {_LAST_GPU} at most")
    return gpu


@functools.cache
def _gpu_of_text(text: str) -> int:
    kind, index = device_string.parse(text)
    if kind not in ("cpu", "cuda"):
        raise DeviceError(f"tensors can be placed on 'cpu' or 'cuda', not on {text!r}")
    return (index or 0) if kind == "cuda" else -1


def gpu_of(place: object, name: str = "target") -> int:
    """The GPU of a DevicePlacement, a string or a torch.device; -1 for the CPU."""
    if isinstance(place, str):
        return _gpu_of_text(place)
    if isinstance(place, DevicePlacement):
        return checked_gpu(max(place.gpu, 0)) if place.type == "cuda" else -1
    try:
        return _gpu_of_text(device_string.text_of(place))
    except TypeError:
        raise TypeError(
            f"{name} must be a DevicePlacement, a string such as 'cuda:0' or a torch.device, "
            f"not {type(place).__name__}"
        ) from None
