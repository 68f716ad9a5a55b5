"""Facts beyond cpu() and memory(), for the report, the preflight check and the planner."""

import os
import sys

from hwcfg import _core
from hwcfg._base import Record
from hwcfg._machine.facts import cpu, sources

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._base.user_files import StrPath


class Host(Record):
    """The OS and what it runs in. `system_identity` is the firmware's maker and model."""

    os: str | None
    os_release: str | None
    machine: str | None
    max_clock_mhz: int | None
    hypervisor: str | None
    container: str | None
    system_identity: str | None


class CpuLocation(Record):
    """One CPU. A core or package goes by the number of one of its CPUs."""

    cpu: int
    core: int | None
    package: int | None
    node: int | None
    efficiency: bool


class MemoryLimits(Record):
    """What lies behind Memory.usable_bytes, which is the lesser of the first two.

    Attributes:
        shared_bytes: What a node's ranks have between them: the host's RAM less its huge pages
            and its GPUs' nodes, within the limits of the cgroup and the job.
        own_bytes: The limit on each process alone (`ulimit -v` or `-d`), or None.
        huge_page_bytes: The pool of reserved huge pages.
        gpu_node_bytes: The GPUs' own memory that Linux counts in the host's total, as on a GH200.
    """

    shared_bytes: int | None = None
    own_bytes: int | None = None
    huge_page_bytes: int | None = None
    gpu_node_bytes: int | None = None


def _live_system() -> tuple[str, str | None]:
    """The names that the platform module gives, which on Windows it would ask of WMI."""
    if sys.platform == "win32":
        return "Windows", {"x86_64": "AMD64", "aarch64": "ARM64"}.get(cpu().arch or "")
    names = os.uname()
    return names.sysname, names.machine


def host(sysroot: "StrPath | None" = None, cpuid_dump: "StrPath | None" = None) -> Host:
    root, dump = sources(sysroot, cpuid_dump)
    system: str | None
    if root is None:
        system, machine = _live_system()
    else:
        system, machine = None if sysroot is None else "Linux", _core.cpu(root, dump).arch
    return Host(os=system, machine=machine, **_core.host(root, dump))


def placement() -> list[CpuLocation]:
    """Where each CPU that this process may run on lies."""
    return [CpuLocation(**place) for place in _core.placement(None, None)]


def memory_limits(sysroot: "StrPath | None" = None) -> MemoryLimits:
    return MemoryLimits(**_core.memory_limits(sources(sysroot, None)[0]))


def throttled_ns() -> int | None:
    """How long CPU quotas have held this process's control groups back so far."""
    return _core.throttled_ns(None) if sys.platform == "linux" else None
