"""The CPUs and the memory of this machine, or of a capture that is replayed."""

from hwcfg import _core
from hwcfg._core import Cpu, Memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._base.user_files import StrPath


def sources(sysroot: "StrPath | None", cpuid_dump: "StrPath | None") -> tuple[object, bytes | None]:
    """Converts the public `sysroot` and `cpuid_dump` arguments to the ones that _core takes."""
    if sysroot is None and cpuid_dump is None:
        return None, None
    from hwcfg._machine import sysroot as _sysroot

    root = _sysroot.EMPTY_ROOT if sysroot is None else _sysroot.resolve(sysroot)
    return root, None if cpuid_dump is None else _sysroot.read_cpuid_dump(cpuid_dump)


def cpu(*, sysroot: "StrPath | None" = None, cpuid_dump: "StrPath | None" = None) -> Cpu:
    return _core.cpu(*sources(sysroot, cpuid_dump))


def memory(*, sysroot: "StrPath | None" = None) -> Memory:
    root, _ = sources(sysroot, None)
    return _core.memory(root)
