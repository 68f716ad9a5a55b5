"""Flux's tasks. Any launcher can start Flux, and Flux can run any other."""

from hwcfg._machine import ancestors
from hwcfg._machine.rank import Rank, number_in, rank_and_size, text_of

# A variable that only one other launcher gives its tasks, with the usual inner launchers first.
_OTHERS_VARIABLES = (
    *("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "MPI_LOCALRANKID", "JSM_NAMESPACE_RANK"),
    *("SLURM_PROCID", "PALS_RANKID"),
)


def _task() -> Rank | None:
    """Flux states no node's size. Its nodes can differ, and it can deal the ranks in any order."""
    rank, size = rank_and_size("FLUX_TASK_RANK", "FLUX_JOB_SIZE")
    if rank is None:
        return None  # the shell of `flux batch`, `flux alloc` or `flux start`
    nodes = number_in("FLUX_JOB_NNODES", 1)
    one_each = size is not None and nodes == size
    return Rank(
        launcher="flux",
        rank=rank,
        local_rank=number_in("FLUX_TASK_LOCAL_ID"),
        world_size=size,
        local_world_size=size if nodes == 1 else 1 if one_each else None,
        node=0 if nodes == 1 else rank if one_each else None,
    )


def _is_inner(other: Rank, flux: Rank | None) -> bool:
    """Whether another launcher ran inside Flux. If not, it started Flux, or Flux imitates it."""
    variable = next(filter(text_of, _OTHERS_VARIABLES), None)
    if variable is None and flux:
        return False  # Flux sets PMI's and PMIx's variables itself
    variable = variable or ("PMI_RANK" if text_of("PMI_RANK") else "PMIX_RANK")
    mark = "FLUX_JOB_ID" if flux else "FLUX_URI"
    if later := ancestors.set_later(mark, variable):
        return later == variable
    if flux:
        return flux.world_size == 1 and other.launcher == "mpi" and (other.world_size or 1) > 1
    return other.rank is not None


def task_or(other: Rank | None) -> Rank | None:
    """`other` is the task that the remaining variables describe."""
    flux = _task()
    return other if other and _is_inner(other, flux) else flux
