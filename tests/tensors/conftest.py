"""Fixtures for the tests of hwcfg.device.

The tests in contract/ run on a real GPU, and also on the simulated CUDA Runtime. Those in hostile/
need the simulator, to inject faults and count calls. test_simulated.py runs both folders on the
simulator, in a child process.
"""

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
    """A folder on a real disk, for direct I/O. The default temporary folder may be a tmpfs."""
    (REPOSITORY / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=REPOSITORY / "build") as folder:
        yield Path(folder)


@pytest.fixture(autouse=True)
def simulator():
    """The simulator, if it is in use. Fails a test that leaks GPU memory or misuses CUDA."""
    controls = Simulator() if SIMULATED else None
    if controls:
        gc.freeze()  # otherwise check_clean would scan all of torch's objects after every test
    yield controls
    if controls:
        controls.limit_memory(-1)
        controls.check_clean()
