"""Converts dtypes between NumPy, ml_dtypes and DLPack.

A tensor stores its dtype as a name, so a bfloat16 tensor can come from torch and go back to torch
without ml_dtypes being installed.
"""

import functools
from typing import Any, NamedTuple

import numpy as np


class DtypeInfo(NamedTuple):
    """A dtype as the C module takes it. `hw_py_parse_dtype` reads these fields in order."""

    name: str
    itemsize: int
    dlpack_type: tuple[int, int, int]  # type code, bits and lanes; zeros if DLPack lacks the dtype


# The codes are DLDataTypeCode in dlpack.h of DLPack 1.1 (2025).
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_IN_NUMPY = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits, 1) for bits in (64, 128)},
}
_IN_DLPACK = {
    **_IN_NUMPY,
    "bfloat16": (4, 16, 1),
    "complex32": (5, 32, 1),
    **{f"float8_{layout}": (code, 8, 1) for code, layout in enumerate(_FLOAT8, start=7)},
    "float4_e2m1fn_x2": (17, 4, 2),
}
_DLPACK_NAMES = {dlpack_type: name for name, dlpack_type in _IN_DLPACK.items()}


def _opaque_dtype(name: str) -> np.dtype[Any]:
    """Returns a placeholder for a dtype that NumPy lacks.

    The placeholder has the right size and carries the name. Arithmetic on it raises TypeError.
    """
    _, bits, lanes = _IN_DLPACK[name]
    return np.dtype([(name, f"V{bits * lanes // 8}")])


_OPAQUE_NAMES = {_opaque_dtype(name): name for name in _IN_DLPACK if name not in _IN_NUMPY}


@functools.cache
def describe_name(name: str) -> DtypeInfo:
    """Describes the dtype with this name, which must be one that DLPack supports."""
    _, bits, lanes = dlpack_type = _IN_DLPACK[name]
    return DtypeInfo(name, bits * lanes // 8, dlpack_type)


def describe(dtype: np.dtype[Any]) -> DtypeInfo:
    """Describes a NumPy dtype, ignoring byte order. Raises TypeError if it cannot be copied."""
    if dtype in _OPAQUE_NAMES:
        return describe_name(_OPAQUE_NAMES[dtype])
    from_ml_dtypes = dtype.type.__module__.startswith("ml_dtypes")
    plain = dtype.kind in "biufcmMSUV" and dtype.isbuiltin != 2  # 2 means user-defined
    if dtype.hasobject or dtype.names is not None or not (plain or from_ml_dtypes):
        raise TypeError(
            f"a tensor of dtype {dtype} cannot be copied to a GPU: object, structured and "
            "variable-width dtypes are not supported"
        )
    if from_ml_dtypes:
        name = dtype.type.__name__
    else:
        name = dtype.name if dtype.name in _IN_NUMPY else dtype.newbyteorder("=").str
    return DtypeInfo(name, dtype.itemsize, _IN_DLPACK.get(name, (0, 0, 0)))


def describe_dlpack(code: int, bits: int, lanes: int) -> DtypeInfo:
    name = _DLPACK_NAMES.get((code, bits, lanes))
    if name is None:
        raise TypeError(f"DLPack's type {code} with {lanes} x {bits} bits is not supported")
    return describe_name(name)


def _is_numpy_type(name: str) -> bool:
    return name in _IN_NUMPY or name[0] in "<>|"


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if _is_numpy_type(name):
        return np.dtype(name)
    try:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        return _opaque_dtype(name)
    return dtype


@functools.cache
def non_numpy_dlpack_type(dtype: np.dtype[Any]) -> tuple[int, int, int] | None:
    """Returns the DLPack type of a dtype that NumPy cannot export itself, or None for any other."""
    name = _OPAQUE_NAMES.get(dtype, dtype.name)
    return _IN_DLPACK.get(name) if name not in _IN_NUMPY and dtype.isnative else None


def array_interface_typestr(name: str) -> str:
    if not _is_numpy_type(name):
        # An AttributeError makes the consumer fall back to DLPack. Describing the elements as raw
        # bytes instead would make it misread them.
        raise AttributeError(f"__cuda_array_interface__ cannot describe {name}; use DLPack")
    return np.dtype(name).str
