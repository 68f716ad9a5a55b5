"""Pins a rank to its own cores near its GPU, and sizes its thread pools to match."""

import _thread
import os
import sys

from hwcfg import _core
from hwcfg._core import Record, no_fork
from hwcfg._machine import share
from hwcfg._machine.rank import Rank
from hwcfg._runtime import thread_pools
from hwcfg._runtime.cpu_choice import CpuChoice, choose, group_into_cores, keep_affinity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.records import Gpu
    from hwcfg._runtime.cpu_choice import Location

# Another thread must not see the new affinity before the original one has been saved.
_bind_lock = _thread.RLock()


class Binding(Record):
    """The CPUs and thread count that bind() chose for this rank.

    Attributes:
        cpus: The CPUs that the rank runs on, sorted. Empty only for a sysroot that shows none.
        numa_node: The NUMA node of those CPUs. None if they span several nodes, if the node is
            unknown, or if the rank could not be given cores of its own.
        threads: How many threads the rank should run: one for each CPU of its share, or fewer
            under a CPU quota or a scheduler's grant.
        applied: Whether bind() set the affinity to `cpus`. The thread pools are sized even
            when the affinity is left unchanged.
        reason: Sentences for a log that explain the choice.

    Example:
        >>> import hwcfg
        >>> binding = hwcfg.bind(apply=False)
        >>> binding.applied, 1 <= binding.threads <= len(binding.cpus)
        (False, True)
    """

    __module__ = "hwcfg"

    cpus: tuple[int, ...]
    numa_node: int | None
    threads: int
    applied: bool
    reason: str


def bind(
    *,
    apply: bool = True,
    local_rank: int | None = None,
    local_world_size: int | None = None,
    sysroot: str | os.PathLike[str] | None = None,
) -> Binding:
    """Pins this rank to its own cores on its GPU's NUMA node, and sizes the thread pools to match.

    Call it first in every rank, before data loaders start. The ranks get disjoint cores without
    communicating, and a second call gives the same result. It keeps a launcher's own pinning and
    any thread count that the user set. It imports neither torch nor NumPy, and does not start CUDA.

    Args:
        apply: If False, only compute the result and change nothing.
        local_rank: This process's number among the node's ranks; by default the launcher's.
        local_world_size: How many ranks the node has; by default the launcher's count.
        sysroot: A folder with another Linux machine's proc/ and sys/, or a file from
            `hwcfg capture`, on which to simulate this rank and its GPU masks. Nothing is applied.

    Returns:
        The CPUs, the thread count and the reason. An unusual machine never causes an error.

    Raises:
        TypeError: An argument is of the wrong type.
        ValueError: `local_rank` is not below `local_world_size`, `sysroot` is absent or holds
            something else, or a launcher's variable is malformed.

    Example:
        >>> import hwcfg
        >>> binding = hwcfg.bind(apply=False, local_rank=1, local_world_size=2)
        >>> log_line = f"CPUs {binding.cpus}, {binding.threads} threads. {binding.reason}"
    """
    if not isinstance(apply, bool):
        raise TypeError(f"apply must be True or False, not {type(apply).__name__}")
    root = None
    if sysroot is not None:
        with no_fork:
            from hwcfg._machine.sysroot import resolve
        root = resolve(sysroot)
    gpus = _find_gpus(root)
    with no_fork, _bind_lock:
        affinity, quota, locations = _core.cpu_layout(root)
        cpu = _core.Cpu(affinity=affinity, quota=quota, logical=len(locations))
        earlier = share.active_binding(affinity) if root is None else None
        launched = share.this_rank(gpus.visible_count or None)
        rank = _with_arguments(
            _with_earlier_arguments(launched, earlier), local_rank, local_world_size
        )
        ranks = rank.local_world_size or 1
        allowed = share.allowance(cpu, launched, ranks, earlier, root)

        claims = None
        if gpus.usable and ranks <= allowed.pool:
            from hwcfg._runtime import gpu_locality

            claims = gpu_locality.numa_claims(rank, ranks, gpus.usable, gpus.listed, root)
        choice = choose(allowed, group_into_cores(locations, allowed.cpus), rank, claims)
        user_variables = thread_pools.set_by_user(choice.threads)
        if root is not None or not apply:
            return _make_binding(choice, allowed, user_variables, applied=False)

        pools = thread_pools.ThreadPools(
            _default_pool_sizes(locations, allowed.cpus), choice.threads
        )
        choice = _apply_affinity(choice, allowed, ranks, affinity)
        share.SavedBinding(
            rank_key=share.rank_key(launched),
            local_rank=-1 if rank.local_rank is None else rank.local_rank,
            ranks=rank.local_world_size or -1,
            pool=allowed.pool,
            threads=choice.threads,
            original_cpus=allowed.cpus,
            cpus=choice.cpus,
            variables=pools.variables,
        ).save()
        pools.resize(choice.threads)
    if not earlier and choice.cpus != allowed.cpus:
        _warn_if_openmp_is_loaded()
    return _make_binding(choice, allowed, user_variables, applied=choice.sets_affinity)


