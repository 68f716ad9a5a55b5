"""The environment variables that launchers set, and the files that describe a rank's limits."""

import json

import pytest

from support import REPOSITORY

# scripts/launcher_check.sh --record wrote this from the real launchers.
RECORDED = json.loads((REPOSITORY / "tests" / "gpus" / "launchers.json").read_text())

# The variables that each launcher gives the first of 8 ranks on one node.
TORCHRUN = {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 8}
TORCHRUN |= {"TORCHELASTIC_RUN_ID": "none"}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": 0 for name in ("RANK", "LOCAL_RANK")}
OPEN_MPI |= {f"OMPI_COMM_WORLD_{name}": 8 for name in ("SIZE", "LOCAL_SIZE")}
SLURM = {f"SLURM_{name}": 0 for name in ("STEP_ID", "PROCID", "LOCALID")}
SLURM |= {"SLURM_NTASKS": 8, "SLURM_TASKS_PER_NODE": 8}


def variables(text):
    """Parses "NAME=value NAME=value" into a dict."""
    return dict(pair.split("=") for pair in text.split())


def under(text, function, *arguments):
    """Calls `function` with the environment variables in `text` set, and returns its result."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables(text).items():
            patch.setenv(name, value)
        return function(*arguments)


def confined(*, affinity=None, cpuset=None, quota=None):
    """Returns a sysroot's files. `affinity` and `cpuset` are CPU lists, and `quota` is in CPUs."""
    return {
        "proc/self/cgroup": "0::/",
        "proc/self/status": f"Cpus_allowed_list:\t{affinity or cpuset or ''}",
        "sys/fs/cgroup/cpuset.cpus.effective": cpuset or "",
        "sys/fs/cgroup/cpu.max": f"{int(quota * 100000) if quota else 'max'} 100000",
    }
