import sys

import pytest

from hwcfg._model.tracing import traced_model


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, OpenMP's threads waste time spinning while they wait for one another."""
    torch = sys.modules["torch"]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """A GPU build of torch would trace in a child process, which these tests could not observe."""
    monkeypatch.setattr(traced_model, "_would_start_cuda", lambda: False)
