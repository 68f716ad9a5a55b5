"""NumPy arrays of bfloat16 and float8 that other libraries can take through DLPack."""

from typing import Any, SupportsIndex

import numpy as np

from hwcfg import _tensor
from hwcfg.device import _dtypes

Array = np.ndarray[Any, Any]


class HostArray(np.ndarray[Any, Any]):
    """An ordinary array, except that it exports dtypes that NumPy's own `__dlpack__` refuses."""

    def __dlpack__(self, /, **options: Any) -> Any:
        dlpack_type = _dtypes.non_numpy_dlpack_type(self.dtype)
        if dlpack_type is None:  # for example, after astype()
            return np.asarray(self).__dlpack__(**options)
        capsule = np.asarray(self).view(f"u{self.itemsize}").__dlpack__(**options)
        _tensor.retype_dlpack(capsule, dlpack_type)
        return capsule

    def __array_wrap__(self, array: Array, context: Any = None, scalar: bool = False, /) -> Any:
        """Makes reductions such as `sum()` return scalars, as they do for a plain array."""
        if array is self:  # after an in-place operation
            return self
        return array[()] if array.ndim == 0 else with_dlpack(np.asarray(array))

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        """Pickles as a plain array, so that the pickle can be loaded without hwcfg."""
        return np.asarray(self).__reduce_ex__(protocol)


def with_dlpack(array: Array) -> Array:
    """Returns a HostArray view of `array` if NumPy cannot export its dtype, or else `array`."""
    return array.view(HostArray) if _dtypes.non_numpy_dlpack_type(array.dtype) else array
