"""Runs the CPU's autocast in place of a GPU's, and apart from that of other threads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hwcfg._model.tracing.weightless import Layout, Storage


class Autocast:
    """Keeps each weight's cast until the forward pass ends, as torch does.

    torch's own cache is shared: any thread that leaves autocast empties it for all.
    """

    def __init__(self) -> None:
        self.casts: dict[Storage, tuple[Layout, Storage]] | None = None
        self._follows_cuda = False

    @contextlib.contextmanager
    def enabled(self, *, follow_cuda: bool) -> Iterator[None]:
        """With `follow_cuda`, code that turns off CUDA's autocast by name turns this one off."""
        torch.autocast_increment_nesting()  # for the rest of this thread's short life
        self.casts, self._follows_cuda = {}, follow_cuda
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        torch.set_autocast_enabled("cuda", follow_cuda)
        try:
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            self.casts, self._follows_cuda = None, False

    @contextlib.contextmanager
    def uncached(self) -> Iterator[None]:
        """For a conversion that the model asks for itself."""
        casts, self.casts = self.casts, None
        try:
            yield
        finally:
            self.casts = casts

    def caches(self, tensor: Any, dtype: torch.dtype | None) -> bool:
        narrows = (tensor.dtype, dtype) == (torch.float32, torch.bfloat16)
        is_weight = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
        return self.casts is not None and narrows and bool(is_weight)

    @property
    def is_turned_off_by_name(self) -> bool:
        is_on = torch.is_autocast_enabled
        return self._follows_cuda and is_on("cpu") and not is_on("cuda")
