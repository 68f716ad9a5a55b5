"""Finds out which torch and which attention kernels are installed, without importing them."""

import os
import sys

from hwcfg import _core
from hwcfg._core import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
else:
    ModuleSpec = type(__spec__)  # importing importlib would add a third to a cold start

# Each attention kernel's package.
KERNEL_PACKAGES = {
    "flash_attn2": "flash_attn",
    "flash_attn3": "flash_attn_interface",
    "block_sparse": "block_sparse_attn",
    "triton_block_sparse": "flashvsr_attn",
}
# FlashAttention 4 installs into the flash_attn folder too, so only this proves version 2.
FLASH2_EXTENSION = "flash_attn_2_cuda"

_MAX_SOURCE_BYTES = 1 << 16
_TORCH_LIBRARY = "torch_python.dll" if sys.platform == "win32" else "libtorch_python.so"


def find_module(name: str) -> ModuleSpec | None:
    """Returns the spec of a top-level module or package, ignoring folders with no __init__.py."""
    spec: ModuleSpec | None = None
    if name in sys.modules:
        module = sys.modules[name]
        if module is None:
            return None
        # A module that was put into sys.modules directly has no spec, but it can still be imported.
        spec = getattr(module, "__spec__", None)
        if not isinstance(spec, ModuleSpec):
            return ModuleSpec(name, None)
    for finder in tuple(sys.meta_path):
        if spec is None and hasattr(finder, "find_spec"):
            try:
                spec = finder.find_spec(name, None)
            except (ImportError, OSError, ValueError):
                return None
    if spec is None or (spec.origin is None and spec.submodule_search_locations is not None):
        return None
    return spec


def read_constants(path: str) -> dict[str, str | None]:
    """Returns a source file's top-level variables that are assigned a string literal or None."""
    try:
        with open(path, "rb") as file:
            lines = file.read(_MAX_SOURCE_BYTES).decode(errors="replace").splitlines()
    except OSError:
        return {}
    found: dict[str, str | None] = {}
    for line in lines:
        target, _, value = line.partition("#")[0].partition("=")
        name, value = target.lstrip("\ufeff").partition(":")[0].rstrip(), value.strip()
        if value == "None":
            found[name] = None
        elif len(value) > 1 and value[0] == value[-1] in "'\"":
            found[name] = value[1:-1]
    return found


def version_numbers(text: str | None) -> tuple[int, ...]:
    """Returns (2, 8, 3) for "2.8.3.post1+cu128", and () if the text starts with no number."""
    numbers = []
    for part in (text or "").split("."):
        digits = part[: len(part) - len(part.lstrip("0123456789"))]
        if 0 < len(digits) < 10:
            numbers.append(int(digits))
        if digits != part or not digits:
            break
    return tuple(numbers)


class TorchBuild(Record):
    """The installed torch, as `torch_build()` reads it from its files.

    Attributes:
        version: Such as "2.7.1+cu128".
        cuda: The version of CUDA that it was built with, if any.
        hip: The version of ROCm that it was built with, if any.
        xpu: The version of Intel's oneAPI that it was built with, if any.
        archs: What `torch.cuda.get_arch_list()` would give, or None if that cannot be read,
            as in a CPU build.

    Example:
        >>> import hwcfg
        >>> build = hwcfg.torch_build()
        >>> build.toolkit
        'CUDA'
    """

    __module__ = "hwcfg"

    version: str
    cuda: str | None = None
    hip: str | None = None
    xpu: str | None = None
    archs: tuple[str, ...] | None = None

    @property
    def toolkit(self) -> str | None:
        """The name of the GPU toolkit that it was built with; None for a CPU build."""
        return "ROCm" if self.hip else "CUDA" if self.cuda else "XPU" if self.xpu else None


def torch_build() -> TorchBuild | None:
    """The installed torch's version, toolkit and GPU architectures, without importing it.

    Returns:
        The build of the torch that `import torch` would load. None if there is none, or if its
        version.py cannot be read.

    Example:
        >>> import hwcfg
        >>> build = hwcfg.torch_build()
        >>> is_for_nvidia = build is not None and build.cuda is not None
    """
    with _core.no_fork:
        return installed_torch()


def installed_torch(*, with_archs: bool = True) -> TorchBuild | None:
    """Returns torch's build, or None if torch is not installed or its version.py is unreadable."""
    spec = find_module("torch")
    if spec is None or not spec.origin:
        return None
    folder = os.path.dirname(spec.origin)
    values = read_constants(os.path.join(folder, "version.py"))
    if "cuda" not in values:
        return None
    cuda, hip = values["cuda"], values.get("hip")
    library = os.path.join(folder, "lib", _TORCH_LIBRARY)
    return TorchBuild(
        version=values.get("__version__") or "of unknown version",
        cuda=cuda,
        hip=hip,
        xpu=values.get("xpu"),
        archs=_archs(library) if with_archs and (cuda or hip) else None,
    )


def gpu_backends() -> dict[str, str]:
    """Maps each kind of accelerator that an installed package supports to that package's name.

    torch's own builds are of the kinds "cuda", "hip" and "xpu".
    """
    found = {kind: package for package, kind in _core.backend_packages() if find_module(package)}
    if build := installed_torch(with_archs=False):
        kinds = [kind for kind in ("cuda", "hip", "xpu") if getattr(build, kind)]
        found |= dict.fromkeys(kinds, f"torch {build.version}")
    return found


def _archs(library: str) -> tuple[str, ...] | None:
    try:
        with open(library, "rb", buffering=0) as file:
            text = _core.torch_arch_list(file)
    except OSError:
        return None
    return tuple(text.split()) if text else None
