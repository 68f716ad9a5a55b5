"""Details of the host that the report, the preflight check and the planner need."""

import os
import sys
from typing import NamedTuple

from hwcfg import _core
from hwcfg._base.user_files import StrPath
from hwcfg._machine.facts import cpu, sources


class Host(NamedTuple):
    """The operating system and its environment. A fact that is unknown is None.

    `system_identity` is the machine's manufacturer and model, as the firmware reports them.
    """

    os: str | None = None
    os_release: str | None = None
    machine: str | None = None
    max_clock_mhz: int | None = None
    hypervisor: str | None = None
    container: str | None = None
    system_identity: str | None = None


class CpuLocation(NamedTuple):
    """Where one logical CPU is. A core or package is identified by one of its CPU numbers."""

    cpu: int
    core: int | None = None
    package: int | None = None
    node: int | None = None
    efficiency: bool = False


class MemoryLimits(NamedTuple):
    """The limits behind Memory.usable_bytes, which is min(shared_bytes, own_bytes).

    Attributes:
        shared_bytes: The memory that all ranks of a node share: the host's RAM minus huge pages
            and GPU memory nodes, capped by the limits of the cgroup and the job.
        own_bytes: The limit on each process alone (`ulimit -v` or `-d`), or None.
        huge_page_bytes: The pool of reserved huge pages.
        gpu_node_bytes: The GPUs' own memory that Linux counts in the host's total, as on a GH200.
    """

    shared_bytes: int | None = None
    own_bytes: int | None = None
    huge_page_bytes: int | None = None
    gpu_node_bytes: int | None = None


def _live_system() -> tuple[str, str | None]:
    """Returns platform.system() and platform.machine(), without their WMI query on Windows."""
    if sys.platform == "win32":
        return "Windows", {"x86_64": "AMD64", "aarch64": "ARM64"}.get(cpu().arch or "")
    names = os.uname()
    return names.sysname, names.machine


def host(sysroot: StrPath | None = None, cpuid_dump: StrPath | None = None) -> Host:
    root, dump = sources(sysroot, cpuid_dump)
    system: str | None
    if root is None:
        system, machine = _live_system()
    else:
        system, machine = None if sysroot is None else "Linux", _core.cpu(root, dump).arch
    return Host(os=system, machine=machine, **_core.host(root, dump))


def placement() -> list[CpuLocation]:
    """Returns the location of each CPU that this process may run on."""
    return [CpuLocation(**place) for place in _core.placement(None, None)]


def memory_limits(sysroot: StrPath | None = None) -> MemoryLimits:
    return MemoryLimits(**_core.memory_limits(sources(sysroot, None)[0]))


def throttled_ns() -> int | None:
    """Returns the total time for which CPU quotas have throttled this process's cgroups."""
    return _core.throttled_ns(None) if sys.platform == "linux" else None
