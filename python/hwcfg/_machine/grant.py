"""Reads how many CPUs a batch scheduler granted its job on this node.

Many sites do not enforce the grant with a cpuset, so the scheduler's variables are the only source.
"""

import os

from hwcfg._machine import ancestors, slots
from hwcfg._machine.rank import env_count, env_text


def _pbs_cpus() -> int:
    """Returns a lower bound on the job's CPUs, because PBS may kill a job that uses too many.

    PBS Pro's NCPUS is the first chunk's ncpus, or its ompthreads if the job gives that. The node
    file has one line per MPI process (mpiprocs) under PBS Pro, and one per CPU under Torque.
    """
    ncpus, per_node = env_count("NCPUS"), env_count("PBS_NUM_PPN")
    if not (ncpus or per_node):
        return 0
    lines = slots.on_this_host(slots.from_file("PBS_NODEFILE"))
    if not ncpus:
        return lines or per_node
    # If NCPUS is below the number of processes, it must count CPUs per process or per chunk.
    return max(ncpus * lines if ncpus < lines else ncpus, per_node)


def _grid_engine_cpus() -> int:
    """NSLOTS is the total over all hosts, so it is split evenly if the host file is missing."""
    total, hosts = env_count("NSLOTS"), env_count("NHOSTS")
    if not total or hosts == 1:
        return total
    return slots.on_this_host(slots.from_file("PE_HOSTFILE")) or total // (hosts or 1)


def _lsf_cpus() -> int:
    """Returns 0 if LSF pinned the job, because a slot can then consist of several cores."""
    return 0 if env_text("LSB_BIND_CPU_LIST") else slots.on_this_host(slots.from_lsf())


def _has_own_cpuset(job: str) -> bool:
    """Schedulers name a job's cpuset after its number, as in /pbs_jobs.service/jobid/7.server."""
    path = os.fsdecode(ancestors.read_proc_file(os.getpid(), "cpuset") or b"")
    return job.partition(".")[0] in path.replace("/", " ").replace(".", " ").split()


def cpus_on_this_node(*, live: bool) -> int:
    """Returns the number of CPUs that PBS, LSF or Grid Engine granted, or 0 if there is no grant.

    A scheduler's variables count only if its job id is set too; otherwise a user may have set them.
    On the running machine (`live`), a job with its own cpuset gives 0, as the cpuset is exact.
    """
    readers = {"PBS_JOBID": _pbs_cpus, "LSB_JOBID": _lsf_cpus, "JOB_ID": _grid_engine_cpus}
    for job, read in readers.items():
        if env_text(job) and (granted := read()):
            return 0 if live and _has_own_cpuset(env_text(job)) else granted
    return 0


def pbs_threads() -> int:
    """Returns the OMP_NUM_THREADS that PBS Pro sets for a job with one process here, or 0."""
    one_process = env_text("PBS_JOBID") and slots.on_this_host(slots.from_file("PBS_NODEFILE")) <= 1
    return env_count("NCPUS") if one_process else 0
