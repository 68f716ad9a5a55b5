"""The live view of `hwcfg run --pid`, on a real pseudo-terminal."""

import os
import re
import select
import sys

import pytest

from hwcfg._cli.render.live_view import LiveView, terminal_of_standard_error
from hwcfg._watch.record import Gpu
from support.records import GIB, record_of, sample, sound_run
from support.screen import screen_after

pytestmark = pytest.mark.linux
END_MARK = b"\a"


@pytest.fixture
def terminal(monkeypatch):
    """Returns a function that shows a view some steps on a terminal, and returns the screen."""
    import fcntl
    import struct
    import termios

    primary, secondary = os.openpty()

    def show(*steps, columns=80, lines=24, encoding="utf-8"):
        fcntl.ioctl(secondary, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        view, output = LiveView(redraws=True), b""
        with (
            open(secondary, "w", encoding=encoding, closefd=False) as stream,
            monkeypatch.context() as patch,
        ):
            patch.setattr(sys, "stderr", stream)
            patch.setenv("TERM", "xterm")
            assert terminal_of_standard_error() == os.ttyname(secondary)
            for step in steps:
                if callable(step):
                    step(view)
                else:
                    view.say(step) if isinstance(step, str) else view.update(step)
                os.write(secondary, END_MARK)
                while not output.endswith(END_MARK):
                    assert select.select([primary], [], [], 60)[0]
                    output += os.read(primary, 1 << 16)
                output = output.removesuffix(END_MARK)
        return screen_after(output.decode(), columns or 80, lines or 24)

    yield show
    os.close(primary)
    os.close(secondary)


def test_the_view_shows_memory_cpus_gpus_and_ranks(terminal):
    assert terminal(sound_run(5, ranks=2, workers=4, gpus=1, limit=8 * GIB)) == [
        "Memory [#######             ] cgroup 2.98 GiB of 8 GiB, job 2.98 GiB",
        "CPU    [#                   ] 4.00 of 64 CPUs",
        "GPU 0  [##################  ] 90% busy, 60 GiB of 80 GiB, 400 W",
        "Processes after 5.0 s              Own memory   CPUs",
        "  rank 0 (pid 1001) and 4 workers    1.39 GiB   2.00",
        "  rank 1 (pid 1002) and 4 workers    1.39 GiB   2.00",
        "  torchrun (pid 1000)                 200 MiB   0.00",
    ]


def test_what_is_unknown_is_said_to_be(terminal):
    record = record_of(Gpu(0, None, None, None), sample(0, job_bytes=GIB))
    assert terminal(record, columns=70) == [
        "Memory job 1 GiB, limit unknown",
        "CPU    not measured yet",
        "GPU 0  use unknown, memory unknown, not used by the job",
    ]


def test_it_redraws_in_place_below_the_lines_that_stay(terminal):
    large, small = sound_run(1, ranks=8, gpus=2), sound_run(2)
    steps = "first", large, large, "second", large, small
    assert terminal(*steps) == ["first", "second", *terminal(small)]
    assert terminal(*steps, LiveView.close) == ["first", "second"]


def test_it_does_not_draw_over_what_the_shell_printed_meanwhile(terminal):
    def stop_and_continue(view):
        print("$ fg", file=sys.stderr, flush=True)
        view.forget()

    once = terminal(sound_run(1))
    assert terminal(sound_run(1), stop_and_continue, sound_run(1)) == [*once, "$ fg", *once]


@pytest.mark.parametrize(("columns", "lines"), [(80, 24), (40, 12), (10, 4), (3, 2), (0, 0)])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_it_fits_the_terminal_whatever_the_names(columns, lines, encoding, terminal):
    run = sound_run(2, ranks=40, gpus=8)
    run.add(run.processes[0]._replace(name="\x1b[2J\n日本語日本語日本語"))
    run.samples[-1] = sample(2, [run.samples[-1].processes[0]._replace(own_kib=GIB)])
    size = {"columns": columns, "lines": lines, "encoding": encoding}
    for record in (run, sound_run(2, ranks=40, gpus=8)):
        screen = terminal(record, record, record, **size)
        assert screen == terminal(record, **size) and 0 < len(screen) < (lines or 24)
    if columns == 80:
        assert re.fullmatch(r"  and \d+ more", screen[-1])
        assert "\\x1b[2J\\n" in terminal(run, **size)[-1]


def test_without_a_terminal_only_the_lines_that_stay_are_printed(capfd):
    assert terminal_of_standard_error() is None
    view = LiveView(redraws=False)
    view.update(sound_run(2))
    view.say("hwcfg: a line")
    view.close()
    assert capfd.readouterr() == ("", "hwcfg: a line\n")
