"""`hwcfg run` reads its command line, finds the program as a shell does, and starts it quickly."""

import itertools
import shlex
import signal
import subprocess
import sys

import pytest

from hwcfg import _cli
from hwcfg._cli import command, run
from support.process import environment, run_hwcfg
from support.supervised import TIMEOUT, outcome, python, read_line, running, supervised


@pytest.fixture
def jobs(monkeypatch):
    """Collects the (command, out) of each job in place of running it."""
    started = []
    monkeypatch.setattr(run, "run_command", lambda *job: started.append(job) or 0)
    return started


@pytest.mark.parametrize(
    ("line", "job"),
    [
        ("python a.py --out x --help", (["python", "a.py", "--out", "x", "--help"], None)),
        ("--out x -- srun -- a --version", (["srun", "--", "a", "--version"], "x")),
        ("--out=x=y a", (["a"], "x=y")),
        ("-- -a", (["-a"], None)),
    ],
)
def test_the_commands_own_options_are_left_alone(line, job, jobs):
    assert run.parse_plain(line.split()) == job
    assert command.main(["run", *line.split()]) == 0 and jobs == [job]


def test_the_quick_parser_agrees_with_argparse(jobs):
    words = ("--out", "--out=x", "--out=", "--", "a", "", "-h", "--pid")
    parser, plain_count = command.build_parser("run"), 0
    for line in itertools.chain(*(itertools.product(words, repeat=n) for n in range(5))):
        if plain := run.parse_plain(list(line)):
            plain_count += 1
            run.run(parser.parse_args(["run", *line]))
            assert jobs.pop() == plain, line
    assert plain_count > 1000


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "give a command"),
        ("--", "give a command"),
        ("--out x", "give a command"),
        ("--out", "expected one argument"),
        ("--out '' a", "--out needs the name"),
        ("--ou x a", "unrecognized arguments: --ou"),
        ("--pid 5 -- a", "not both"),
        *((f"--pid {pid}", "positive number") for pid in ("0", "-1", "x", "1.5", "²", 2**31)),
        (f"--pid {'9' * 5000}", "positive number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_gets_status_2_and_a_message(line, words, jobs, capsys):
    assert _cli.main(["run", *shlex.split(line)]) == 2
    output = capsys.readouterr()
    assert output.out == "" and words in output.err and jobs == []


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_attaching_needs_linux(platform, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        status = _cli.main(["run", "--pid", "5"])
    assert status == 2 and "--pid needs Linux" in capsys.readouterr().err


@pytest.fixture
def programs(tmp_path):
    """Returns the options that run a command among good and bad programs."""
    for name, mode, contents in [
        ("first/plain", 0o644, b"echo first"),
        ("first/shadowed", 0o644, b"echo first"),
        ("second/shadowed", 0o755, b'echo second "$@"; exit 7'),
        ("first/folder/file", 0o644, b""),
        ("foreign", 0o755, b"\x7fELF\0\0\0\0"),
        ("dos", 0o755, b"#!/bin/sh\r\necho dos"),
        ("train.py", 0o644, b""),
    ]:
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
        path.chmod(mode)
    return {"cwd": tmp_path, "env": environment({"PATH": f"{tmp_path}/first:{tmp_path}/second"})}


@pytest.mark.linux
@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("absent\x1b", 127, "'absent\\x1b': command not found"),
        ("", 127, "command not found"),
        ("folder", 127, "command not found"),
        ("train.py", 127, "write 'python train.py'"),
        ("python train.py", 127, "as separate words"),
        ("./absent", 127, "No such file"),
        ("./dos", 127, "its interpreter '/bin/sh\\r' does not exist"),
        ("plain", 126, "not executable"),
        ("./train.py", 126, "not executable"),
        ("./first", 126, "it is a folder"),
        ("./train.py/x", 126, "Not a directory"),
        ("./foreign", 126, "not a program for this machine"),
    ],
)
def test_a_command_that_cannot_run_gets_a_shells_status(name, status, words, programs, tmp_path):
    files = set(tmp_path.iterdir())
    done = run_hwcfg("run", "--", name, cwd=tmp_path, env=programs["env"])
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr and done.stderr.count("\n") == 1
    assert set(tmp_path.iterdir()) == files
    # Before 5.2, bash gives 126 for a missing interpreter.
    assert name == "./dos" or outcome(["/bin/bash", "-c", '"$0"', name], **programs)[0] == status


@pytest.mark.linux
def test_the_first_executable_file_runs_even_without_a_shebang(programs):
    assert outcome(supervised(["shadowed", "a b"]), **programs) == (7, b"second a b\n", b"")


@pytest.mark.linux
def test_next_to_nothing_is_imported_before_the_job_starts():
    program = """
        import os, sys
        sys.path[:] = sys.argv[1:]
        before = set(sys.modules)
        from hwcfg import _cli, _core
        _core.start_job = lambda *_: sys.exit(print(*sys.modules.keys() - before))
        _cli.main(["run", "--out", "x", "--", "true"])
    """
    loaded = set(subprocess.check_output([*python(program), *sys.path], text=True).split())
    assert "hwcfg._watch.supervisor" in loaded
    assert {name for name in loaded if not name.startswith("hwcfg")} <= {"__future__", "errno"}
    assert len(loaded) <= 11, loaded


def simulating(platform, job):
    setup = f"import shutil, subprocess; sys.platform = {platform!r}"
    return supervised(job, watcher="print('watching', file=sys.stderr)", setup=setup)


NOTICE = b"hwcfg: a job can be watched only on Linux, so the command runs without being watched\n"


@pytest.mark.linux
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_a_simulated_other_system_runs_the_command_and_says_that_it_cannot_watch(platform):
    # If SIGPIPE were ignored, `yes` would complain.
    job = ["/bin/sh", "-c", "yes | head -n 1; exit 7"]
    assert outcome(simulating(platform, job)) == (7, b"y\n", NOTICE)
    assert outcome(simulating(platform, ["absent"]))[0] == 127
    assert outcome(simulating(platform, ["/"]))[0] == 126


@pytest.mark.linux
def test_simulated_windows_leaves_ctrl_c_to_the_command():
    with running(simulating("win32", ["/bin/sh", "-c", "echo; read line; exit 7"])) as process:
        read_line(process.stdout)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=TIMEOUT)[1] == NOTICE and process.returncode == 7


def test_the_command_runs_on_this_system(tmp_path):
    done = run_hwcfg("run", "--", *python("print('ran'); raise SystemExit(7)"), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "ran\n")
    assert ("only on Linux" in done.stderr) == (sys.platform != "linux")
