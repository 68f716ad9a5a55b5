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

# None is this machine; otherwise what hwcfg._facts.sysroot.resolve returns.
_Root = object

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
def throttled_ns(root: _Root, /) -> int | None: ...
def check_cpuid_dump(contents: bytes, /) -> None: ...
def registers() -> tuple[list[tuple[int, int, int, int, int, int]], dict[str, int]]: ...

# GPUs

# A listing has "code" (0, the vendor's error, or -1 for no library), "gpus" (see hw_gpu),
# "driver_version" and "cuda_version".
def nvml_gpus(library: bytes, /) -> dict[str, Any]: ...
def amd_gpus(root: _Root, /) -> dict[str, Any]: ...
def cuda_driver_gpus() -> dict[str, Any]: ...  # starts CUDA: for a child process only
def cuda_driver_present() -> bool: ...
def pci_gpus(root: _Root, /) -> dict[str, int | None]: ...
def gpu_state(root: _Root, amd: bool, number: int, /) -> dict[str, Any]: ...
def apply_gpu_mask(mask: bytes, uuids: tuple[str | None, ...], rocr: bool, /) -> list[int]: ...

# Probes

# A CPU for each thread, samples, nanoseconds a sample, the time-out, and whether this is the main
# thread. Results hold the fields of hw_samples (csrc/probe/team.h) and "streams".
_Plan = tuple[tuple[int, ...], int, int, int, bool]

def read_kernels() -> list[str]: ...
def probe_bandwidth(plan: _Plan, kernel: str, size: int, /) -> dict[str, Any]: ...
def probe_latency(plan: _Plan, size: int, line: int, /) -> dict[str, Any]: ...
def probe_ping_pong(plan: _Plan, spin: bool, rounds: int, /) -> dict[str, Any]: ...
