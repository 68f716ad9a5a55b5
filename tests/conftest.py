import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import hwcfg
from support import REPOSITORY
from support.guest import in_guest

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Prefixes of variables that a launcher or a user's shell may have set. Tests must not inherit them.
JOB_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "NODE_RANK", "CROSS_", "MASTER_", "TORCHELASTIC_"),
    *("SLURM_", "OMPI_", "PMI", "MPI_LOCAL", "MV2_", "PALS_", "SM_", "ACCELERATE_TORCH_DEVICE"),
    *("FLUX_", "JSM_", "LSB_", "PBS_", "NCPUS", "NSLOTS", "NHOSTS", "PE_HOSTFILE", "JOB_ID"),
    "HWCFG_BINDING",
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")
    if item.get_closest_marker("guest") and not in_guest():
        pytest.skip("runs only under scripts/kernel_check.sh")
    if item.get_closest_marker("gpu") and not any(g.vendor == "nvidia" for g in hwcfg.gpus()):
        pytest.skip("needs a real NVIDIA GPU")
    if item.get_closest_marker("busy_fork") and "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("GCC's ASan can leave its own allocator locked in a forked child")


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(JOB_VARIABLES):
            monkeypatch.delenv(name)


def pytest_configure():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = (
        "1"  # TRL would report each of its trainers to the Hub.
    )


@pytest.fixture(scope="session")
def machines():
    """Returns the folder of public dumps of real machines.

    The dumps have their own licenses, so they are not in this repository.
    """
    folder = Path(os.environ.get("MACHINE_DUMPS", REPOSITORY.parent / "shared" / "machines"))
    if not folder.is_dir():
        pytest.skip(f"no dumps of real machines in {folder}; MACHINE_DUMPS names their folder")
    return folder
