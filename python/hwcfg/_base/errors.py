"""The package's exceptions."""


class DeviceError(RuntimeError):
    """A device is malformed, absent or unusable, or a CUDA call failed."""

    __module__ = "hwcfg"


class OutOfMemoryError(DeviceError):
    """The GPU is full."""

    __module__ = "hwcfg"
