"""The package's exceptions."""


class DeviceError(RuntimeError):
    """A device is malformed, absent or unusable, or a CUDA call failed.

    Example:
        >>> import hwcfg
        >>> try:
        ...     hwcfg.require_gpus(64)
        ... except hwcfg.DeviceError as error:
        ...     print(error)
        64 GPUs are required and ...
    """

    __module__ = "hwcfg"


class OutOfMemoryError(DeviceError):
    """The GPU is full.

    Example:
        >>> import hwcfg, numpy
        >>> weights = numpy.ones(1024, "float32")
        >>> try:
        ...     weights = hwcfg.device.ensure_on(weights, "cuda:0")
        ... except hwcfg.OutOfMemoryError:
        ...     print("this layer stays on the CPU")
    """

    __module__ = "hwcfg"
