"""Computes a rank's share of the CPUs, on which every count of threads or workers is based.

A narrow affinity may belong to this rank alone, or be shared by all ranks of the node. To
distinguish the two, the rule also needs the pool: the total number of CPUs that those ranks have.
"""

import os
import sys

from hwcfg import _core
from hwcfg._core import Record, no_fork
from hwcfg._machine.rank import (
    ALONE,
    Rank,
    env_count,
    env_text,
    has_scheduler_variables,
    has_torch_variables,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._machine.rank import Launcher

# bind() saves its result in this variable, because child processes inherit the affinity it set.
BINDING_VARIABLE = "HWCFG_BINDING"
_JOB_IDS = ("PBS_JOBID", "LSB_JOBID", "JOB_ID")  # the last is Grid Engine's


class Allowance(Record):
    """The CPUs that one rank, and all ranks of its node together, may use.

    Attributes:
        cpus: The CPUs that this rank may run on.
        pool: How many CPUs the node's ranks have in total; at least `len(cpus)`.
        budget: How many CPUs they may keep busy, under a quota or a scheduler's grant; else None.
        min_ranks: How many local ranks to assume if the launcher gives no local world size.
    """

    cpus: tuple[int, ...]
    pool: int
    budget: float | None = None
    min_ranks: int = 1

    @property
    def pinned(self) -> bool:
        """Whether a launcher chose these CPUs for this rank."""
        return len(self.cpus) < self.pool

    def share(self, ranks: int) -> int:
        """Returns how many CPUs each of `ranks` local ranks may keep busy."""
        ranks = ranks if ranks > 1 else self.min_ranks
        return self.threads_for(min(len(self.cpus), self.pool // ranks), ranks)

    def threads_for(self, own_cpus: int, ranks: int) -> int:
        """Returns how many of its `own_cpus` a rank may keep busy within the node's budget."""
        return max(min(own_cpus, int(self.budget / ranks) if self.budget else own_cpus), 1)


class SavedBinding(Record):
    """The result of the last bind() in this process or an ancestor.

    Attributes:
        rank_key: The caller's rank_key(). A child process with another key is a different rank.
        local_rank, ranks: The local rank and local world size that bind() used; -1 if unknown.
        pool, original_cpus: The Allowance's `pool` and `cpus` before the call.
        cpus, threads: The CPUs and the thread count that bind() chose.
        variables: The names of the environment variables that bind() set to `threads`.
    """

    rank_key: str
    local_rank: int
    ranks: int
    pool: int
    threads: int
    original_cpus: tuple[int, ...]
    cpus: tuple[int, ...]
    variables: tuple[str, ...]

    def save(self) -> None:
        masks = (f"{sum(1 << cpu for cpu in cpus):x}" for cpus in (self.original_cpus, self.cpus))
        fields = (self.rank_key, self.local_rank, self.ranks, self.pool, self.threads, *masks)
        os.environ[BINDING_VARIABLE] = ":".join((*map(str, fields), *self.variables))


def last_binding() -> SavedBinding | None:
    fields = os.environ.get(BINDING_VARIABLE, "").split(":")
    try:
        key, local_rank, ranks, pool, threads, original_cpus, cpus, *variables = fields
        return SavedBinding(
            rank_key=key,
            local_rank=int(local_rank),
            ranks=int(ranks),
            pool=int(pool),
            threads=max(int(threads), 1),
            original_cpus=_cpus_in_mask(original_cpus),
            cpus=_cpus_in_mask(cpus),
            variables=tuple(variables),
        )
    except ValueError:
        return None


def active_binding(affinity: tuple[int, ...]) -> SavedBinding | None:
    """Returns the last binding, unless the affinity has changed since, as on another node."""
    saved = last_binding()
    if not saved or affinity == saved.cpus:
        return saved
    # OpenMP pins this thread to one place, and its places are the CPUs that it found at startup.
    by_openmp = {*affinity} <= {*saved.cpus} or affinity == saved.original_cpus
    return saved if by_openmp and openmp_pins_threads() else None


def _cpus_in_mask(mask: str) -> tuple[int, ...]:
    return tuple(cpu for cpu, bit in enumerate(reversed(f"{int(mask, 16):b}")) if bit == "1")


def this_rank(gpu_count: int | None = None) -> Rank:
    """Calls launcher.this_rank(), but does not import that module if there is no launcher."""
    if not (has_torch_variables() or has_scheduler_variables()):
        return ALONE
    with no_fork:
        from hwcfg._machine import launcher

    return launcher.this_rank(gpu_count)


def _scheduler_task() -> Rank | None:
    if not has_scheduler_variables():
        return None
    with no_fork:
        from hwcfg._machine import launcher

    return launcher.scheduler()


def rank_key(rank: Rank) -> str:
    """Returns a text that is equal for a rank and its workers, and differs between ranks."""
    return f"{rank.launcher},{rank.local_rank},{rank.world_size}"


def openmp_pins_threads() -> bool:
    """Whether an OpenMP runtime pins the thread that loads it, and those that it starts."""
    if policy := os.environ.get("OMP_PROC_BIND", "").strip():
        return policy.lower() != "false"
    intel = os.environ.get("KMP_AFFINITY", "")
    by_intel = any(word in intel for word in ("compact", "scatter", "balanced", "explicit"))
    return by_intel or any(map(os.environ.get, ("OMP_PLACES", "GOMP_CPU_AFFINITY")))


def under_torchrun() -> bool:
    """Whether the launcher is torchrun itself, and not another that sets the same variables."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def scheduler_of(rank: Rank) -> "Launcher | None":
    """Returns the scheduler's name if it started each rank, even if a script exported RANK."""
    return _direct_launcher(rank, _scheduler_task())


def _direct_launcher(rank: Rank, task: Rank | None) -> "Launcher | None":
    started_each = task and task.world_size == rank.world_size and not under_torchrun()
    return task.launcher if task and started_each else None


def _slurm_grant(task: Rank | None, ranks: int) -> int:
    """Returns the CPUs that srun's tasks on this node requested, or 0. Sites may not enforce it."""
    if not task or task.launcher != "slurm":
        return 0
    return env_count("SLURM_CPUS_PER_TASK") * (task.local_world_size or ranks)


def _batch_grant(cpu: _core.Cpu, task: Rank | None, root: object) -> int:
    """Returns how many CPUs a batch job has on this node, or 0 if a cpuset defines them exactly."""
    # jsrun makes one cpuset per resource set, so a cpuset does not cover the job's whole grant.
    by_jsrun = task is not None and task.launcher == "jsrun"
    if env_text("SLURM_JOB_ID"):  # checked first, as Slurm's wrappers imitate PBS's variables
        granted = 0 if task else env_count("SLURM_CPUS_ON_NODE")
    elif any(map(os.environ.get, _JOB_IDS)):
        with no_fork:
            from hwcfg._machine import grant

        granted = grant.cpus_on_this_node(live=root is None and not by_jsrun)
    else:
        granted = 0
    if not granted or by_jsrun:
        return granted
    # A container hides the cpuset's name, so judge by size: a cpuset with more than 7/8 of the
    # machine only reserves some CPUs for the system, and is not the job's own.
    return 0 if 0 < len(_core.cpuset(root) or ()) <= (cpu.logical or 0) * 7 // 8 else granted


def _min_ranks(rank: Rank, scheduler: str | None) -> int:
    """Returns the average ranks per node, rounded up, for Flux, which gives no local world size."""
    if rank.local_world_size or scheduler != "flux":
        return 1
    nodes = env_count("FLUX_JOB_NNODES")
    return -(-(rank.world_size or 1) // nodes) if nodes else 1


def _slurm_pool_size(own_cpus: int, granted: int) -> int:
    """Returns the pool's size according to srun's variables, or 0."""
    masks = {*os.environ.get("SLURM_CPU_BIND_LIST", "").split(",")}
    pool = env_count("SLURM_CPUS_ON_NODE") or granted
    return max(pool, own_cpus * len(masks)) if len(masks) > 1 else pool


def _launcher_cpu_count(leads_group: bool) -> int:
    """Returns how many CPUs the process that started this rank may run on, or 0.

    torchrun, srun and mpirun put each rank in its own process group (`leads_group`). The launcher
    is then the parent of the group's leader, even behind a wrapper script or a DataLoader worker.
    """
    if sys.platform != "linux":
        return 0
    try:
        parent = os.getppid()
        if leads_group and os.getpgrp() != os.getpid():
            leader = _core.read_file(None, f"proc/{os.getpgrp()}/stat") or b""
            parent = int(leader.rpartition(b")")[2].split()[1])
        # A parent outside this container has PID 0, which would mean this process.
        return len(os.sched_getaffinity(parent)) if parent else 0
    except (OSError, IndexError):
        return 0


def _pool_size(cpu: _core.Cpu, scheduler: str | None, granted: int, root: object) -> int:
    """Returns the pool's size, or 0. Each source is an upper bound, so the smallest wins."""
    if scheduler == "jsrun":  # it pins each resource set, whatever its own daemon's affinity is
        return cpu.logical or 0
    # Slurm can give each task a cpuset of its own, so its count overrides the cpuset's.
    by_slurm = _slurm_pool_size(len(cpu.affinity or ()), granted) if scheduler == "slurm" else 0
    bounds = [by_slurm or len(_core.cpuset(root) or ()), cpu.logical]
    if root is None and not by_slurm:
        bounds.append(_launcher_cpu_count(leads_group=bool(scheduler) or under_torchrun()))
    return min(filter(None, bounds), default=0)


def allowance(
    cpu: _core.Cpu, rank: Rank, ranks: int, saved: SavedBinding | None, root: object = None
) -> Allowance:
    """Returns the allowance of one of `ranks` local ranks, as it was before the `saved` binding."""
    cpus, task = saved.original_cpus if saved else cpu.affinity or (), _scheduler_task()
    scheduler, granted = _direct_launcher(rank, task), _slurm_grant(task, ranks)
    if rank.launcher in (None, "lightning") or (rank.local_world_size == 1 and ranks > 1):
        pool = 0  # the script starts these ranks itself, so they inherit one affinity
    elif saved:
        # If another rank called bind() and then started this launcher, the pool is its affinity.
        pool = saved.pool if saved.rank_key == rank_key(rank) else 0
    else:
        pool = _pool_size(cpu, scheduler, granted, root)
    limits = (cpu.quota, granted, _batch_grant(cpu, task, root))
    return Allowance(
        cpus=cpus,
        pool=max(pool, len(cpus)),
        budget=min(filter(None, limits), default=None),
        min_ranks=_min_ranks(rank, scheduler),
    )


def cpu_share(local_ranks: int | None = None) -> int:
    """Returns how many CPUs this rank may keep busy. `local_ranks` overrides the launcher's."""
    with no_fork:
        from hwcfg._machine import facts  # bind() does not need it, so its cold start skips it

    cpu, rank = facts.cpu(), this_rank()
    saved = active_binding(cpu.affinity or ())
    same_rank = saved and saved.rank_key == rank_key(rank)
    if saved and same_rank and local_ranks in (None, saved.ranks, rank.local_world_size):
        return saved.threads
    ranks = local_ranks or rank.local_world_size or 1
    return allowance(cpu, rank, ranks, saved).share(ranks)
