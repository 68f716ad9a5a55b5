"""A number that all the ranks of a job arrive at, and that another job on their node does not.

The best such number is the TCP port on which the job's launcher listens, as the kernel gives a
port to only one program at a time.
"""

import os
import re
import zlib

from hwcfg import _core
from hwcfg._machine import ancestors
from hwcfg._machine.launcher import Rank, number_in, text_of

# With the ports that rendezvous.py has, 119 jobs in a row can each run 119 steps in a row.
_STEPS_PER_JOB = 119
_MPI_RANK = re.compile(rb"(?:^|\0)(?:(?:OMPI|MV2)_COMM_WORLD_RANK|PMIX?_RANK|PMI_ID|PALS_RANKID)=")


def _from_name(variable: str) -> int | None:
    return zlib.crc32(os.fsencode(name)) if (name := text_of(variable)) else None


def _slurm() -> int | None:
    job = number_in("SLURM_JOB_ID") or number_in("SLURM_JOBID")
    step = number_in("SLURM_STEP_ID") or number_in("SLURM_STEPID") or 0
    return job and job * _STEPS_PER_JOB + step


def _flux() -> int | None:
    """A job's id starts with a hooked f, or with a plain one where the locale is not UTF-8."""
    name = text_of("FLUX_JOB_ID").encode("ascii", "ignore").lstrip(b"f")
    return zlib.crc32(name) if name else None


def _jsrun() -> int | None:
    """The steps of a job differ only in PMIx's name for them."""
    names = [*map(text_of, ("LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE"))]
    return zlib.crc32(os.fsencode(" ".join(names))) if any(names) else None


def _open_mpi(one_node: bool) -> int | None:
    """Each node has a PMIx server of its own, so several nodes share only the job's name."""
    server = re.search(r":([0-9]{1,5})$", text_of("PMIX_SERVER_URI2"))
    if not (one_node and server):
        return _from_name("PMIX_NAMESPACE")
    # A server that stays up for several jobs counts them at the end of their names, from @1.
    turn = re.search(r"@([0-9]{1,9})$", text_of("PMIX_NAMESPACE"))
    return int(server[1]) + (int(turn[1]) - 1 if turn else 0)


def _mpich() -> int | None:
    """No variable names the job, but each node's proxy has mpiexec's port on its command line."""
    option = re.compile(rb"hydra_pmi_proxy\0--control-port\0[^\0]*:([0-9]{1,5})\0")
    found = (option.search(ancestors.file_of(pid, "cmdline") or b"") for pid in ancestors.upward())
    return next((int(match[1]) for match in found if match), None)


def _starter() -> int | None:
    """The process that started this node's ranks: the nearest ancestor that has no rank itself."""
    for pid in ancestors.upward():
        variables = ancestors.file_of(pid, "environ")
        if variables is None:
            return None
        if not _MPI_RANK.search(variables):
            return pid
    return None


def under_mpich() -> bool:
    """Whether the proxy of Hydra, which is MPICH's launcher, waits to hear from this rank."""
    return bool(text_of("MPI_LOCALRANKID") and (text_of("PMI_FD") or text_of("PMI_PORT")))


def _mpi(one_node: bool) -> int | None:
    if text_of("OMPI_COMM_WORLD_RANK"):
        return _open_mpi(one_node)
    if text_of("MV2_COMM_WORLD_RANK") and text_of("MPIRUN_ID"):
        return number_in("MPIRUN_ID")
    if text_of("MPI_LOCALRANKID"):
        return _from_name("I_MPI_HYDRA_UUID") or _mpich()
    return _from_name("PALS_APID") or _from_name("PMIX_NAMESPACE")


def _this_process() -> int:
    """Containers that share the host's network repeat each other's process numbers."""
    namespace = _core.read_link(None, "proc/self/ns/pid") or b""
    return zlib.crc32(namespace) + os.getpid()


def job_number(rank: Rank, scheduler: str | None) -> int | None:
    """None if nothing identifies the job. `scheduler` is the launcher that started each rank."""
    step = _slurm() if scheduler == "slurm" else None
    if rank.world_size == 1:  # several may run in one step, as under `srun --pty bash`
        return _this_process() + (step or 0)
    if scheduler == "flux":
        return _flux()
    if scheduler == "jsrun":
        return _jsrun()
    if scheduler != "mpi":
        return step
    one_node = rank.world_size == rank.local_world_size
    return _mpi(one_node) or (_starter() if one_node and not under_mpich() else None)
