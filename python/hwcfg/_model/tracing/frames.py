"""Finds the line of the model's own code that is running, for error messages and decisions."""

import sys
from types import FrameType


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_torch_or_hwcfg(frame: FrameType) -> bool:
    return package_of(frame) in ("torch", "hwcfg")


def model_frame() -> FrameType:
    """Returns the innermost frame that belongs to neither torch nor hwcfg."""
    frame = sys._getframe(1)
    while frame.f_back and is_torch_or_hwcfg(frame):
        frame = frame.f_back
    return frame


def model_location() -> str:
    frame = model_frame()
    return f"in {frame.f_code.co_name}() at {frame.f_code.co_filename}:{frame.f_lineno}"


def called_from_transformers() -> bool:
    return package_of(model_frame()) == "transformers"
