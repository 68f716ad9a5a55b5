"""Which device runs each layer of a model."""

from collections.abc import Iterable
from typing import Any

from hwcfg._base.arguments import whole_number
from hwcfg._base.errors import DeviceError
from hwcfg.device import _placement
from hwcfg.device._cuda_runtime import require_copy_targets
from hwcfg.device._placement import DevicePlacement, Target
from hwcfg.device._weight_cache import WeightCache, checked_capacity


def _per_layer_list(name: str, items: object) -> list[Any]:
    if isinstance(items, (str, bytes, dict, set)) or not isinstance(items, Iterable):
        raise TypeError(
            f"{name} must be a list with one item per layer, not {type(items).__name__}"
        )
    return list(items)


class DeviceDispatcher:
    """Records which device runs each layer of a model, and keeps a WeightCache for each GPU.

    Args:
        layer_devices: Each layer's placement, in order. The list is copied.
        capacity_bytes: The budget of each GPU's cache, or None for no limit.

    Raises:
        TypeError: `layer_devices` is not a list of placements.
        ValueError: `capacity_bytes` is negative.
        DeviceError: A placement is malformed.

    Example:
        >>> from hwcfg.device import DeviceDispatcher
        >>> dispatcher = DeviceDispatcher(["cuda:0", "cuda:1", "cpu"])
        >>> dispatcher.layer_placement(1), dispatcher.num_gpu_layers()
        (DevicePlacement(type='cuda', gpu=1), 2)
    """

    __module__ = "hwcfg.device"

    def __init__(
        self, layer_devices: Iterable[Target], *, capacity_bytes: int | None = None
    ) -> None:
        self._layers = tuple(
            _placement.from_index(_placement.device_index(place, f"layer_devices[{i}]"))
            for i, place in enumerate(_per_layer_list("layer_devices", layer_devices))
        )
        self._capacity = checked_capacity(capacity_bytes)
        self._caches: dict[int, WeightCache] = {}

    @classmethod
    def fit(cls, layer_bytes: Iterable[int], *, reserve_bytes: int = 2 << 30) -> "DeviceDispatcher":
        """Fills each GPU's free memory in turn with consecutive layers; the rest go to the CPU.

        Args:
            layer_bytes: Each layer's size in bytes, in order.
            reserve_bytes: Memory to leave free on each GPU, for the CUDA context and activations.

        Returns:
            A dispatcher whose caches have no budget.

        Raises:
            TypeError: A size is not a whole number.
            ValueError: A size is negative.
            DeviceError: There are GPUs, but layers would go to the CPU for a reason other than
                lack of memory, such as a missing CUDA Runtime. The message gives the reason.
        """
        sizes = [
            whole_number(f"layer_bytes[{i}]", size, minimum=0)
            for i, size in enumerate(_per_layer_list("layer_bytes", layer_bytes))
        ]
        reserve = whole_number("reserve_bytes", reserve_bytes, minimum=0)
        try:
            gpus = require_copy_targets() if sizes else ()
        except DeviceError as error:
            raise DeviceError(f"no layer can be placed on a GPU: {error}") from None
        layers: list[DevicePlacement] = []
        for gpu in gpus:
            if gpu.free_bytes is None:
                continue
            available = gpu.free_bytes - reserve
            while len(layers) < len(sizes) and sizes[len(layers)] <= available:
                available -= sizes[len(layers)]
                layers.append(_placement.from_index(gpu.index))
        layers_left = len(sizes) - len(layers)
        if layers_left and (unknown := [gpu.index for gpu in gpus if gpu.free_bytes is None]):
            raise DeviceError(
                f"the driver does not say how much of cuda:{unknown[0]} is free, so the layers "
                "cannot be fitted; give DeviceDispatcher a device for each layer instead"
            )
        return cls(layers + [_placement.CPU] * layers_left)

    def layer_placement(self, i: int) -> DevicePlacement:
        """Returns a layer's placement. A layer that is not in the list runs on the CPU.

        Args:
            i: The layer's index. A negative one does not count from the end.
        """
        i = whole_number("i", i)
        return self._layers[i] if 0 <= i < len(self._layers) else _placement.CPU

    def is_layer_on_gpu(self, i: int) -> bool:
        """Returns whether a layer is placed on a GPU.

        Args:
            i: The layer's index, as for `layer_placement`.
        """
        return self.layer_placement(i).type == "cuda"

    def num_gpu_layers(self) -> int:
        """Returns how many layers are placed on GPUs."""
        return sum(place.type == "cuda" for place in self._layers)

    def get_weight_cache(self, gpu_id: int) -> WeightCache:
        """Returns a GPU's cache. It is created by the first call, and later calls return it again.

        Args:
            gpu_id: The GPU's index.

        Raises:
            ValueError: `gpu_id` is negative.
        """
        gpu = whole_number("gpu_id", gpu_id, minimum=0)
        if gpu in self._caches:
            return self._caches[gpu]
        # If two threads race, setdefault keeps one cache. The other is empty and is dropped.
        return self._caches.setdefault(gpu, WeightCache(gpu, capacity_bytes=self._capacity))

    def clear(self) -> None:
        """Empties every cache. The placements and the cache objects are kept."""
        for cache in list(self._caches.values()):
            cache.clear()

    def __repr__(self) -> str:
        return f"<DeviceDispatcher: {self.num_gpu_layers()} of {len(self._layers)} layers on GPUs>"
