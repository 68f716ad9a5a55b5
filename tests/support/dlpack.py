"""A DLPack consumer and producer in ctypes, written from the specification."""

import ctypes as c

_api = c.pythonapi
_api.PyCapsule_GetName.restype = c.c_char_p
_api.PyCapsule_GetPointer.restype = c.c_void_p
_api.PyCapsule_New.restype = c.py_object
_DELETER = c.CFUNCTYPE(None, c.c_void_p)
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}


class Tensor(c.Structure):
    _fields_ = (
        *(("data", c.c_void_p), ("device", c.c_int32 * 2), ("ndim", c.c_int32)),
        *(("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16)),
        *(("shape", c.POINTER(c.c_int64)), ("strides", c.POINTER(c.c_int64))),
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = (("tensor", Tensor), ("context", c.c_void_p), ("deleter", _DELETER))


class Versioned(c.Structure):
    _fields_ = (
        *(("version", c.c_uint32 * 2), ("context", c.c_void_p), ("deleter", _DELETER)),
        *(("flags", c.c_uint64), ("tensor", Tensor)),
    )


def consume(capsule):
    """Takes the managed tensor out of a capsule. The caller must pass it to `release`."""
    name = _api.PyCapsule_GetName(c.py_object(capsule))
    address = _api.PyCapsule_GetPointer(c.py_object(capsule), name)
    _api.PyCapsule_SetName(c.py_object(capsule), _USED[name])
    return (Legacy if name == b"dltensor" else Versioned).from_address(address)


def release(managed):
    managed.deleter(c.addressof(managed))


class Producer:
    """Exports a uint8 tensor on GPU 0 as an unversioned capsule, and counts its releases."""

    def __init__(self, address, shape, strides=None, offset=0, on_export=None):
        self.released, self._on_export = 0, on_export
        numbers = c.c_int64 * len(shape)
        geometry = numbers(*shape), strides and numbers(*strides), offset
        tensor = Tensor(address, (2, 0), len(shape), 1, 8, 1, *geometry)
        self.managed = Legacy(tensor, None, _DELETER(self._release))

    def _release(self, _):
        self.released += 1

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        if self._on_export:
            self._on_export(stream)
        return _api.PyCapsule_New(c.byref(self.managed), next(iter(_USED)), None)
