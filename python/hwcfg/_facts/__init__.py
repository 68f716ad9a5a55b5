"""The CPUs and the memory."""

from hwcfg import _core
from hwcfg._base import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._base.user_files import StrPath


class Cache(Record):
    """All caches of one kind (l1d, l1i, l2, l3 or l4) and size."""

    __module__ = "hwcfg"

    kind: str
    size_bytes: int
    line_bytes: int | None = None
    instances: int | None = None


class Cpu(Record):
    """The machine's CPUs and this process's share of them. What is unknown is None."""

    __module__ = "hwcfg"

    arch: str | None = None
    vendor: str | None = None
    name: str | None = None
    family: int | None = None
    model: int | None = None
    features: frozenset[str]
    logical: int | None = None
    physical: int | None = None
    packages: int | None = None
    numa_nodes: int | None = None
    performance_cores: int | None = None
    caches: tuple[Cache, ...]
    affinity: tuple[int, ...] | None = None
    quota: float | None = None
    usable: int | None = None


class Memory(Record):
    """The host's memory and this process's share of it. What is unknown is None."""

    __module__ = "hwcfg"

    total_bytes: int | None = None
    available_bytes: int | None = None
    limit_bytes: int | None = None
    usable_bytes: int | None = None
    usable_available_bytes: int | None = None
    shm_bytes: int | None = None


def sources(sysroot: "StrPath | None", cpuid_dump: "StrPath | None") -> tuple[object, bytes | None]:
    """The root and the dump as _core takes them."""
    if sysroot is None and cpuid_dump is None:
        return None, None
    from hwcfg._facts import sysroot as _sysroot

    root = _sysroot.NOTHING if sysroot is None else _sysroot.resolve(sysroot)
    return root, None if cpuid_dump is None else _sysroot.read_cpuid_dump(cpuid_dump)


def cpu(*, sysroot: "StrPath | None" = None, cpuid_dump: "StrPath | None" = None) -> Cpu:
    """This machine's CPUs, or those of a `sysroot` (a folder or capture) or a `cpuid -r` dump."""
    facts = _core.cpu(*sources(sysroot, cpuid_dump))
    facts["features"] = frozenset(facts["features"].split())
    facts["caches"] = tuple(Cache(**cache) for cache in facts["caches"])
    return Cpu(**facts)


def memory(*, sysroot: "StrPath | None" = None) -> Memory:
    """This machine's memory, or that of a `sysroot` (a folder or capture)."""
    root, _ = sources(sysroot, None)
    return Memory(**_core.memory(root))
