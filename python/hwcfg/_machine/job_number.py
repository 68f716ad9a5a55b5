"""Derives a number that is equal on all ranks of a job and differs between jobs on a node.

rendezvous.py turns it into MASTER_PORT. The best source is the TCP port on which the job's launcher
listens, because the kernel gives a port to only one program at a time.
"""

import os
import re
import zlib

from hwcfg import _core
from hwcfg._machine import ancestors
from hwcfg._machine.launcher import Rank, env_int, env_text

# rendezvous.py has just over 119 * 119 ports, so 119 consecutive Slurm jobs with 119 consecutive
# steps each never collide.
_STEPS_PER_JOB = 119
_MPI_RANK = re.compile(rb"(?:^|\0)(?:(?:OMPI|MV2)_COMM_WORLD_RANK|PMIX?_RANK|PMI_ID|PALS_RANKID)=")


def _hash_of_variable(variable: str) -> int | None:
    return zlib.crc32(os.fsencode(name)) if (name := env_text(variable)) else None


def _slurm_number() -> int | None:
    job = env_int("SLURM_JOB_ID") or env_int("SLURM_JOBID")
    step = env_int("SLURM_STEP_ID") or env_int("SLURM_STEPID") or 0
    return job and job * _STEPS_PER_JOB + step


def _flux_number() -> int | None:
    """Ignores the job id's prefix, which is U+0192 in a UTF-8 locale and a plain f in others."""
    name = env_text("FLUX_JOB_ID").encode("ascii", "ignore").lstrip(b"f")
    return zlib.crc32(name) if name else None


def _jsrun_number() -> int | None:
    """Includes the PMIx namespace, which is all that differs between the steps of one job."""
    names = [*map(env_text, ("LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE"))]
    return zlib.crc32(os.fsencode(" ".join(names))) if any(names) else None


def _open_mpi_number(one_node: bool) -> int | None:
    """Uses the PMIx server's port on one node. Across nodes, only the job's name is the same."""
    server = re.search(r":([0-9]{1,5})$", env_text("PMIX_SERVER_URI2"))
    if not (one_node and server):
        return _hash_of_variable("PMIX_NAMESPACE")
    # A server that runs several jobs appends @1, @2 and so on to their names.
    job_count = re.search(r"@([0-9]{1,9})$", env_text("PMIX_NAMESPACE"))
    return int(server[1]) + (int(job_count[1]) - 1 if job_count else 0)


def _mpich_port() -> int | None:
    """MPICH sets no job id, but each node's proxy has mpiexec's port on its command line."""
    option = re.compile(rb"hydra_pmi_proxy\0--control-port\0[^\0]*:([0-9]{1,5})\0")
    for pid in ancestors.pids():
        if match := option.search(ancestors.read_proc_file(pid, "cmdline") or b""):
            return int(match[1])
    return None


def _launcher_pid() -> int | None:
    """Returns the process that started this node's ranks: the nearest ancestor with no rank."""
    for pid in ancestors.pids():
        variables = ancestors.read_proc_file(pid, "environ")
        if variables is None:
            return None
        if not _MPI_RANK.search(variables):
            return pid
    return None


def under_mpich() -> bool:
    """Whether this rank was started by Hydra, MPICH's launcher, and can connect to its proxy."""
    return bool(env_text("MPI_LOCALRANKID") and (env_text("PMI_FD") or env_text("PMI_PORT")))


def _mpi_number(one_node: bool) -> int | None:
    if env_text("OMPI_COMM_WORLD_RANK"):
        return _open_mpi_number(one_node)
    if env_text("MV2_COMM_WORLD_RANK") and env_text("MPIRUN_ID"):
        return env_int("MPIRUN_ID")
    if env_text("MPI_LOCALRANKID"):
        return _hash_of_variable("I_MPI_HYDRA_UUID") or _mpich_port()
    return _hash_of_variable("PALS_APID") or _hash_of_variable("PMIX_NAMESPACE")


def _process_number() -> int:
    """Includes the PID namespace, as containers on the host's network can have equal PIDs."""
    namespace = _core.read_link(None, "proc/self/ns/pid") or b""
    return zlib.crc32(namespace) + os.getpid()


def job_number(rank: Rank, scheduler: str | None) -> int | None:
    """Returns None if nothing identifies the job. `scheduler` is what started each rank."""
    step = _slurm_number() if scheduler == "slurm" else None
    if rank.world_size == 1:  # one step can run several such jobs, as under `srun --pty bash`
        return _process_number() + (step or 0)
    if scheduler == "flux":
        return _flux_number()
    if scheduler == "jsrun":
        return _jsrun_number()
    if scheduler != "mpi":
        return step
    one_node = rank.world_size == rank.local_world_size
    return _mpi_number(one_node) or (_launcher_pid() if one_node and not under_mpich() else None)
