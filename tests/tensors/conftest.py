"""`contract` runs on a real GPU, and `contract` and `hostile` in test_simulated.py's child."""

import gc
import os
import tempfile
from pathlib import Path

import pytest

from support import REPOSITORY
from support.cuda import Simulator

SIMULATED = "SIM_GPUS" in os.environ
collect_ignore = [] if SIMULATED else ["hostile"]


@pytest.fixture(scope="session")
def on_disk():
    """A folder for direct reads. The usual temporary one may be in memory."""
    (REPOSITORY / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=REPOSITORY / "build") as folder:
        yield Path(folder)


@pytest.fixture(autouse=True)
def simulator():
    """Each test must leave no memory behind and must have broken no rule of CUDA's."""
    controls = Simulator() if SIMULATED else None
    if controls:
        gc.freeze()  # or check_clean would go through all of torch's objects after every test
    yield controls
    if controls:
        controls.limit_memory(-1)
        controls.check_clean()
