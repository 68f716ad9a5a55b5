import os
import runpy
import sys
from unittest import mock

import pytest

import hwcfg
from hwcfg._cost import host_ram
from support import REPOSITORY


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Returns a function that fakes an installed version of a library.

    The fake comes first on sys.path. Its version can be read, but importing it fails.
    """

    def install(version, package="transformers"):
        (tmp_path / package).mkdir()
        source = f'"""A stand-in."""\n\n__version__ = "{version}"\n\nraise ImportError\n'
        (tmp_path / package / "__init__.py").write_text(source)
        monkeypatch.delitem(sys.modules, package, raising=False)
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture
def only_loading(monkeypatch):
    """Makes `host_bytes` count only loading, which the cost of saving would otherwise hide."""
    monkeypatch.setattr(host_ram, "_saving_bytes", lambda *_: 0)


@pytest.fixture
def one_thread_and_no_lasting_state():
    """Limits torch to one thread, and restores the environment and accelerate's state afterwards.

    Use it in tests that run torch or Trainer in this process.
    """
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, OpenMP's threads spin while they wait
    with mock.patch.dict(os.environ):
        yield
    torch.set_num_threads(threads)
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def run_example(capsys):
    """Runs examples in this process, because importing transformers takes longer than they do."""
    torch = pytest.importorskip("torch")
    if hwcfg.launch().device != "cpu":
        pytest.skip("would start the GPU in the test process")

    def run(name, *arguments):
        with (
            mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
            # These calls, and the tuning of glibc's malloc, would change this process permanently.
            mock.patch.object(hwcfg, "bind"),
            mock.patch.object(torch, "set_num_threads"),
            mock.patch("platform.libc_ver", return_value=("", "")),
        ):
            runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run
