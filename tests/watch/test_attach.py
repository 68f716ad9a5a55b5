"""Runs `hwcfg run --pid` on a real process, with and without a terminal."""

import contextlib
import os
import select
import signal
import subprocess
import sys

import pytest

from support.process import environment, run_hwcfg
from support.screen import screen_after

pytestmark = pytest.mark.linux
# The view's last line ends with this code, which erases what is below it.
VIEW_END = b"\n\x1b[J"


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def a_job(stderr=subprocess.DEVNULL):
    """Starts a job that ends well when its standard input is closed."""
    return running(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=stderr)


def watching(job, stderr, folder):
    command = [sys.executable, "-m", "hwcfg", "run", "--pid", str(job.pid)]
    env = environment({"TERM": "xterm"})
    return running(command, stdout=subprocess.PIPE, stderr=stderr, cwd=folder, env=env)


def read_until(descriptor, ending, count=1):
    output = b""
    while output.count(ending) < count:
        assert select.select([descriptor], [], [], 60)[0], output
        chunk = os.read(descriptor, 1 << 16)
        assert chunk, output
        output += chunk
    return output


@pytest.fixture
def terminal():
    descriptors = os.openpty()
    yield descriptors
    for descriptor in descriptors:
        os.close(descriptor)


def rest_of_output(watcher, terminal):
    assert watcher.communicate(timeout=60)[0] == b""
    os.write(terminal[1], b"\a")
    return read_until(terminal[0], b"\a").removesuffix(b"\a")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_view_gives_way_to_the_summary_and_the_job_goes_on(number, terminal, tmp_path):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("a background process ignores SIGINT")
    with a_job() as job, watching(job, terminal[1], tmp_path) as watcher:
        output = read_until(terminal[0], VIEW_END, count=2)
        watcher.send_signal(number)
        output += rest_of_output(watcher, terminal)
        assert (watcher.returncode, job.poll()) == (0, None)
    assert f"the process 'cat' (pid {job.pid})".encode() in output
    screen = screen_after(output.decode(), columns=500, lines=24)
    assert all(line.startswith("hwcfg: ") for line in screen)
    assert "Watching process" in screen[0] and "was still running" in " ".join(screen)


def test_it_does_not_draw_over_a_job_that_prints_to_the_same_terminal(terminal, tmp_path):
    with a_job(stderr=terminal[1]) as job, watching(job, terminal[1], tmp_path) as watcher:
        output = read_until(terminal[0], b"prints to this terminal")
        job.stdin.close()
        output += rest_of_output(watcher, terminal)
    assert b"\x1b" not in output and b"Peak memory" in output


def test_without_a_terminal_it_prints_plain_lines_and_a_death_gives_status_1(tmp_path):
    with a_job() as job, watching(job, subprocess.PIPE, tmp_path) as watcher:
        output = read_until(watcher.stderr.fileno(), b"Watching process")
        job.kill()
        printed, rest = watcher.communicate(timeout=60)
    lines = (output + rest).decode().splitlines()
    assert (watcher.returncode, printed) == (1, b"") and "SIGKILL" in " ".join(lines)
    assert all(line.startswith("hwcfg: ") and line.isprintable() for line in lines)


def test_a_process_that_is_gone_gets_only_an_error(tmp_path):
    with a_job() as job:
        pass
    done = run_hwcfg("run", "--pid", job.pid, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "no process" in done.stderr and not os.listdir(tmp_path)
