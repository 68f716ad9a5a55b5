"""The header of a safetensors file: eight bytes of length, then JSON that locates each tensor.

The format is described at https://github.com/huggingface/safetensors#format.
"""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hwcfg.device import _dtypes

MAX_HEADER_BYTES = 100_000_000
# Parsed JSON can take 25 times as much memory as its text. A tensor has about eight JSON values, so
# this limit allows 500,000 tensors.
MAX_HEADER_VALUES = 4_000_000
MAX_DIMENSIONS = 32  # NumPy 1's limit
_LARGEST_SIZE = 2**63 - 1
_LFS_POINTER = b"version https://git-lfs"

# The types of safetensors 0.8 (2026), with their bits and their names in torch.
_TYPES = {
    "BOOL": (8, "bool"),
    **{f"I{bits}": (bits, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (bits, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (bits, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": (16, "bfloat16"),
    "C64": (64, "complex64"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, "uint8"),
    "F6_E3M2": (6, "uint8"),
}


class TensorHeader(NamedTuple):
    """What the header says about one tensor. `start` and `end` are byte offsets in the file."""

    start: int
    end: int
    name: str
    shape: tuple[int, ...]
    dtype: _dtypes.DtypeInfo


def quoted(value: object) -> str:
    """Quotes a value from a file for an error message, escaped and shortened."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"{quoted(key)} appears twice")
            seen.add(key)
    return fields


def _header_length(start: bytes, file_size: int) -> int:
    if start.startswith(_LFS_POINTER):
        raise ValueError("this is a Git LFS pointer, not the weights; run 'git lfs pull'")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(
            f"not a safetensors file: its header would be {length:,} bytes, and the limit is 100 MB"
        )
    if 8 + length > file_size:
        raise ValueError(f"the file is truncated: it ends within its header, at byte {file_size:,}")
    return length


def _parse_json(header: bytes) -> dict[str, Any]:
    if sum(map(header.count, b",[{")) > MAX_HEADER_VALUES:
        raise ValueError(f"the header has more than the limit of {MAX_HEADER_VALUES:,} values")
    try:
        fields = json.loads(header.decode(), object_pairs_hook=_dict_without_duplicates)
    except RecursionError:
        raise ValueError("the header is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"the header is not valid: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError("the header is not a JSON object")
    return fields


def _is_list_of_whole_numbers(value: object) -> bool:
    return type(value) is list and all(type(item) is int and item >= 0 for item in value)


def _parse_tensor(name: str, fields: Any, data_start: int) -> TensorHeader:
    if not isinstance(fields, dict):
        raise ValueError("is not a JSON object")
    dtype, shape, offsets = (fields.get(key, "") for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(dtype, str) or dtype not in _TYPES:
        raise ValueError(f"has the unknown dtype {quoted(dtype)}")
    if not _is_list_of_whole_numbers(shape) or len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"needs a shape of up to {MAX_DIMENSIONS} whole numbers")
    if not _is_list_of_whole_numbers(offsets) or len(offsets) != 2:
        raise ValueError("needs data_offsets of two whole numbers")
    bits, type_name = _TYPES[dtype]
    # NumPy computes strides even for an empty array, so the other dimensions must not overflow even
    # if one of them is zero.
    if math.prod(filter(None, shape)) * max(bits // 8, 1) > _LARGEST_SIZE:
        raise ValueError("has a shape whose size overflows")
    size, leftover_bits = divmod(math.prod(shape) * bits, 8)
    if leftover_bits or size != offsets[1] - offsets[0]:
        raise ValueError(f"is {dtype} of shape {shape}, which does not fit {quoted(offsets)}")
    if bits == 4 and shape[-1] % 2 == 0:
        shape[-1] //= 2  # each element of torch's float4 dtype is a pair of values
    elif bits < 8:
        shape, type_name = [size], "uint8"  # torch has no such type
    start = data_start + offsets[0]
    return TensorHeader(start, start + size, name, tuple(shape), _dtypes.describe_name(type_name))


def _check_layout(tensors: list[TensorHeader], data_start: int, file_size: int) -> None:
    """Checks that the tensors cover the rest of the file exactly, as the format requires."""
    end, previous = data_start, ""
    for tensor in tensors:
        if tensor.end > file_size:
            raise ValueError(
                f"tensor {quoted(tensor.name)} lies past the end of the file, which has "
                f"{file_size:,} bytes: the file is truncated, or its offsets are wrong"
            )
        if tensor.start < end:
            raise ValueError(f"tensors {quoted(previous)} and {quoted(tensor.name)} overlap")
        if tensor.start > end:
            raise ValueError(f"the bytes before tensor {quoted(tensor.name)} belong to no tensor")
        end, previous = tensor.end, tensor.name
    if end < file_size:
        raise ValueError(f"the last {file_size - end:,} bytes belong to no tensor")


def read_header(read: Callable[[int, int], bytes], file_size: int) -> list[TensorHeader]:
    """Returns the tensors in file order. Raises ValueError if the file is malformed.

    `read(offset, size)` must return those bytes of the file.
    """
    length = _header_length(read(0, 64), file_size)
    fields = _parse_json(read(8, length))
    fields.pop("__metadata__", None)
    tensors = []
    for name, tensor_fields in fields.items():
        try:
            tensors.append(_parse_tensor(name, tensor_fields, 8 + length))
        except ValueError as error:
            raise ValueError(f"tensor {quoted(name)} {error}") from None
    tensors.sort()
    _check_layout(tensors, 8 + length, file_size)
    return tensors
