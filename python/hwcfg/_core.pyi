from collections.abc import Callable
from io import RawIOBase
from typing import Any, ClassVar

from typing_extensions import Self, dataclass_transform

@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    _fields: ClassVar[tuple[str, ...]]
    def to_dict(self) -> dict[str, Any]: ...
    def _asdict(self) -> dict[str, Any]: ...
    def _replace(self, **changes: object) -> Self: ...

class _ForkGuard:
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

no_fork: _ForkGuard

# None means the running machine. Any other root comes from hwcfg._machine.sysroot.resolve.
_Root = object

# Files of /proc and /sys. A path is relative to the root, as in "proc/self/status". The result is
# None if the file cannot be read, which is always so on a running macOS or Windows machine.

def read_file(root: _Root, path: str, /) -> bytes | None: ...
def read_link(root: _Root, path: str, /) -> bytes | None: ...

# Allocates disk space for a range of an open file, and leaves the file's size as it is. The result
# is false if the disk is full, or if the file system or the OS cannot do that.

def reserve_space(descriptor: int, offset: int, size: int, /) -> bool: ...

# Facts

class Cache(Record):
    kind: str
    size_bytes: int
    line_bytes: int | None = None
    instances: int | None = None

class Cpu(Record):
    arch: str | None = None
    vendor: str | None = None
    name: str | None = None
    family: int | None = None
    model: int | None = None
    features: frozenset[str] = frozenset()
    logical: int | None = None
    physical: int | None = None
    packages: int | None = None
    numa_nodes: int | None = None
    performance_cores: int | None = None
    caches: tuple[Cache, ...] = ()
    affinity: tuple[int, ...] | None = None
    quota: float | None = None
    usable: int | None = None

class Memory(Record):
    total_bytes: int | None = None
    available_bytes: int | None = None
    limit_bytes: int | None = None
    usable_bytes: int | None = None
    usable_available_bytes: int | None = None
    shm_bytes: int | None = None

def cpu(root: _Root, cpuid_dump: bytes | None, /) -> Cpu: ...
def host(root: _Root, cpuid_dump: bytes | None, /) -> dict[str, Any]: ...
def placement(root: _Root, cpuid_dump: bytes | None, /) -> list[dict[str, Any]]: ...
def memory(root: _Root, /) -> Memory: ...
def cpuset(root: _Root, /) -> tuple[int, ...] | None: ...
def memory_limits(root: _Root, /) -> dict[str, int | None]: ...
def resident_available(root: _Root, /) -> int | None: ...
def slurm_grant() -> int | None: ...
def throttled_ns(root: _Root, /) -> int | None: ...
def check_cpuid_dump(contents: bytes, /) -> None: ...
def registers() -> tuple[list[tuple[int, int, int, int, int, int]], dict[str, int]]: ...

# GPUs

def gpu_vendors() -> list[str]: ...  # the vendors whose driver is installed
def backend_packages() -> list[tuple[str, str]]: ...  # pairs of package and kind of accelerator
def has_backend(path: list[str], or_cuda: bool, /) -> bool: ...
def gpu_timeout() -> float: ...
def drop_gpu_deadline() -> None: ...  # from now on, this thread waits for a driver without limit
def nvml_libraries() -> list[bytes]: ...
def torch_arch_list(file: RawIOBase, /) -> str | None: ...

# A listing has "fault" (None, or a name from HW_GPU_FAULTS), "code" (the vendor's own), "gpus" (see
# hw_gpu), "driver_version" and "cuda_version".
def nvml_gpus(library: bytes, /) -> dict[str, Any]: ...
def amd_gpus(root: _Root, /) -> dict[str, Any]: ...
def cuda_driver_gpus() -> dict[str, Any]: ...  # starts CUDA: for a child process only
def cuda_driver_fault() -> str | None: ...
def has_dxg(root: _Root, /) -> bool: ...
def gpu_state(root: _Root, amd: bool, number: int, /) -> dict[str, Any]: ...
def apply_gpu_mask(mask: bytes, uuids: tuple[str | None, ...], rocr: bool, /) -> list[int]: ...

# These return the fields of hwcfg._gpu.vendors.meter.Reading, and have no deadline.
def nvml_usage(index: int, mig_slice: int, part: int, /) -> tuple[Any, ...]: ...
def amd_usage(root: _Root, render_minor: int, part: int, /) -> tuple[Any, ...]: ...

# Returns the device id and class of each of a vendor's devices, or None if the bus is unreadable.
def pci_devices(root: _Root, vendor: int, /) -> list[tuple[int | None, int | None]] | None: ...

