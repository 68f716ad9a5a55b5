"""How many CPUs a batch scheduler granted its job on this node. Many sites set no cpuset for it."""

import os

from hwcfg._machine import ancestors, slots
from hwcfg._machine.rank import count_variable, text_of


def _pbs() -> int:
    """The least that the job can have, as PBS may end one that uses more.

    PBS Pro's NCPUS is the first chunk's ncpus, or its ompthreads if the job gives that. The node
    file has a line for each of its mpiprocs, and for each of Torque's CPUs.
    """
    ncpus, per_node = count_variable("NCPUS"), count_variable("PBS_NUM_PPN")
    if not (ncpus or per_node):
        return 0
    lines = slots.here(slots.in_file("PBS_NODEFILE"))
    if not ncpus:
        return lines or per_node
    # Fewer CPUs than processes can only be each process's, or each chunk's.
    return max(ncpus * lines if ncpus < lines else ncpus, per_node)


def _grid_engine() -> int:
    """NSLOTS counts all of the job's hosts, so without the host file each gets an equal part."""
    total, hosts = count_variable("NSLOTS"), count_variable("NHOSTS")
    if not total or hosts == 1:
        return total
    return slots.here(slots.in_file("PE_HOSTFILE")) or total // (hosts or 1)


def _lsf() -> int:
    """A slot with an affinity request can hold several cores, and LSF then pins the job to them."""
    return 0 if text_of("LSB_BIND_CPU_LIST") else slots.here(slots.of_lsf())


def _has_own_cpuset(job: str) -> bool:
    """Schedulers name a job's cpuset after its number, as in /pbs_jobs.service/jobid/7.server."""
    path = os.fsdecode(ancestors.file_of(os.getpid(), "cpuset") or b"")
    return job.partition(".")[0] in path.replace("/", " ").replace(".", " ").split()


def on_this_node(*, live: bool) -> int:
    """0 if no scheduler says, or if this `live` machine has a cpuset for the job, which is exact.

    Without its job's id, a scheduler's count is only a user's variable.
    """
    readers = {"PBS_JOBID": _pbs, "LSB_JOBID": _lsf, "JOB_ID": _grid_engine}
    for job, read in readers.items():
        if text_of(job) and (granted := read()):
            return 0 if live and _has_own_cpuset(text_of(job)) else granted
    return 0


def pbs_threads() -> int:
    """The OMP_NUM_THREADS that PBS Pro gave a job of one process on this node; else 0."""
    one_process = text_of("PBS_JOBID") and slots.here(slots.in_file("PBS_NODEFILE")) <= 1
    return count_variable("NCPUS") if one_process else 0
