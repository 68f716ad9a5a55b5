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


@dataclass(frozen=True)
class DevicePlacement:
    """The CPU, or the GPU that torch calls `cuda:gpu`.

    Wherever one is taken, a string such as "cuda:1", a GPU's index and a torch.device work too.

    Attributes:
        type: "cpu" or "cuda".
        gpu: The GPU's index. A negative one means GPU 0 for "cuda"; "cpu" ignores it.

    Raises:
        TypeError: `type` is no string, or `gpu` is no whole number.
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
        """The same place, with gpu -1 for the CPU and 0 for "cuda" with no index."""
        gpu = max(self.gpu, 0) if self.type == "cuda" else -1
        return self if gpu == self.gpu else DevicePlacement(self.type, gpu)

    def to_dict(self) -> dict[str, Any]:
        """Both fields by name, ready for JSON."""
        return asdict(self)


CPU = DevicePlacement()


@functools.cache
def of_gpu(gpu: int) -> DevicePlacement:
    """The placement of a GPU's index. Inside this package, the index -1 stands for the CPU."""
    return DevicePlacement("cuda", gpu) if gpu >= 0 else CPU


def checked_gpu(gpu: int) -> int:
    if gpu > device_string.MAX_INDEX:
        raise DeviceError(f"there is no cuda:{gpu}: the index is {device_string.MAX_INDEX} at most")
    return gpu


@functools.cache
def _gpu_of_text(text: str) -> int:
    kind, index = device_string.parse(text)
    if kind not in ("cpu", "cuda"):
        raise DeviceError(f"tensors can be placed on 'cpu' or 'cuda', not on {text!r}")
    return (index or 0) if kind == "cuda" else -1


def gpu_of(place: object, name: str = "target") -> int:
    """The GPU's index of a Target, or -1 for the CPU. Errors call the argument `name`."""
    if isinstance(place, str):
        return _gpu_of_text(place)
    if isinstance(place, DevicePlacement):
        return checked_gpu(max(place.gpu, 0)) if place.type == "cuda" else -1
    try:
        return _gpu_of_text(device_string.text_of(place))
    except TypeError:
        raise TypeError(
            f"{name} must be a DevicePlacement, a string such as 'cuda:0', a GPU's index or a "
            f"torch.device, not {type(place).__name__}"
        ) from None
