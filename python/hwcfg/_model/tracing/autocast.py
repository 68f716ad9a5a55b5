"""Runs the CPU's autocast in place of a GPU's, without affecting autocast in other threads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hwcfg._model.tracing import torch_private
from hwcfg._model.tracing.tensor import Layout, TraceStorage


class Autocast:
    """Caches each weight's 16-bit cast until the forward pass ends, as torch does.

    torch's own cache cannot be used, because any thread that leaves autocast clears it for all.
    """

    def __init__(self) -> None:
        # The cast of each weight's storage, or None while casts are not cached.
        self.cache: dict[TraceStorage, tuple[Layout, TraceStorage]] | None = None
        self._follows_cuda = False

    @contextlib.contextmanager
    def enabled(self, *, follow_cuda: bool) -> Iterator[None]:
        """With `follow_cuda`, torch.autocast("cuda", enabled=False) turns this off as well."""
        # This is never undone, so that leaving autocast here never clears the other threads' cache.
        # The count belongs to the trace's thread, which ends soon.
        torch.autocast_increment_nesting()
        self.cache, self._follows_cuda = {}, follow_cuda
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        torch.set_autocast_enabled("cuda", follow_cuda)
        try:
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            self.cache, self._follows_cuda = None, False

    @contextlib.contextmanager
    def without_cache(self) -> Iterator[None]:
        """Wraps a cast that the model itself asks for, which torch does not cache."""
        cache, self.cache = self.cache, None
        try:
            yield
        finally:
            self.cache = cache

    def should_cache(self, tensor: Any, dtype: torch.dtype | None) -> bool:
        """Whether torch's autocast would cache the cast of `tensor` to `dtype`."""
        is_downcast = (tensor.dtype, dtype) == (torch.float32, torch.bfloat16)
        is_weight = tensor.requires_grad and tensor.is_leaf and not torch_private.is_view(tensor)
        return self.cache is not None and is_downcast and bool(is_weight)

    @property
    def is_disabled_for_cuda(self) -> bool:
        """Whether the model has turned off CUDA's autocast while the CPU's is still on."""
        is_enabled = torch.is_autocast_enabled
        return self._follows_cuda and is_enabled("cpu") and not is_enabled("cuda")
