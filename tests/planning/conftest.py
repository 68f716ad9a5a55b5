import os
import sys
from unittest import mock

import pytest


@pytest.fixture
def one_thread_and_no_lasting_state():
    """For tests that run torch and Trainer in this process."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, OpenMP's threads spin for one another
    with mock.patch.dict(os.environ):
        yield
    torch.set_num_threads(threads)
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
