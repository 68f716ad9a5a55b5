import sys

import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, OpenMP's threads spin for one another."""
    torch = sys.modules["torch"]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
