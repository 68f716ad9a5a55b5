"""A rank's share of the CPUs. Every count of threads or workers starts from here.

A narrow affinity alone does not say whether it is this rank's own or common to all of a node's
ranks. So the rule also needs the pool: how many CPUs those ranks have between them.
"""

import os
import sys

from hwcfg import _core
from hwcfg._core import Record, no_fork
from hwcfg._machine import facts
from hwcfg._machine.rank import ALONE, Rank, count_variable, in_a_task, text_of, under_torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._machine.rank import Launcher

# bind() leaves its work here, so that child processes, which inherit its affinity, know of it too.
BINDING_VARIABLE = "HWCFG_BINDING"
_JOB_IDS = ("PBS_JOBID", "LSB_JOBID", "JOB_ID")  # the last is Grid Engine's


class Allowance(Record):
    """What one rank and the others of its node may use.

    Attributes:
        cpus: The CPUs that this rank may run on.
        pool: How many CPUs the node's ranks have between them; never fewer than `cpus`.
        budget: How many CPUs they may keep busy, under a quota or a scheduler's grant; else None.
        least_ranks: How many ranks to allow for where the launcher does not count the node's.
    """

    cpus: tuple[int, ...]
    pool: int
    budget: float | None = None
    least_ranks: int = 1

    @property
    def pinned(self) -> bool:
        """Whether a launcher chose these CPUs for this rank."""
        return len(self.cpus) < self.pool

    def share(self, ranks: int) -> int:
        """How many CPUs each of `ranks` local ranks may keep busy."""
        ranks = ranks if ranks > 1 else self.least_ranks
        return self.threads_on(min(len(self.cpus), self.pool // ranks), ranks)

    def threads_on(self, own_cpus: int, ranks: int) -> int:
        """How many of the CPUs that it has to itself a rank may keep busy."""
        return max(min(own_cpus, int(self.budget / ranks) if self.budget else own_cpus), 1)


class Bound(Record):
    """What the last bind() did, in this process or an ancestor.

    Attributes:
        identity: identity() at the time. A child with another one is a rank of its own.
        local_rank, ranks: The ranks that it bound for; -1 where unknown.
        pool, before: The allowance's pool and CPUs before it.
        cpus, threads: Its answer.
        variables: The names of the variables that it set to `threads`.
    """

    identity: str
    local_rank: int
    ranks: int
    pool: int
    threads: int
    before: tuple[int, ...]
    cpus: tuple[int, ...]
    variables: tuple[str, ...]

    def save(self) -> None:
        masks = (f"{sum(1 << cpu for cpu in cpus):x}" for cpus in (self.before, self.cpus))
        fields = (self.identity, self.local_rank, self.ranks, self.pool, self.threads, *masks)
        os.environ[BINDING_VARIABLE] = ":".join((*map(str, fields), *self.variables))


def last_binding() -> Bound | None:
    try:
        who, local_rank, ranks, pool, threads, before, cpus, *variables = os.environ.get(
            BINDING_VARIABLE, ""
        ).split(":")
        return Bound(
            identity=who,
            local_rank=int(local_rank),
            ranks=int(ranks),
            pool=int(pool),
            threads=max(int(threads), 1),
            before=_cpus_of(before),
            cpus=_cpus_of(cpus),
            variables=tuple(variables),
        )
    except ValueError:
        return None


def binding_in_force(affinity: tuple[int, ...]) -> Bound | None:
    """The last binding, unless something else has set the affinity since, as on another node."""
    bound = last_binding()
    if not bound or affinity == bound.cpus:
        return bound
    # OpenMP narrows the affinity to one place, and tells of all that it found when it started.
    by_openmp = {*affinity} <= {*bound.cpus} or affinity == bound.before
    return bound if by_openmp and openmp_pins() else None


def _cpus_of(mask: str) -> tuple[int, ...]:
    return tuple(cpu for cpu, bit in enumerate(reversed(f"{int(mask, 16):b}")) if bit == "1")


def this_rank(gpu_count: int | None = None) -> Rank:
    """As in launcher.py, which bind() leaves out of the cold start of a lone process."""
    if not (under_torch() or in_a_task()):
        return ALONE
    with no_fork:
        from hwcfg._machine import launcher

    return launcher.this_rank(gpu_count)


def _task() -> Rank | None:
    if not in_a_task():
        return None
    with no_fork:
        from hwcfg._machine import launcher

    return launcher.scheduler()


def identity(rank: Rank) -> str:
    return f"{rank.launcher},{rank.local_rank},{rank.world_size}"


def openmp_pins() -> bool:
    """Whether an OpenMP runtime pins the thread that loads it, and those that it starts."""
    if policy := os.environ.get("OMP_PROC_BIND", "").strip():
        return policy.lower() != "false"
    intel = os.environ.get("KMP_AFFINITY", "")
    by_intel = any(word in intel for word in ("compact", "scatter", "balanced", "explicit"))
    return by_intel or any(map(os.environ.get, ("OMP_PLACES", "GOMP_CPU_AFFINITY")))


def under_torchrun() -> bool:
    """torchrun itself, and not one of the launchers that set the same variables."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def scheduler_of(rank: Rank) -> "Launcher | None":
    """The scheduler, if it started each rank itself, whatever variables a job script then set."""
    return _starter_of(rank, _task())


def _starter_of(rank: Rank, outer: Rank | None) -> "Launcher | None":
    started_each = outer and outer.world_size == rank.world_size and not under_torchrun()
    return outer.launcher if outer and started_each else None


def _slurm_grant(outer: Rank | None, ranks: int) -> int:
    """The CPUs that srun's tasks on this node asked for, or 0. Not every site enforces it."""
    if not outer or outer.launcher != "slurm":
        return 0
    return count_variable("SLURM_CPUS_PER_TASK") * (outer.local_world_size or ranks)


def _batch_grant(cpu: _core.Cpu, outer: Rank | None, root: object) -> int:
    """The CPUs that a batch job has on this node, or 0 if a cpuset says that more exactly."""
    by_jsrun = outer is not None and outer.launcher == "jsrun"  # a cpuset for each resource set
    if text_of("SLURM_JOB_ID"):  # this goes first, as Slurm's wrappers imitate PBS's variables
        granted = 0 if outer else count_variable("SLURM_CPUS_ON_NODE")
    elif any(map(os.environ.get, _JOB_IDS)):
        with no_fork:
            from hwcfg._machine import grant

        granted = grant.on_this_node(live=root is None and not by_jsrun)
    else:
        granted = 0
    if not granted or by_jsrun:
        return granted
    # A container hides the cpuset's name. One that only keeps a few CPUs back is not the job's.
    return 0 if 0 < len(_core.cpuset(root) or ()) <= (cpu.logical or 0) * 7 // 8 else granted


def _least_ranks(rank: Rank, scheduler: str | None) -> int:
    """Flux says only how many nodes its ranks have between them."""
    if rank.local_world_size or scheduler != "flux":
        return 1
    nodes = count_variable("FLUX_JOB_NNODES")
    return -(-(rank.world_size or 1) // nodes) if nodes else 1


def _slurm_pool(own_cpus: int, granted: int) -> int:
    """The pool by srun's variables, or 0."""
    masks = {*os.environ.get("SLURM_CPU_BIND_LIST", "").split(",")}
    pool = count_variable("SLURM_CPUS_ON_NODE") or granted
    return max(pool, own_cpus * len(masks)) if len(masks) > 1 else pool


def _launcher_cpus(leads_group: bool) -> int:
    """How many CPUs the process that started this rank may run on, or 0.

    torchrun, srun and mpirun give each rank a process group. That leads to the launcher past any
    wrapper script, and from a DataLoader worker.
    """
    if sys.platform != "linux":
        return 0
    try:
        parent = os.getppid()
        if leads_group and os.getpgrp() != os.getpid():
            leader = _core.read_file(None, f"proc/{os.getpgrp()}/stat") or b""
            parent = int(leader.rpartition(b")")[2].split()[1])
        # A parent outside this container has the number 0, which would mean this process.
        return len(os.sched_getaffinity(parent)) if parent else 0
    except (OSError, IndexError):
        return 0


def _pool(cpu: _core.Cpu, scheduler: str | None, granted: int, root: object) -> int:
    """The pool of a launcher's ranks, or 0. Each source is a bound, so the least one holds."""
    if scheduler == "jsrun":  # it confines each resource set, whatever its own daemon runs on
        return cpu.logical or 0
    # Slurm can give each task a cpuset of its own, so its count goes before the cpuset's.
    by_slurm = _slurm_pool(len(cpu.affinity or ()), granted) if scheduler == "slurm" else 0
    bounds = [by_slurm or len(_core.cpuset(root) or ()), cpu.logical]
    if root is None and not by_slurm:
        bounds.append(_launcher_cpus(leads_group=bool(scheduler) or under_torchrun()))
    return min(filter(None, bounds), default=0)


def allowance(
    cpu: _core.Cpu, rank: Rank, ranks: int, bound: Bound | None, root: object = None
) -> Allowance:
    """The allowance of one of `ranks` local ranks, as it was before the binding in force."""
    cpus, outer = bound.before if bound else cpu.affinity or (), _task()
    scheduler, granted = _starter_of(rank, outer), _slurm_grant(outer, ranks)
    if rank.launcher in (None, "lightning") or (rank.local_world_size == 1 and ranks > 1):
        pool = 0  # the script starts these ranks itself, so they inherit one affinity
    elif bound:
        # Ranks whose launcher was started by a bound process share what that process had.
        pool = bound.pool if bound.identity == identity(rank) else 0
    else:
        pool = _pool(cpu, scheduler, granted, root)
    limits = (cpu.quota, granted, _batch_grant(cpu, outer, root))
    return Allowance(
        cpus=cpus,
        pool=max(pool, len(cpus)),
        budget=min(filter(None, limits), default=None),
        least_ranks=_least_ranks(rank, scheduler),
    )


def cpu_share(local_ranks: int | None = None) -> int:
    """How many CPUs this rank may keep busy. `local_ranks` replaces the launcher's count."""
    cpu, rank = facts.cpu(), this_rank()
    bound = binding_in_force(cpu.affinity or ())
    same_rank = bound and bound.identity == identity(rank)
    if bound and same_rank and local_ranks in (None, bound.ranks, rank.local_world_size):
        return bound.threads
    ranks = local_ranks or rank.local_world_size or 1
    return allowance(cpu, rank, ranks, bound).share(ranks)
