"""Builds the report's sections that describe the host: platform, CPU, memory and limits."""

import sys
from typing import Any

from hwcfg._base.units import binary_size
from hwcfg._base.user_files import StrPath
from hwcfg._core import Cpu, Memory
from hwcfg._gpu import detection, topology
from hwcfg._gpu.summary import gpu_as_json
from hwcfg._machine import facts
from hwcfg._machine.host import Host, MemoryLimits, host, memory_limits
from hwcfg._measure.buffers import caches_by_level

Section = dict[str, Any]

ISA_KEYS = ("avx2", "fma", "avx512f", "avx512_vnni", "avx512_bf16", "neon", "asimddp")
_CACHE_KEYS = ("kind", "size_bytes", "line_bytes", "instances")


def _gigabytes(size: int | None) -> float | None:
    return None if size is None else round(size / 1e9, 2)


def _python_version() -> str:
    return sys.version.split()[0]


def _platform_section(host: Host, cpu: Cpu, python: str | None) -> Section:
    return {
        "os": host.os,
        "os_release": host.os_release,
        "python": python,
        "machine": host.machine,
        "cpu_model": cpu.name,
    }


def _l3_note(cpu: Cpu) -> str:
    levels = caches_by_level(cpu.caches)
    if "l3" not in levels:
        return "This CPU reports no L3 cache." if levels else "The caches could not be read."
    size = binary_size(levels["l3"][-1].size_bytes)
    counts = [cache.instances or 0 for cache in levels["l3"]]
    if not all(counts):
        return f"An L3 cache of {size} is shared by a group of cores."
    if sum(counts) == 1:
        return f"One L3 cache of {size} is shared by the cores."
    if len(counts) > 1:
        size = f"up to {size}"
    return (
        f"There are {sum(counts)} L3 caches of {size}, each shared by its own cores; a thread can "
        "use only one of them."
    )


