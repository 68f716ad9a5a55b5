"""Where a tensor or a layer lives."""

import functools
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from hwcfg._base import device_string
from hwcfg._base.arguments import whole_number
from hwcfg._base.errors import DeviceError

if TYPE_CHECKING:
    import torch

Target: TypeAlias = "DevicePlacement | str | int | torch.device"
# Inside this package a device is an integer: the index of a GPU, or this value for the CPU.
CPU_INDEX = -1


@dataclass(frozen=True)
class DevicePlacement:
    """The CPU, or the GPU that torch calls `cuda:gpu`.

    Functions that take a DevicePlacement also take a string such as "cuda:1", a GPU's index or a
    torch.device.

    Attributes:
        type: "cpu" or "cuda".
        gpu: The GPU's index. A negative one means GPU 0 for "cuda"; "cpu" ignores it.

    Raises:
        TypeError: `type` is not a string, or `gpu` is not a whole number.
        ValueError: `type` is neither "cpu" nor "cuda".

    Example:
        >>> from hwcfg.device import DevicePlacement
        >>> DevicePlacement("cuda").normalize().to_dict()
        {'type': 'cuda', 'gpu': 0}
    """

    __module__ = "hwcfg.device"

    type: Literal["cpu", "cuda"] = "cpu"
    gpu: int = -1

    def __post_init__(self) -> None:
        if not isinstance(self.type, str):
            raise TypeError(f"type must be 'cpu' or 'cuda', not {type(self.type).__name__}")
        if self.type not in ("cpu", "cuda"):
            raise ValueError(f"type must be 'cpu' or 'cuda', not {self.type!r}")
        object.__setattr__(self, "gpu", whole_number("gpu", self.gpu))

    def normalize(self) -> "DevicePlacement":
        """Returns this placement with `gpu` set to -1 for the CPU, and to at least 0 for "cuda"."""
        gpu = max(self.gpu, 0) if self.type == "cuda" else CPU_INDEX
        return self if gpu == self.gpu else DevicePlacement(self.type, gpu)

    def to_dict(self) -> dict[str, Any]:
        """Returns both fields as a dict that can be written as JSON."""
        return asdict(self)


CPU = DevicePlacement()


@functools.cache
def from_index(gpu: int) -> DevicePlacement:
    """Returns the placement for a GPU's index or for CPU_INDEX."""
    return DevicePlacement("cuda", gpu) if gpu >= 0 else CPU


def checked_gpu_index(gpu: int) -> int:
    if gpu > device_string.MAX_INDEX:
        raise DeviceError(f"there is no cuda:{gpu}: the index is {device_string.MAX_INDEX} at most")
    return gpu


@functools.cache
def _parse_device_index(text: str) -> int:
    kind, index = device_string.parse(text)
    if kind not in ("cpu", "cuda"):
        raise DeviceError(f"tensors can be placed on 'cpu' or 'cuda', not on {text!r}")
    return (index or 0) if kind == "cuda" else CPU_INDEX


def device_index(place: object, name: str = "target") -> int:
    """Converts a Target to a GPU's index or CPU_INDEX. `name` is the argument's name in errors."""
    if isinstance(place, str):
        return _parse_device_index(place)
    if isinstance(place, DevicePlacement):
        return checked_gpu_index(max(place.gpu, 0)) if place.type == "cuda" else CPU_INDEX
    try:
        return _parse_device_index(device_string.text_of(place))
    except TypeError:
        raise TypeError(
            f"{name} must be a DevicePlacement, a string such as 'cuda:0', a GPU's index or a "
            f"torch.device, not {type(place).__name__}"
        ) from None