class _NodeGpus(Record):
    """What bind() needs to know about the node's GPUs.

    Attributes:
        usable: The GPUs that launch() assigns to ranks.
        visible_count: How many GPUs this process sees, including unusable ones.
        listed: The PCI address and NUMA node of every GPU that the driver lists, even hidden ones.
    """

    usable: "tuple[Gpu, ...]" = ()
    visible_count: int = 0
    listed: tuple[tuple[str | None, int | None], ...] = ()


def _find_gpus(root: object) -> _NodeGpus:
    if root is not None:
        with no_fork:
            from hwcfg._gpu.survey import replay
        visible = replay(root, masks=True)
        listed = tuple((gpu.pci_bus_id, gpu.numa_node) for gpu in replay(root))
        return _NodeGpus(usable=visible, visible_count=len(visible), listed=listed)
    with no_fork:
        if not _core.gpu_vendors():  # so that a cold start with no GPU imports nothing of _gpu
            return _NodeGpus()
        from hwcfg._gpu.survey import Survey

        survey = Survey()
    if not (survey.vendor and survey.vendor.supports_ranks):
        return _NodeGpus()
    listed = tuple((entry["pci_bus_id"], entry["numa_node"]) for entry in survey.vendor.entries)
    return _NodeGpus(usable=survey.usable, visible_count=len(survey.gpus), listed=listed)


def _with_earlier_arguments(rank: Rank, earlier: share.SavedBinding | None) -> Rank:
    """Reuses the local rank and size of an earlier call by this rank, as in a worker process."""
    if (
        earlier
        and earlier.rank_key == share.rank_key(rank)
        and earlier.ranks > earlier.local_rank >= 0
    ):
        return rank._replace(local_rank=earlier.local_rank, local_world_size=earlier.ranks)
    return rank


def _with_arguments(rank: Rank, local_rank: int | None, ranks: int | None) -> Rank:
    if local_rank is None and ranks is None:
        return rank
    from hwcfg._base.arguments import whole_number

    if local_rank is not None:
        rank = rank._replace(local_rank=whole_number("local_rank", local_rank, minimum=0))
    if ranks is not None:
        ranks = whole_number("local_world_size", ranks, minimum=1)
        rank = rank._replace(local_world_size=ranks)
    if rank.local_world_size and (rank.local_rank or 0) >= rank.local_world_size:
        raise ValueError(
            f"local_rank is {rank.local_rank}, and must be less than local_world_size, which is "
            f"{rank.local_world_size}"
        )
    return rank


def _default_pool_sizes(locations: "list[Location]", allowed: tuple[int, ...]) -> set[int]:
    """Returns the pool sizes that libraries default to: counts of all or allowed CPUs or cores."""
    cores = {core: efficiency for _, _, _, core, efficiency in locations}
    fast_cores = len(cores) - sum(cores.values())
    allowed_cores = len(group_into_cores(locations, allowed))
    return {len(locations), len(cores), fast_cores, len(allowed), allowed_cores}


def _apply_affinity(
    choice: CpuChoice, allowed: share.Allowance, ranks: int, affinity: tuple[int, ...]
) -> CpuChoice:
    """Sets the affinity and returns `choice`, or a fallback if the operating system refuses."""
    # Even an affinity that is to be kept must be restored if an earlier call narrowed it.
    if not choice.sets_affinity and choice.cpus == affinity:
        return choice
    moved = _core.bind_process(choice.cpus)
    if moved:
        return choice
    cause = "cannot pin this process" if moved is None else "refused to pin this process"
    return keep_affinity(allowed, ranks, f"the operating system {cause}")._replace(cpus=affinity)


def _warn_if_openmp_is_loaded() -> None:
    if share.openmp_pins_threads() and "torch" in sys.modules:
        with no_fork:
            import warnings

        warnings.warn(
            "OpenMP is set to pin its threads (OMP_PROC_BIND or the like) and chose their CPUs "
            "when torch was imported, so they may leave this rank's. Call hwcfg.bind() before "
            "importing torch, or unset the variable.",
            RuntimeWarning,
            stacklevel=3,
        )


def _make_binding(
    choice: CpuChoice, allowed: share.Allowance, user_variables: list[str], *, applied: bool
) -> Binding:
    sentences = [choice.reason]
    if allowed.budget and allowed.budget < allowed.pool:
        cpus = "1 CPU" if allowed.budget == 1 else f"{round(allowed.budget, 2):g} CPUs"
        sentences.append(f"A quota or the scheduler grants this node's ranks {cpus} in total.")
    if user_variables:
        sentences.append(f"The user's setting of {' and '.join(user_variables)} is kept.")
    return Binding(
        cpus=choice.cpus,
        numa_node=choice.numa_node,
        threads=choice.threads,
        applied=applied,
        reason=" ".join(sentences),
    )
