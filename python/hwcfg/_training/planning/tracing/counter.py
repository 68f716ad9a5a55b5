"""Counts the bytes of the storages that are alive."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class LiveBytes(TorchDispatchMode):  # type: ignore[misc]
    """Sees every result of an operation, on real tensors or on FakeTensorMode's."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, object] = {}
        self.live = self.peak = 0

    def hold(self, tensor: torch.Tensor) -> None:
        """Counts a tensor that was made before the mode was entered."""
        storage = tensor.untyped_storage()
        key, size = id(storage), storage.nbytes()
        if key not in self._storages:
            self._storages[key] = weakref.ref(storage, lambda _: self._release(key, size))
            self.live += size

    def _release(self, key: int, size: int) -> None:
        del self._storages[key]
        self.live -= size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, torch.Tensor):
                self.hold(output)
        self.peak = max(self.peak, self.live)
        return result
