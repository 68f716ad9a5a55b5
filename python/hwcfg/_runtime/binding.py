"""Puts a rank on its own cores, beside its GPU, and sizes its thread pools to them."""

import _thread
import os
import sys

from hwcfg import _core
from hwcfg._core import Record, no_fork
from hwcfg._machine import facts, share
from hwcfg._machine.rank import Rank
from hwcfg._runtime import thread_pools
from hwcfg._runtime.cpu_choice import Choice, choose, stay, whole_cores

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.records import Gpu
    from hwcfg._runtime.cpu_choice import Location

# Another thread must not see the new affinity before the record of what it replaced.
_one_at_a_time = _thread.RLock()


class Binding(Record):
    """Where bind() put this rank, or would put it.

    Attributes:
        cpus: The CPUs that the rank runs on, sorted. Empty only for a sysroot that shows none.
        numa_node: The NUMA node that holds them all. None where they span several, where it is
            unknown, and where the rank could not be given cores of its own.
        threads: How many threads it should keep busy: one for each CPU of its share, or fewer
            under a quota or a scheduler's grant.
        applied: Whether bind() set the affinity to `cpus`. Where the affinity stays as it was,
            this is false and the thread pools are sized all the same.
        reason: Why these CPUs and threads, in sentences for a log.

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
    """Moves this rank to its own cores on its GPU's NUMA node, and sizes the thread pools to them.

    Call it first in every rank, before data loaders start. The ranks agree without talking, and a
    second call gives the same answer. A launcher's own pinning stays, and so does a thread count
    that the user set. It imports neither torch nor NumPy, and does not start CUDA.

    Args:
        apply: False only works out the answer, and changes nothing.
        local_rank: This process's number among the node's ranks; by default the launcher's.
        local_world_size: How many ranks the node has; by default the launcher's count.
        sysroot: A folder with another Linux machine's proc/ and sys/, or a file from
            `hwcfg capture`, on which to try this process's ranks and masks. It never applies.

    Returns:
        The CPUs, the thread count and the reason. A machine's oddity is a reason, not an error.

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
    with no_fork:
        root, _ = facts.sources(sysroot, None)
    gpus = _gpus(root)
    with no_fork, _one_at_a_time:
        affinity, quota, locations = _core.cpu_layout(root)
        cpu = _core.Cpu(
            affinity=affinity, quota=quota, logical=len(locations), features=frozenset(), caches=()
        )
        earlier = share.binding_in_force(affinity) if root is None else None
        launched = share.this_rank(gpus.visible or None)
        rank = _with_arguments(_as_before(launched, earlier), local_rank, local_world_size)
        ranks = rank.local_world_size or 1
        allowed = share.allowance(cpu, launched, ranks, earlier, root)

        claims = None
        if gpus.usable and ranks <= allowed.pool:
            from hwcfg._runtime import gpu_locality

            claims = gpu_locality.claims(rank, ranks, gpus.usable, gpus.listed, root)
        choice = choose(allowed, whole_cores(locations, allowed.cpus), rank, claims)
        kept = thread_pools.set_by_user(choice.threads)
        if root is not None or not apply:
            return _worded(choice, allowed, kept, applied=False)

        pools = thread_pools.Pools(_natural_pool_sizes(locations, allowed.cpus), choice.threads)
        choice = _move(choice, allowed, ranks, affinity)
        share.Bound(
            identity=share.identity(launched),
            local_rank=-1 if rank.local_rank is None else rank.local_rank,
            ranks=rank.local_world_size or -1,
            pool=allowed.pool,
            threads=choice.threads,
            before=allowed.cpus,
            cpus=choice.cpus,
            variables=pools.variables,
        ).save()
        pools.resize(choice.threads)
    if not earlier and choice.cpus != allowed.cpus:
        _warn_of_openmp()
    return _worded(choice, allowed, kept, applied=choice.moves)


class _Gpus(Record):
    """The GPUs that launch() hands out, how many are visible, and where all listed ones are."""

    usable: "tuple[Gpu, ...]" = ()
    visible: int = 0
    listed: tuple[tuple[str | None, int | None], ...] = ()


def _gpus(root: object) -> _Gpus:
    if root is not None:
        with no_fork:
            from hwcfg._gpu.survey import replay
        visible = replay(root, masks=True)
        listed = tuple((gpu.pci_bus_id, gpu.numa_node) for gpu in replay(root))
        return _Gpus(usable=visible, visible=len(visible), listed=listed)
    with no_fork:
        if not _core.gpu_vendors():  # so that a cold start with no GPU imports nothing of _gpu
            return _Gpus()
        from hwcfg._gpu.survey import Survey

        survey = Survey()
    if not (survey.vendor and survey.vendor.supports_ranks):
        return _Gpus()
    listed = tuple((entry["pci_bus_id"], entry["numa_node"]) for entry in survey.vendor.entries)
    return _Gpus(usable=survey.usable, visible=len(survey.gpus), listed=listed)


def _as_before(rank: Rank, earlier: share.Bound | None) -> Rank:
    """The ranks that an earlier call was given hold for later ones, as in a worker."""
    if (
        earlier
        and earlier.identity == share.identity(rank)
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


def _natural_pool_sizes(locations: "list[Location]", allowed: tuple[int, ...]) -> set[int]:
    """The sizes that a library picks by itself: the CPUs or cores that exist or are allowed."""
    cores = {core: efficiency for _, _, _, core, efficiency in locations}
    fast_cores = len(cores) - sum(cores.values())
    allowed_cores = len(whole_cores(locations, allowed))
    return {len(locations), len(cores), fast_cores, len(allowed), allowed_cores}


def _move(
    choice: Choice, allowed: share.Allowance, ranks: int, affinity: tuple[int, ...]
) -> Choice:
    """Sets the affinity, and returns the choice as it turned out."""
    # One that is to stay may have been narrowed by an earlier call, for other ranks.
    if not choice.moves and choice.cpus == affinity:
        return choice
    moved = _core.bind_process(choice.cpus)
    if moved:
        return choice
    cause = "cannot pin this process" if moved is None else "refused to pin this process"
    return stay(allowed, ranks, f"the operating system {cause}")._replace(cpus=affinity)


def _warn_of_openmp() -> None:
    if share.openmp_pins() and "torch" in sys.modules:
        with no_fork:
            import warnings

        warnings.warn(
            "OpenMP is set to pin its threads (OMP_PROC_BIND or the like) and chose their CPUs "
            "when torch was imported, so they may leave this rank's. Call hwcfg.bind() before "
            "importing torch, or unset the variable.",
            RuntimeWarning,
            stacklevel=3,
        )


def _worded(choice: Choice, allowed: share.Allowance, kept: list[str], *, applied: bool) -> Binding:
    sentences = [choice.reason]
    if allowed.budget and allowed.budget < allowed.pool:
        cpus = f"{round(allowed.budget, 2):g} CPU{'s' * (allowed.budget != 1)}"
        sentences.append(f"A quota or the scheduler grants this node's ranks {cpus} in all.")
    if kept:
        sentences.append(f"The user's {' and '.join(kept)} stay{'s' * (len(kept) == 1)}.")
    return Binding(
        cpus=choice.cpus,
        numa_node=choice.numa_node,
        threads=choice.threads,
        applied=applied,
        reason=" ".join(sentences),
    )
