"""Running functions and outside programs in child processes."""

import json
import os
import subprocess
import sys
import threading

import pytest

import hwcfg
from hwcfg._base import child
from hwcfg._base.child import Call
from support.process import run_python

MEET = """
import os, pathlib, sys, time

def meet(folder, me, other):
    sys.stderr.write("more than a pipe holds" * 50000)
    pathlib.Path(folder, me).touch()
    while not os.path.exists(os.path.join(folder, other)):
        time.sleep(0.01)
    return me
"""


def test_children_run_in_parallel_and_fail_independently(tmp_path, monkeypatch):
    (tmp_path / "meeting.py").write_text(MEET)
    monkeypatch.syspath_prepend(tmp_path)
    calls = [
        Call(function="meeting:meet", arguments=(str(tmp_path), "a", "b")),
        Call(function="meeting:meet", arguments=(str(tmp_path), "b", "a")),
        Call(function="os:getenv", arguments=("ADDED",), env={"ADDED": "yes"}, site=False),
        Call(function="builtins:int", arguments=("x",)),
        Call(function="os:_exit", arguments=(3,)),
        Call(function="no_such_module:f"),
    ]
    *values, raised, exited, absent = child.call_all(calls, timeout=100)
    assert values == ["a", "b", "yes"]
    assert type(raised) is type(exited) is child.ChildError
    assert str(raised).startswith("failed with ValueError: invalid literal")
    assert str(exited) == "exited with status 3"
    assert isinstance(absent, child.ChildNotStarted) and "no_such_module" in str(absent)


@pytest.mark.linux
def test_a_slow_start_is_distinguished_from_a_function_that_hangs(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [Call(function="slow_import:f"), Call(function="signal:pause", site=False)]
    # The deadline grows until the second child has had time to start, however loaded the machine.
    for seconds in (0.5, 4, 30):
        slow, hung = child.call_all(calls, timeout=seconds)
        if isinstance(hung, child.ChildTimedOut):
            break
    assert str(hung) == f"gave no answer in {seconds} s and was ended"
    assert isinstance(slow, child.ChildNotStarted)


@pytest.mark.linux
@pytest.mark.parametrize("program", ["", "/nonexistent/python", "/bin/false", "/bin/true"])
def test_a_bad_sys_executable_is_reported_and_leaks_no_pipe(monkeypatch, program):
    monkeypatch.setattr(sys, "executable", program)
    before = os.listdir("/proc/self/fd")
    with pytest.raises(child.ChildNotStarted, match=r"^could not start"):
        child.call("os:getpid")
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_an_isolated_parent_has_an_isolated_child(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(7)")
    code = f"""
import json, sys
sys.path.insert(0, {os.path.dirname(hwcfg.__path__[0])!r})
from hwcfg._base import child
print(json.dumps(child.call("builtins:eval", "__import__('sys').flags.isolated")))
"""
    done = run_python("-I", "-c", code, env={"PYTHONPATH": tmp_path})
    assert (json.loads(done.stdout), done.stderr) == (1, "")


def test_run_command_passes_input_and_variables_and_returns_the_status():
    code = "import os, sys; print(sys.stdin.read() + os.environ['ADDED'], end=''); sys.exit(3)"
    command = [sys.executable, "-S", "-c", code]
    done = child.run_command(command, timeout=100, input=b"in", env={"ADDED": "put"})
    assert (done.returncode, done.stdout) == (3, b"input")


def test_run_command_raises_if_the_program_is_missing_or_hangs(tmp_path):
    with pytest.raises(FileNotFoundError):
        child.run_command([str(tmp_path / "missing")], timeout=100)
    with pytest.raises(subprocess.TimeoutExpired):
        child.run_command([sys.executable, "-S", "-c", "import time; time.sleep(600)"], timeout=0.1)


def test_run_command_does_not_wait_for_a_program_that_cannot_be_killed(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: release.wait(100))
    with pytest.raises(subprocess.TimeoutExpired):
        child.run_command(["stuck-in-the-driver"], timeout=0.01)
    release.set()


def test_a_file_in_the_working_folder_shadows_no_module(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("import os; os._exit(7)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    assert child.call("builtins:abs", -1) == 1
