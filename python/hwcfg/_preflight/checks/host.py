"""Checks the CPUs, memory, resource limits and environment variables that a rank starts with."""

from collections.abc import Iterator

from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.node.snapshot import Snapshot

_ENOUGH_SHM_BYTES = 1 << 30
_THREAD_VARIABLES = tuple(
    f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR", "RAYON")
)
# These are Linux's default soft and hard limits. NCCL raises the soft limit to the hard one itself.
_DEFAULT_OPEN_FILES, _DEFAULT_MAX_OPEN_FILES = 1024, 4096
# Rank 0 needs about this many files in addition to the store's sockets.
_OTHER_OPEN_FILES = 256


def check_numa(snapshot: Snapshot) -> Iterator[Finding]:
    cpus, visible = snapshot.placement, snapshot.report.get("gpus")
    pinned = len(cpus) < (snapshot.report["cpu"]["logical_processors"] or 0)
    if pinned and visible and snapshot.gpus.own:
        index = snapshot.gpus.own[0]
        gpu_node = visible[index]["numa_node"]
        if gpu_node is not None and not {location.node for location in cpus} & {gpu_node, None}:
            finding = found(
                "numa-mismatch", cpus=[location.cpu for location in cpus], node=gpu_node
            )
            yield finding.on_gpus(index)


def check_shared_memory(snapshot: Snapshot) -> Iterator[Finding]:
    size, total = snapshot.report["limits"]["shm_bytes"], snapshot.memory_bytes
    if size is not None and size < min(_ENOUGH_SHM_BYTES, (total or 4 * _ENOUGH_SHM_BYTES) // 4):
        yield found("small-shm", size_bytes=size)


def check_thread_counts(snapshot: Snapshot) -> Iterator[Finding]:
    for name in _THREAD_VARIABLES:
        # OpenMP accepts a list, with a count for each level of nesting.
        outermost = snapshot.surroundings.environment.get(name, "").partition(",")[0].strip()
        if outermost.isdecimal() and float(outermost) > snapshot.cpu_share:
            yield found(
                "too-many-threads", name=name, value=outermost[:20], share=snapshot.cpu_share
            )


def check_open_files(snapshot: Snapshot) -> Iterator[Finding]:
    soft, hard = snapshot.surroundings.open_files, snapshot.surroundings.max_open_files
    # The store runs on rank 0's node, and keeps a socket open for every rank.
    clients = (snapshot.rank.world_size or 0) if snapshot.rank.rank == 0 else 0
    if soft is not None and soft < max(_DEFAULT_OPEN_FILES, clients + _OTHER_OPEN_FILES):
        yield found("few-open-files", limit=soft)
    elif hard is not None and hard < _DEFAULT_MAX_OPEN_FILES:
        yield found("few-open-files", limit=hard)


def check_launch_blocking(snapshot: Snapshot) -> Iterator[Finding]:
    if snapshot.surroundings.environment.get("CUDA_LAUNCH_BLOCKING", "").strip() == "1":
        yield found("cuda-launch-blocking")


def check_probes_undisturbed(snapshot: Snapshot) -> Iterator[Finding]:
    probe = snapshot.report.get("probes", {}).get("bandwidth_dram_all_cores")
    if probe and {"busy", "throttled"} & set(probe["flags"]):
        yield found("node-busy")
