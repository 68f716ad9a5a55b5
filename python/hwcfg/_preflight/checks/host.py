"""The CPUs, the memory, the limits and the variables that a rank starts with."""

from collections.abc import Iterator

from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.node.snapshot import Snapshot

_ENOUGH_SHM = 1 << 30
_THREAD_VARIABLES = tuple(
    f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR", "RAYON")
)
# Linux's default soft and hard limits. NCCL raises the first to the second by itself.
_USUAL_OPEN_FILES, _USUAL_MOST_OPEN_FILES = 1024, 4096
_FILES_BESIDE_THE_STORE = 256


def numa(snapshot: Snapshot) -> Iterator[Finding]:
    places, visible = snapshot.placement, snapshot.report.get("gpus")
    pinned = len(places) < (snapshot.report["cpu"]["logical_processors"] or 0)
    if pinned and visible and snapshot.gpus.own:
        index = snapshot.gpus.own[0]
        home = visible[index]["numa_node"]
        if home is not None and not {place.node for place in places} & {home, None}:
            finding = found("numa-mismatch", cpus=[place.cpu for place in places], node=home)
            yield finding._replace(gpus=(index,))


def shared_memory(snapshot: Snapshot) -> Iterator[Finding]:
    size, total = snapshot.report["limits"]["shm_bytes"], snapshot.memory_bytes
    if size is not None and size < min(_ENOUGH_SHM, (total or 4 * _ENOUGH_SHM) // 4):
        yield found("small-shm", size_bytes=size)


def threads(snapshot: Snapshot) -> Iterator[Finding]:
    for name in _THREAD_VARIABLES:
        outermost = snapshot.surroundings.environment.get(name, "").partition(",")[0].strip()
        if outermost.isdecimal() and float(outermost) > snapshot.cpu_share:
            yield found(
                "too-many-threads", name=name, value=outermost[:20], share=snapshot.cpu_share
            )


def open_files(snapshot: Snapshot) -> Iterator[Finding]:
    soft, hard = snapshot.surroundings.open_files, snapshot.surroundings.most_open_files
    # The store, beside rank 0, holds a socket for every rank.
    clients = (snapshot.rank.world_size or 0) if snapshot.rank.rank == 0 else 0
    if soft is not None and soft < max(_USUAL_OPEN_FILES, clients + _FILES_BESIDE_THE_STORE):
        yield found("few-open-files", limit=soft)
    elif hard is not None and hard < _USUAL_MOST_OPEN_FILES:
        yield found("few-open-files", limit=hard)


def launch_blocking(snapshot: Snapshot) -> Iterator[Finding]:
    if snapshot.surroundings.environment.get("CUDA_LAUNCH_BLOCKING", "").strip() == "1":
        yield found("cuda-launch-blocking")


def undisturbed(snapshot: Snapshot) -> Iterator[Finding]:
    probe = snapshot.report.get("probes", {}).get("bandwidth_dram_all_cores")
    if probe and {"busy", "throttled"} & set(probe["flags"]):
        yield found("node-busy")
