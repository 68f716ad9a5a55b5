"""Converts the tensors that users pass into sources, the forms that the C module copies from."""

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
from hwcfg.device._placement import CPU_INDEX

if TYPE_CHECKING:
    from hwcfg._tensor import Source

_DLPACK_HOST = (1, 3)  # kDLCPU and kDLCUDAHost (pinned memory)
_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged


def device_index(tensor: Any) -> int | None:
    """Returns the index of the tensor's GPU, CPU_INDEX, or None if it is still in a file."""
    if isinstance(tensor, StoredTensor):
        return None
    return _device_index_in_memory(tensor)


def _device_index_in_memory(tensor: Any) -> int:
    if isinstance(tensor, (np.ndarray, np.generic)):
        return CPU_INDEX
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
    return int(index) if kind in _DLPACK_CUDA else CPU_INDEX


def _in_native_byte_order(array: Array) -> Array:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(array, masked.MaskedArray):
        raise TypeError("tensor is a masked array, whose mask would be lost; pass tensor.filled()")
    if array.dtype.isnative:
        return array
    _dtypes.describe(array.dtype)  # raises for an unsupported dtype before the copy is made
    swapped: Array = array.byteswap().view(array.dtype.newbyteorder("="))
    return swapped


@contextlib.contextmanager
def _torch_device_guard(torch: Any, gpu: int) -> Iterator[None]:
    with torch.cuda.device(gpu):
        if torch.cuda.is_current_stream_capturing():
            raise DeviceError(
                "a torch tensor on a GPU cannot be copied while this thread captures a CUDA graph, "
                "because torch would add hwcfg's stream to the capture; copy it beforehand"
            )
        yield


def _export_dlpack(producer: Any, gpu: int) -> object:
    stream = {"stream": _tensor.stream_of(gpu)} if gpu >= 0 else {}
    device_guard: Any = contextlib.nullcontext()
    torch = sys.modules.get("torch")
    if torch and isinstance(producer, torch.Tensor):
        # torch refuses to export a tensor that requires grad, is lazily conjugated or negated,
        # or is not on the current GPU.
        producer = producer.detach().resolve_conj().resolve_neg()
        if gpu >= 0:
            device_guard = _torch_device_guard(torch, gpu)
    with device_guard:
        try:
            return producer.__dlpack__(**stream, max_version=(1, 1))
        except TypeError:  # the producer predates DLPack 1.0
            return producer.__dlpack__(**stream)


def as_source(tensor: Any) -> "Source":
    """Converts `tensor` for the C module. Also loads the CUDA Runtime, because a copy follows."""
    source: Source
    if isinstance(tensor, (np.ndarray, np.generic)):
        source = _in_native_byte_order(np.asanyarray(tensor))
        if source.dtype.kind not in "biufc":
            _dtypes.describe(source.dtype)  # reports an unsupported dtype before a missing GPU
        _cuda_runtime.load()
        return source
    if isinstance(tensor, CudaTensor):
        return tensor
    if isinstance(tensor, StoredTensor):
        _cuda_runtime.load()
        return _reading.as_source(tensor)
    gpu = _device_index_in_memory(tensor)
    _cuda_runtime.load()
    return _tensor.import_dlpack(_export_dlpack(tensor, gpu), _dtypes.describe_dlpack)


def to_host(tensor: Any) -> Array:
    """Copies a tensor from a GPU or a file into a NumPy array."""
    if isinstance(tensor, StoredTensor):
        return _reading.to_host(tensor)
    source = as_source(tensor)
    if isinstance(source, CudaTensor):
        return source.numpy()
    # The tensor was not contiguous, so import_dlpack has already copied its memory to the host.
    elements, dtype = cast("tuple[Array, _dtypes.DtypeInfo]", source)
    return with_dlpack(elements.copy().view(_dtypes.numpy_dtype(dtype.name)))


def shape_and_dtype(tensor: Any) -> tuple[tuple[int, ...], str]:
    """Returns the tensor's shape and the name of its dtype."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    return source_shape_and_dtype(as_source(tensor))


def source_shape_and_dtype(source: "Source") -> tuple[tuple[int, ...], str]:
    if isinstance(source, CudaTensor):
        return source.shape, source._dtype_name
    if isinstance(source, tuple):
        shape = source[0].shape if len(source) == 2 else source[2]
        return shape, source[-1].name
    return source.shape, _dtypes.describe(source.dtype).name
