"""What users call a tensor, in the forms that the C module copies from."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hwcfg import _tensor
from hwcfg._base.errors import DeviceError
from hwcfg._tensor import CudaTensor
from hwcfg.device import _cuda_runtime, _dtypes, _reading
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._host_array import Array, with_dlpack

if TYPE_CHECKING:
    from hwcfg._tensor import Source

_DLPACK_HOST = (1, 3)  # ordinary and pinned
_DLPACK_CUDA = (2, 13)  # ordinary and managed


def gpu_of(tensor: Any) -> int | None:
    """The GPU that a tensor is on; -1 for the host, and None for a tensor in a file."""
    if isinstance(tensor, StoredTensor):
        return None
    return _gpu_in_memory(tensor)


def _gpu_in_memory(tensor: Any) -> int:
    if isinstance(tensor, (np.ndarray, np.generic)):
        return -1
    if not (hasattr(tensor, "__dlpack__") and hasattr(tensor, "__dlpack_device__")):
        raise TypeError(
            "tensor must be a NumPy array, a CudaTensor, a DLPack producer or a value of "
            f"open_weights, not {type(tensor).__name__}"
        )
    kind, index = tensor.__dlpack_device__()
    if kind not in _DLPACK_HOST + _DLPACK_CUDA:
        raise DeviceError(
            f"tensor is on DLPack's device type {int(kind)}, which is neither the host nor an "
            "NVIDIA GPU"
        )
    return int(index) if kind in _DLPACK_CUDA else -1


def _native(array: Array) -> Array:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(array, masked.MaskedArray):
        raise TypeError("tensor is a masked array, whose mask would be lost; pass its filled()")
    if array.dtype.isnative:
        return array
    _dtypes.describe(array.dtype)
    swapped: Array = array.byteswap().view(array.dtype.newbyteorder("="))
    return swapped


@contextlib.contextmanager
def _on_torchs_gpu(torch: Any, gpu: int) -> Iterator[None]:
    with torch.cuda.device(gpu):
        if torch.cuda.is_current_stream_capturing():
            raise DeviceError(
                "a torch tensor on a GPU cannot be copied while this thread captures a CUDA graph, "
                "as torch would pull hwcfg's stream into the graph; copy it before the capture"
            )
        yield


def _capsule(producer: Any, gpu: int) -> object:
    stream = {"stream": _tensor.stream_of(gpu)} if gpu >= 0 else {}
    on_its_gpu: Any = contextlib.nullcontext()
    torch = sys.modules.get("torch")
    if torch and isinstance(producer, torch.Tensor):
        # torch refuses to export a tensor that needs gradients, is lazily conjugated or negated,
        # or is not on the current GPU.
        producer = producer.detach().resolve_conj().resolve_neg()
        if gpu >= 0:
            on_its_gpu = _on_torchs_gpu(torch, gpu)
    with on_its_gpu:
        try:
            return producer.__dlpack__(**stream, max_version=(1, 1))
        except TypeError:
            return producer.__dlpack__(**stream)


def source_of(tensor: Any) -> "Source":
    """`tensor` as the C module takes it. Loads the CUDA Runtime, because a copy follows."""
    source: Source
    if isinstance(tensor, (np.ndarray, np.generic)):
        source = _native(np.asanyarray(tensor))
        if source.dtype.kind not in "biufc":
            _dtypes.describe(source.dtype)  # a wrong argument is reported before a missing GPU
        _cuda_runtime.load()
        return source
    if isinstance(tensor, CudaTensor):
        return tensor
    if isinstance(tensor, StoredTensor):
        _cuda_runtime.load()
        return _reading.source_of(tensor)
    gpu = _gpu_in_memory(tensor)
    _cuda_runtime.load()
    return _tensor.import_dlpack(_capsule(tensor, gpu), _dtypes.describe_dlpack)


def to_host(tensor: Any) -> Array:
    """Copies a tensor that is on a GPU or in a file."""
    if isinstance(tensor, StoredTensor):
        return _reading.to_host(tensor)
    source = source_of(tensor)
    if isinstance(source, CudaTensor):
        return source.numpy()
    # import_dlpack has downloaded a strided tensor.
    items, description = cast("tuple[Array, _dtypes.Description]", source)
    return with_dlpack(items.copy().view(_dtypes.numpy_dtype(description[0])))


def spec_of(tensor: Any) -> tuple[tuple[int, ...], str]:
    """The shape and the name of the dtype."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    return spec_of_source(source_of(tensor))


def spec_of_source(source: "Source") -> tuple[tuple[int, ...], str]:
    if isinstance(source, CudaTensor):
        return source.shape, source._dtype_name
    if isinstance(source, tuple):
        shape = source[0].shape if len(source) == 2 else source[2]
        return shape, source[-1][0]
    return source.shape, _dtypes.describe(source.dtype)[0]
