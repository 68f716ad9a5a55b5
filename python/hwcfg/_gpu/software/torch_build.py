"""What the installed torch was built for, read from its files."""

import os
import sys

from hwcfg import _core
from hwcfg._base import Record
from hwcfg._gpu.software import constants, find

_LIBRARY = "torch_python.dll" if sys.platform == "win32" else "libtorch_python.so"


class Build(Record):
    """The installed torch.

    Attributes:
        version: Such as "2.7.1+cu128".
        cuda: The version of CUDA that it was built with, if any.
        hip: The same for ROCm.
        archs: What `torch.cuda.get_arch_list()` would give, or None if that cannot be read.
    """

    version: str
    cuda: str | None
    hip: str | None
    archs: tuple[str, ...] | None = None


def installed() -> Build | None:
    """None without torch, and where its build cannot be read."""
    spec = find("torch")
    if spec is None or not spec.origin:
        return None
    folder = os.path.dirname(spec.origin)
    values = constants(os.path.join(folder, "version.py"))
    if "cuda" not in values:
        return None
    cuda, hip = values["cuda"], values.get("hip")
    return Build(
        version=values.get("__version__") or "of unknown version",
        cuda=cuda,
        hip=hip,
        archs=_archs(os.path.join(folder, "lib", _LIBRARY)) if cuda or hip else None,
    )


def _archs(library: str) -> tuple[str, ...] | None:
    try:
        with open(library, "rb", buffering=0) as file:
            text = _core.torch_arch_list(file)
    except OSError:
        return None
    return tuple(text.split()) if text else None
