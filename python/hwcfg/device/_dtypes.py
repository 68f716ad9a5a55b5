"""Element types between NumPy, ml_dtypes and DLPack.

A tensor keeps its type as a name, so bfloat16 passes from torch to torch without ml_dtypes.
"""

import functools
from typing import Any

import numpy as np

# The name, the bytes of an item, and DLPack's code, bits and lanes (zeros where it has none).
Description = tuple[str, int, tuple[int, int, int]]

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
_DLPACK_NAMES = {triple: name for name, triple in _IN_DLPACK.items()}


def _opaque(name: str) -> np.dtype[Any]:
    """Stands in for a type that NumPy lacks. It keeps the name, and arithmetic on it raises."""
    _, bits, lanes = _IN_DLPACK[name]
    return np.dtype([(name, f"V{bits * lanes // 8}")])


_OPAQUE_NAMES = {_opaque(name): name for name in _IN_DLPACK if name not in _IN_NUMPY}


def describe_name(name: str) -> Description:
    """Of a type that DLPack has."""
    _, bits, lanes = triple = _IN_DLPACK[name]
    return name, bits * lanes // 8, triple


def describe(dtype: np.dtype[Any]) -> Description:
    """Raises TypeError for a dtype that cannot be copied. Byte order makes no difference."""
    if dtype in _OPAQUE_NAMES:
        return describe_name(_OPAQUE_NAMES[dtype])
    from_ml_dtypes = dtype.type.__module__.startswith("ml_dtypes")
    plain = dtype.kind in "biufcmMSUV" and dtype.isbuiltin != 2
    if dtype.hasobject or dtype.names is not None or not (plain or from_ml_dtypes):
        raise TypeError(
            f"a tensor of dtype {dtype} cannot go to a GPU: object, structured and "
            "variable-width dtypes are not supported"
        )
    if from_ml_dtypes:
        name = dtype.type.__name__
    else:
        name = dtype.name if dtype.name in _IN_NUMPY else dtype.newbyteorder("=").str
    return name, dtype.itemsize, _IN_DLPACK.get(name, (0, 0, 0))


def describe_dlpack(code: int, bits: int, lanes: int) -> Description:
    name = _DLPACK_NAMES.get((code, bits, lanes))
    if name is None:
        raise TypeError(f"DLPack's type {code} with {lanes} x {bits} bits is not supported")
    return describe_name(name)


def _in_numpy(name: str) -> bool:
    return name in _IN_NUMPY or name[0] in "<>|"


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if _in_numpy(name):
        return np.dtype(name)
    try:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        return _opaque(name)
    return dtype


@functools.cache
def foreign_dlpack_type(dtype: np.dtype[Any]) -> tuple[int, int, int] | None:
    """DLPack's type for a dtype that DLPack has and NumPy cannot export; else None."""
    name = _OPAQUE_NAMES.get(dtype, dtype.name)
    return _IN_DLPACK.get(name) if name not in _IN_NUMPY and dtype.isnative else None


def type_string(name: str) -> str:
    if not _in_numpy(name):
        # This error sends a consumer on to DLPack, where raw bytes would be misread.
        raise AttributeError(f"__cuda_array_interface__ cannot describe {name}; use DLPack")
    return np.dtype(name).str
