"""Reads the rank of a Flux task. Flux can run inside any other launcher, and any inside Flux."""

from hwcfg._machine import ancestors
from hwcfg._machine.rank import Rank, env_int, env_text, read_rank_and_size

# Each of these is set by exactly one other launcher. The launchers that usually run inside Flux
# come first.
_OTHER_LAUNCHER_VARIABLES = (
    *("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "MPI_LOCALRANKID", "JSM_NAMESPACE_RANK"),
    *("SLURM_PROCID", "PALS_RANKID"),
)


def _read_task() -> Rank | None:
    """Returns this process's Flux task, or None if it is not one.

    Flux has no variable for the local world size, which usually cannot be derived either: nodes can
    run different numbers of tasks, and Flux can assign ranks to them in any order.
    """
    rank, size = read_rank_and_size("FLUX_TASK_RANK", "FLUX_JOB_SIZE")
    if rank is None:
        return None  # the shell of `flux batch`, `flux alloc` or `flux start`
    nodes = env_int("FLUX_JOB_NNODES", 1)
    one_task_per_node = size is not None and nodes == size
    return Rank(
        launcher="flux",
        rank=rank,
        local_rank=env_int("FLUX_TASK_LOCAL_ID"),
        world_size=size,
        local_world_size=size if nodes == 1 else 1 if one_task_per_node else None,
        node=0 if nodes == 1 else rank if one_task_per_node else None,
    )


def _ran_inside_flux(other: Rank, flux: Rank | None) -> bool:
    """Whether the launcher of `other` ran inside Flux.

    Otherwise that launcher started Flux, or Flux itself set the variables that `other` came from.
    """
    variable = next(filter(env_text, _OTHER_LAUNCHER_VARIABLES), None)
    if variable is None and flux:
        return False  # Flux sets PMI's and PMIx's variables itself
    variable = variable or ("PMI_RANK" if env_text("PMI_RANK") else "PMIX_RANK")
    flux_variable = "FLUX_JOB_ID" if flux else "FLUX_URI"
    if later := ancestors.variable_set_last(flux_variable, variable):
        return later == variable
    if flux:
        return flux.world_size == 1 and other.launcher == "mpi" and (other.world_size or 1) > 1
    return other.rank is not None


def innermost_task(other: Rank | None) -> Rank | None:
    """Chooses between the Flux task and `other`, which another launcher's variables describe."""
    flux = _read_task()
    return other if other and _ran_inside_flux(other, flux) else flux
