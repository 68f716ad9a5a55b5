"""Tests what all commands share: exit statuses, error messages and closed outputs."""

import os
import subprocess
import sys

import pytest

import hwcfg
from hwcfg import _cli
from support import DATA
from support.process import run_hwcfg

COMMANDS = ("report", "check", "compare", "plan", "run", "explain", "specs", "capture")
PLAN = ["plan", "125M", "--seq-len", "8", "--global-batch-tokens", "64"]
REPORT = str(DATA / "report-v1.json")


def test_version_and_help():
    assert run_hwcfg("--version").stdout == f"hwcfg {hwcfg.__version__}\n"
    listed = run_hwcfg("--help").stdout.split()
    assert [name for name in COMMANDS if name in listed] == list(COMMANDS)


def test_report_is_the_default(capsys):
    assert _cli.main(["--skip-bench"]) == 0
    assert "This machine" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["reprot"], {}, "invalid choice"),
        (["--jsn"], {}, "unrecognized"),
        (["--sysroot", "absent"], {}, "does not exist"),
        (["check", "--expect-gpus", "-1"], {}, "--expect-gpus"),
        (["check", "--timeout", "nan"], {}, "--timeout"),
        (["check"], {"WORLD_SIZE": "x"}, "WORLD_SIZE"),
        (["check"], {"HWCFG_GPU_TIMEOUT": "soon"}, "HWCFG_GPU_TIMEOUT"),
        (["check"], {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "x"}, "_PORT"),
        (["compare", REPORT], {}, "two or more"),
        (["compare", "absent", "absent\x1b"], {}, "No such file"),
        (["specs", "--gpu", "-1"], {}, "--gpu"),
        (["capture", "absent/file"], {}, "absent" if sys.platform == "linux" else "needs Linux"),
        (["plan", "absent.json", *PLAN[2:]], {}, "absent.json"),
    ],
)
def test_a_usage_error_gets_status_2_and_a_message(
    arguments, variables, words, monkeypatch, capsys
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert _cli.main(arguments) == 2
    output = capsys.readouterr()
    assert output.out == "" and words in output.err


@pytest.mark.linux
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["specs"], 0),
        (PLAN, 0),
        (["compare", REPORT, REPORT], 0),
        (["check", "--expect-gpus", "999"], 1),
        (["check", "--expect-gpus", "999", "--json"], 1),
    ],
)
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_changes_nothing(arguments, status, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "hwcfg", *arguments]
    env = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=env, timeout=120)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["--fast"], 0),
        (["--skip-bench", "--json"], 0),
        (["specs"], 0),
        (PLAN, 0),
        (["compare", REPORT, REPORT], 0),
        (["check", "--expect-gpus", "999"], 1),
    ],
)
def test_a_closed_standard_output_changes_nothing(arguments, status, monkeypatch):
    """If a shell closes standard output with >&-, Python sets sys.stdout to None."""
    monkeypatch.setattr(sys, "stdout", None)
    assert _cli.main(arguments) == status
