"""Presents a checkpoint to transformers as a state dict whose tensors are read on demand."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from hwcfg.device import _dtypes
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._progress import Callback
from hwcfg.device._read_ahead import Pace, ReadAhead


class _LazyTensor:
    """Acts like the slices of safetensors, from which transformers gets a tensor with `[...]`.

    Real tensors would all stay alive until from_pretrained returns, beside their converted copies.
    """

    def __init__(self, stored: StoredTensor, reader: ReadAhead) -> None:
        self._bits, self._reader = _as_integers(stored), reader
        self.dtype, self.shape = torch_dtype(stored), stored.shape

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Any:
        import torch

        tensor = torch.from_numpy(self._reader.take(self._bits)).view(self.dtype)
        return tensor if index is ... else tensor[index]


def _as_integers(tensor: StoredTensor) -> StoredTensor:
    """NumPy's bfloat16 needs ml_dtypes, whose import can take as long as reading gigabytes."""
    integers = _dtypes.describe_name(f"int{8 * tensor.header.dtype.itemsize}")
    return StoredTensor(tensor.file, tensor.header._replace(dtype=integers))


def torch_dtype(tensor: StoredTensor) -> Any:
    import torch

    name = tensor.header.dtype.name
    if not hasattr(torch, name):
        raise ValueError(f"{tensor.file.path}: torch {torch.__version__} has no dtype {name}")
    return getattr(torch, name)


def _order_of_use(tensor: StoredTensor) -> list[tuple[str, int]]:
    """transformers goes through the names alphabetically, except that layer 10 follows layer 9."""
    parts = (re.split(r"([0-9]{1,18})$", part) for part in tensor.header.name.split("."))
    return [(text, int(number[0]) if number else -1) for text, *number in parts]


@contextlib.contextmanager
def lazy_state_dict(
    stored: Iterable[StoredTensor], label: str, progress: Callback, pace: Pace
) -> Iterator[dict[str, Any]]:
    """Starts reading, and yields the state dict, which works only inside the context."""
    # If the config has no dtype, transformers takes that of the first tensor in this order.
    tensors = sorted(stored, key=lambda tensor: (tensor.file.path, tensor.header.name))
    in_order_of_use = sorted(map(_as_integers, tensors), key=_order_of_use)
    with ReadAhead(in_order_of_use, label, progress, pace) as reader:
        yield {tensor.header.name: _LazyTensor(tensor, reader) for tensor in tensors}