# Supervising a job; see csrc/os/supervisor.h

# Returns the job's pid, or minus the errno if no process can be made. A failed exec raises OSError.
def start_job(
    path: bytes, arguments: tuple[bytes, ...], environment: tuple[bytes, ...], /
) -> int: ...
def set_process_title(title: str, /) -> None: ...
def start_signal_witness(job: int, supervisor: int, questions: int, answers: int, /) -> bool: ...

# `watcher` is its pid and the pipes for questions, answers, events and "finished". Returns the
# job's wait status.
def supervise(
    job: int, watcher: tuple[int, int, int, int, int], on_watcher_lost: Callable[[int], None], /
) -> int: ...
def die_of_signal(number: int, /) -> None: ...

# Probes

# A plan has a CPU for each thread, the number of samples, the nanoseconds per sample, the timeout,
# and whether the caller is the main thread. Results contain the fields of hw_samples
# (csrc/probe/team.h) and "streams".
_Plan = tuple[tuple[int, ...], int, int, int, bool]

def read_kernels() -> list[str]: ...
def probe_bandwidth(plan: _Plan, kernel: str, size: int, /) -> dict[str, Any]: ...
def probe_latency(plan: _Plan, size: int, line: int, /) -> dict[str, Any]: ...
def probe_ping_pong(plan: _Plan, spin: bool, rounds: int, /) -> dict[str, Any]: ...

# Health

# nvml_health and amd_health return None if the driver does not respond in time.
def nvml_health(index: int, validate_inforom: bool, /) -> dict[str, Any] | None: ...
def amd_health(root: _Root, render_minor: int, /) -> dict[str, Any] | None: ...
def has_nvswitch(root: _Root, /) -> bool: ...
def cuda_prove(ordinal: int, /) -> dict[str, Any]: ...  # starts CUDA: for a child process only
def rdma_ports(root: _Root, /) -> list[dict[str, Any]]: ...
def has_verbs_library() -> bool: ...

# The name and IP version of each address that NCCL could use, or None if they cannot be listed.
def interfaces() -> list[tuple[str, int]] | None: ...

# Topology and binding

# Two GPUs' PCI addresses, and how many links join them. Each pair comes once from each end.
_Peers = list[tuple[str, str, int | None]]
# A CPU's number, NUMA node, last-level cache and core (-1 where unknown), and whether it is an
# efficiency core.
_CpuPlace = tuple[int, int, int, int, bool]

# The affinity, the quota (0 for none) and each online CPU.
def cpu_layout(root: _Root, /) -> tuple[tuple[int, ...], float, list[_CpuPlace]]: ...
def bind_process(cpus: tuple[int, ...], /) -> bool | None: ...  # None if the OS cannot pin

# For each address: "numa_node", "bridges", and its "distances" to all of them.
def pci_places(
    root: _Root, addresses: tuple[str | None, ...], one_node: bool, /
) -> list[dict[str, Any]]: ...
def pci_same_kind(root: _Root, address: str | None, /) -> list[str]: ...

# Each RDMA adapter's name and address, and for a virtual function its physical card's address.
def pci_adapters(root: _Root, /) -> list[tuple[str, str, str | None]]: ...
def nvlink_peers() -> _Peers | None: ...
def xgmi_peers(root: _Root, /) -> _Peers | None: ...

# Watching a job

class Sampler:
    """Reads a job's counters. Every time is in seconds since new_sampler() was called."""

    # `supervisor_pid` is 0 for a job that was already running. Returns "found", "gone" or "denied".
    def follow(
        self,
        pid: int,
        supervisor_pid: int,
        rank_variables: tuple[tuple[str, str | None], ...],
        worker_name: str,
        /,
    ) -> str: ...
    def wake_on_input(self, descriptor: int, wanted: bool, /) -> None: ...
    def now(self) -> float: ...
    # Returns why it stopped waiting: "time", "death", "input" or "signal".
    def wait_until(self, time: float, /) -> str: ...
    # The time, the fields of System, the rows of DiskSpace, the rows of ProcessUsage as JSON, and
    # what has happened since the last sample, as pairs of a kind and its values.
    def sample(
        self,
    ) -> tuple[
        float, list[Any], list[tuple[Any, ...]], bytes, list[tuple[str, tuple[Any, ...]]]
    ]: ...

# Notes the counters of this process's cgroups, before a job can raise them. It keeps no file open.
def new_sampler() -> Sampler: ...
