"""Parses device names as torch.device does, without importing torch."""

from hwcfg._core import no_fork

_TYPES = (
    *("cpu", "cuda", "ipu", "xpu", "mkldnn", "opengl", "opencl", "ideep", "hip", "ve", "fpga"),
    *("maia", "xla", "lazy", "vulkan", "mps", "meta", "hpu", "mtia", "privateuseone"),
)
# torch keeps the index in a signed byte, and a larger one silently wraps around.
MAX_INDEX = 127


def text_of(device: object) -> str:
    """Converts a string, torch.device or CUDA GPU index to a string, without validating it."""
    kind = type(device)
    if isinstance(device, str):
        return device
    if (kind.__module__, kind.__name__) == ("torch", "device"):
        return str(device)
    # NumPy's integers have __index__ too, but so do its arrays, which are not devices.
    if hasattr(device, "__index__") and kind is not bool and not hasattr(kind, "__len__"):
        return f"cuda:{device.__index__()}"
    raise TypeError(f"device must be a string, an integer or a torch.device, not {kind.__name__}")


def device_error(message: str) -> RuntimeError:
    """Makes a DeviceError. Its module is imported here, to keep it out of a cold start."""
    with no_fork:
        from hwcfg._base.errors import DeviceError

    return DeviceError(message)


def parse(device: object) -> tuple[str, int | None]:
    """Returns the type and index of "cuda:1", 1 or a torch.device. The device need not exist."""
    text = text_of(device)
    kind, colon, digits = text.partition(":")
    if kind not in _TYPES:
        raise device_error(
            f"invalid device {text!r}: expected a type such as 'cpu', 'cuda' or 'mps', in lower "
            "case, and optionally an index, as in 'cuda:0'"
        )
    if not colon:
        return kind, None
    if digits not in map(str, range(MAX_INDEX + 1)):
        raise device_error(
            f"invalid device {text!r}: the index must be from 0 to {MAX_INDEX}, "
            "with no sign, space or leading zero"
        )
    return kind, int(digits)
