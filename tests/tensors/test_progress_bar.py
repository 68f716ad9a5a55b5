"""A long load draws a bar, but only on rank 0's terminal."""

import io
import sys

import pytest

from hwcfg.device import _progress, _reading, load_weights
from support.checkpoints import sparse

NAME = "[red]\u202e.safetensors"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(tmp_path, monkeypatch):
    """Returns what a load writes to standard error. Its read reports that it is half done."""
    run_reads = _reading.run_reads
    monkeypatch.setattr(_reading, "run_reads", lambda r, tell: (tell(0.5), run_reads(r, tell)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.chdir(tmp_path)
    sparse(tmp_path / NAME, 2_000_000)

    def load(stream=Terminal, *, is_long=True, **options):
        with monkeypatch.context() as patch:
            patch.setattr(_progress, "_QUIET_SECONDS", 0 if is_long else 60)
            patch.setattr(sys, "stderr", stream())
            load_weights(NAME, "cpu", **options)
            return sys.stderr.getvalue()

    return load


def test_the_bar_shows_the_name_as_text_and_is_erased(shown):
    text = shown()
    assert r"[red]\u202e.safetensors" in text and "1.0/2.0 MB" in text
    assert text.endswith("\x1b[2K") and "\x1b[?25h" in text  # The cursor is visible again.


def test_there_is_no_bar_unless_it_is_wanted(shown, monkeypatch):
    assert shown(io.StringIO) == shown(is_long=False) == shown(progress=lambda *_: None) == ""
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert bool(shown()) == (rank == "0")
