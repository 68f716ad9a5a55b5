"""Which device runs each layer of a model."""

from collections.abc import Iterable
from typing import Any

from hwcfg import _gpu
from hwcfg._base.arguments import whole_number
from hwcfg.device import _placement
from hwcfg.device._cuda_runtime import cuda_available
from hwcfg.device._placement import DevicePlacement
from hwcfg.device._weight_cache import WeightCache, checked_capacity


def _listed(name: str, items: object) -> list[Any]:
    if isinstance(items, (str, bytes, dict, set)) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list with one item a layer, not {type(items).__name__}")
    return list(items)


class DeviceDispatcher:
    """A placement for each layer, and a WeightCache of `capacity_bytes` for each GPU."""

    __module__ = "hwcfg.device"

    def __init__(self, layer_devices: Iterable[Any], *, capacity_bytes: int | None = None) -> None:
        self._layers = tuple(
            _placement.of_gpu(_placement.gpu_of(place, f"layer_devices[{i}]"))
            for i, place in enumerate(_listed("layer_devices", layer_devices))
        )
        self._capacity = checked_capacity(capacity_bytes)
        self._caches: dict[int, WeightCache] = {}

    @classmethod
    def fit(cls, layer_bytes: Iterable[int], *, reserve_bytes: int = 2 << 30) -> "DeviceDispatcher":
        """Fills each GPU's free memory in turn with consecutive layers; the rest go to the CPU.

        `reserve_bytes` stay free on each GPU, for CUDA's context and the activations.
        """
        sizes = [
            whole_number(f"layer_bytes[{i}]", size, minimum=0)
            for i, size in enumerate(_listed("layer_bytes", layer_bytes))
        ]
        reserve = whole_number("reserve_bytes", reserve_bytes, minimum=0)
        layers: list[DevicePlacement] = []
        for gpu in _gpu.gpus() if cuda_available() else ():
            if gpu.vendor != "nvidia" or gpu.free_bytes is None:
                continue
            room = gpu.free_bytes - reserve
            while len(layers) < len(sizes) and sizes[len(layers)] <= room:
                room -= sizes[len(layers)]
                layers.append(_placement.of_gpu(gpu.index))
        return cls(layers + [_placement.CPU] * (len(sizes) - len(layers)))

    def layer_placement(self, i: int) -> DevicePlacement:
        """The CPU if there is no such layer; a negative `i` does not count from the end."""
        i = whole_number("i", i)
        return self._layers[i] if 0 <= i < len(self._layers) else _placement.CPU

    def is_layer_on_gpu(self, i: int) -> bool:
        return self.layer_placement(i).type == "cuda"

    def num_gpu_layers(self) -> int:
        return sum(place.type == "cuda" for place in self._layers)

    def get_weight_cache(self, gpu_id: int) -> WeightCache:
        """The GPU's one cache, made when first asked for."""
        gpu = whole_number("gpu_id", gpu_id, minimum=0)
        if gpu in self._caches:
            return self._caches[gpu]
        # Of two racing threads' caches, setdefault keeps one, and the other has cost nothing.
        return self._caches.setdefault(gpu, WeightCache(gpu, capacity_bytes=self._capacity))

    def clear(self) -> None:
        """Empties every cache. The placements, and the caches themselves, stay."""
        for cache in list(self._caches.values()):
            cache.clear()

    def __repr__(self) -> str:
        return f"<DeviceDispatcher: {self.num_gpu_layers()} of {len(self._layers)} layers on GPUs>"