def _cache_section(host: Host, cpu: Cpu) -> Section:
    levels = caches_by_level(cpu.caches)
    largest = {level: caches[-1] for level, caches in levels.items()}
    section: Section = {
        "per_level_kb": {level: c.size_bytes // 1024 for level, c in largest.items()},
        "line_sizes": {level: c.line_bytes for level, c in largest.items() if c.line_bytes},
        "shared_l3_note": _l3_note(cpu),
    }
    if host.os == "Windows":
        l2, l3 = (
            sum(c.size_bytes * (c.instances or 0) for c in levels.get(level, ())) // 1024
            for level in ("l2", "l3")
        )
        section["l2_per_package_kb"] = l2 // cpu.packages if l2 and cpu.packages else None
        section["l3_total_kb"] = l3 or None
    return section


def _cpu_section(host: Host, cpu: Cpu) -> Section:
    return {
        "logical_processors": cpu.logical,
        "physical_cores": cpu.physical,
        "max_clock_mhz": host.max_clock_mhz,
        "cache": _cache_section(host, cpu),
        **{key: getattr(cpu, key) for key in ("arch", "vendor", "name", "family", "model")},
        **{key: getattr(cpu, key) for key in ("performance_cores", "packages", "numa_nodes")},
        "caches": [{key: getattr(c, key) for key in _CACHE_KEYS} for c in cpu.caches],
    }


def _isa_section(cpu: Cpu) -> Section:
    if not cpu.features:
        return dict.fromkeys((*ISA_KEYS, "features"))
    known = cpu.features | ({"neon"} if "asimd" in cpu.features else set())
    return {**{key: key in known for key in ISA_KEYS}, "features": sorted(cpu.features)}


def _memory_section(memory: Memory) -> Section:
    return {
        "total_gb": _gigabytes(memory.total_bytes),
        "available_gb": _gigabytes(memory.available_bytes),
    }


def _virtualization_section(host: Host, cpu: Cpu) -> Section:
    section: Section = {
        "detected": " on ".join(filter(None, (host.container, host.hypervisor))) or None,
        "vcpu_quota": None if cpu.quota is None else round(cpu.quota, 2),
    }
    if host.os == "Windows":
        section["system_identity"] = host.system_identity
    return section


def _limits_section(cpu: Cpu, memory: Memory, limits: MemoryLimits) -> Section:
    return {
        "affinity": None if cpu.affinity is None else list(cpu.affinity),
        "usable_cpus": cpu.usable,
        "cpu_quota": cpu.quota,
        "memory_limit_bytes": memory.limit_bytes,
        "process_memory_limit_bytes": limits.own_bytes,
        "huge_page_bytes": limits.huge_page_bytes,
        "gpu_node_bytes": limits.gpu_node_bytes,
        "usable_memory_bytes": memory.usable_bytes,
        "usable_available_bytes": memory.usable_available_bytes,
        "shm_bytes": memory.shm_bytes,
    }


def _host_sections(
    host: Host, cpu: Cpu, memory: Memory, limits: MemoryLimits, python: str | None
) -> Section:
    return {
        "platform": _platform_section(host, cpu, python),
        "cpu": _cpu_section(host, cpu),
        "isa": _isa_section(cpu),
        "memory": _memory_section(memory),
        "virtualization": _virtualization_section(host, cpu),
        "limits": _limits_section(cpu, memory, limits),
    }


def live_host() -> Section:
    """Returns this machine's sections that need no GPU driver, so this call cannot hang."""
    return _host_sections(host(), facts.cpu(), facts.memory(), memory_limits(), _python_version())


def replay(sysroot: StrPath | None, cpuid_dump: StrPath | None) -> Section:
    """Returns the host's and the GPUs' sections for a replayed machine."""
    cpu = facts.cpu(sysroot=sysroot, cpuid_dump=cpuid_dump)
    memory = Memory() if sysroot is None else facts.memory(sysroot=sysroot)
    limits = MemoryLimits() if sysroot is None else memory_limits(sysroot)
    gpus = () if sysroot is None else detection.gpus(sysroot=sysroot)
    root = facts.sources(sysroot, cpuid_dump)[0]
    return _host_sections(host(sysroot, cpuid_dump), cpu, memory, limits, None) | {
        "gpus": [gpu_as_json(gpu, None) for gpu in gpus],
        "gpu_problems": getattr(root, "gpu_problems", []),
        "topology": topology.section(gpus, root),
    }


def collect_platform() -> Section:
    """Returns the report's `platform` section.

    Returns:
        A dict with os ("Linux", "Darwin" or "Windows"), os_release, python, machine and cpu_model.

    Example:
        >>> from hwcfg import report
        >>> report.collect_platform()["python"]
        '3...'
    """
    return _platform_section(host(), facts.cpu(), _python_version())


def collect_cpu_topology() -> Section:
    """Returns the report's `cpu` section: the whole machine's cores and caches.

    Returns:
        A dict with logical_processors, physical_cores, max_clock_mhz and cache (per_level_kb,
        line_sizes, shared_l3_note), and the CPU's identity and counts as in hwcfg.Cpu.

    Example:
        >>> from hwcfg import report
        >>> report.collect_cpu_topology()["logical_processors"] >= 1
        True
    """
    return _cpu_section(host(), facts.cpu())


def collect_isa() -> Section:
    """Returns the report's `isa` section: the instruction sets that programs may use.

    Returns:
        A dict with the booleans avx2, fma, avx512f, avx512_vnni, avx512_bf16, neon and asimddp, and
        the sorted list features. All are None if the features cannot be read.

    Example:
        >>> from hwcfg import report
        >>> isa = report.collect_isa()
        >>> isa["avx2"] == ("avx2" in isa["features"])
        True
    """
    return _isa_section(facts.cpu())


def collect_memory() -> Section:
    """Returns the report's `memory` section: the host's RAM, ignoring this process's limits.

    Returns:
        A dict with total_gb and available_gb, in units of 10^9 bytes.

    Example:
        >>> from hwcfg import report
        >>> sorted(report.collect_memory())
        ['available_gb', 'total_gb']
    """
    return _memory_section(facts.memory())


def collect_virtualization() -> Section:
    """Returns the report's `virtualization` section.

    Returns:
        A dict with detected (the container and hypervisor, or None on bare metal) and vcpu_quota
        (in CPUs, or None). Windows adds system_identity.

    Example:
        >>> from hwcfg import report
        >>> "vcpu_quota" in report.collect_virtualization()
        True
    """
    return _virtualization_section(host(), facts.cpu())
