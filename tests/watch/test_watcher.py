"""`hwcfg run` from end to end, on quick jobs in plain Python."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from hwcfg import _core
from hwcfg._watch import alerts, stacks
from hwcfg._watch.record import Alert, Process, Remark, Stack
from hwcfg._watch.record_format import read_record
from support.process import environment, run_hwcfg
from support.scenarios import IDLE, run

pytestmark = pytest.mark.linux

# A job waits for the watcher with this, so that the tests do not depend on the machine's speed.
PRELUDE = """
import os, subprocess, sys, time
def wait_until_recorded(text):
    while not (os.path.exists("run.hwrun") and text in open("run.hwrun").read()):
        time.sleep(0.02)
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(code):
    return [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(code)]


def watched(code, **options):
    return run_hwcfg("run", "--out", "run.hwrun", "--", *job(code), **options)


def explained():
    return json.loads(run_hwcfg("explain", "run.hwrun", "--json").stdout)


def test_a_clean_run_prints_a_summary_and_leaves_no_record():
    done = run_hwcfg("run", "--", "echo", "out")
    assert (done.returncode, done.stdout, os.listdir()) == (0, "out\n", [])
    assert "Peak memory" in done.stderr and "CPU use" in done.stderr


def test_a_failed_run_keeps_a_private_record_without_arguments_or_environment():
    done = run_hwcfg("run", "--", "sh", "-c", "sleep 0.3; exit 3", "secret", env={"KEY": "secret"})
    (name,) = os.listdir()
    assert done.returncode == 3 and name in done.stderr
    assert "Nothing in the record explains this" in done.stderr
    assert os.stat(name).st_mode & 0o777 == 0o600
    with open(name) as file:
        text = file.read()
    assert "secret" not in text and "exit 3" not in text


def test_a_job_that_crashes_before_the_watcher_is_ready():
    done = run_hwcfg("run", "--", "sh", "-c", "ulimit -c 0; kill -SEGV $$")
    assert done.returncode == -signal.SIGSEGV and "[crashed]" in done.stderr


def test_a_rank_killed_below_a_launcher_is_reported_at_once():
    done = watched("""
        rank = [sys.executable, "-S", "-c", "import os; os.read(0, 1)"]
        variables = [{**os.environ, "RANK": str(number)} for number in range(2)]
        ranks = [subprocess.Popen(rank, stdin=subprocess.PIPE, env=env) for env in variables]
        wait_until_recorded('"rank":1')
        ranks[1].kill()
        wait_until_recorded('"alert"')
        print("the launcher gives up", file=sys.stderr)
        sys.exit(1)
    """)
    lines = done.stderr.splitlines()
    assert lines[0].startswith("hwcfg: error: Rank 1 (pid") and lines[1] == "the launcher gives up"
    assert [(f["id"], f["ranks"]) for f in explained()["findings"]] == [("killed", [1])]
    record = read_record("run.hwrun")
    (death,) = (end for end in record.exits.values() if end.status == signal.SIGKILL)
    (alert,) = (event for event in record.events if isinstance(event, Alert))
    assert alert.time <= record.sample_after(death.time).time


def test_an_orphan_stays_part_of_the_job():
    watched("""
        if os.fork() == 0:
            if os.fork() == 0:
                with open("/proc/self/comm", "w") as name:
                    name.write("orphan")
                wait_until_recorded("orphan")
                os._exit(7)
            os._exit(0)
        wait_until_recorded('"status":1792')
    """)
    record = read_record("run.hwrun")
    (orphan,) = (process for process in record.processes.values() if process.name == "orphan")
    assert record.exits[orphan.id].status == 7 << 8


def test_a_record_is_explained_while_it_grows_and_after_its_watcher_was_killed():
    command = [sys.executable, "-m", "hwcfg", "run", "--out", "run.hwrun", "--"]
    code = job("wait_until_recorded('\"sample\"'); print(flush=True); input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([*command, *code], env=environment(), **pipes) as process:
        try:
            process.stdout.readline()
            assert explained()["nodes"][0]["state"] == "running"
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while (result := explained())["nodes"][0]["state"] != "broken-off":
        assert time.monotonic() < deadline
    assert not result["ok"]


def test_a_record_on_a_full_disk_changes_nothing_for_the_job():
    done = run_hwcfg("run", "--out", "/dev/full", "--", "sh", "-c", "echo out; exit 5")
    assert (done.returncode, done.stdout) == (5, "out\n")
    assert "No space left" in done.stderr and "Peak memory" in done.stderr


def test_attaching_to_a_process_that_is_gone():
    with subprocess.Popen(["true"]) as process:
        pass
    done = run_hwcfg("run", "--pid", process.pid)
    assert done.returncode == 2 and f"no process {process.pid}" in done.stderr
    assert not os.listdir()


def test_attaching_to_another_users_process():
    if os.getuid() != 0 and os.stat("/proc/1").st_uid == os.getuid():
        pytest.skip("every process here is this user's")
    pid = os.getpid() if os.getuid() == 0 else 1
    code = f"""
        from hwcfg._watch import watcher
        if os.getuid() == 0:
            os.setuid(65534)
        watcher.watch_process({pid}, None, on_sample=exit, say=print)
    """
    done = subprocess.run([sys.executable, *job(code)[2:]], capture_output=True, text=True)
    assert "belongs to another user" in done.stderr


def test_py_spy_gives_the_stack_and_none_of_the_arguments(tmp_path):
    script = tmp_path / "private" / "train.py"
    script.parent.mkdir()
    script.write_text(
        "import threading\n"
        "def stuck():\n    print(flush=True); input()\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "stuck()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, script, "secret"], **pipes) as process:
        process.stdout.readline()
        stack = stacks.read_stack(Process(0, 0, process.pid, None, "python"), 1.0)
    scope = _core.read_file(None, "proc/sys/kernel/yama/ptrace_scope") or b"0"
    if stack.error and ("not installed" in stack.error or int(scope)):
        pytest.skip(stack.error)
    assert stack.frames == ["stuck (train.py:3)", "<module> (train.py:5)"]


def test_a_finding_is_printed_once_and_a_new_stall_again(monkeypatch):
    monkeypatch.setattr(alerts._thread, "start_new_thread", lambda work, values: work(*values))
    monkeypatch.setattr(stacks, "read_stack", lambda _, time: Stack(0, time, ["f (a.py:1)"]))
    whole = run(900, lambda time, _: IDLE if time % 450 > 100 else {}, status="running")
    samples, lines = whole.samples, []
    live = alerts.Alerts(whole, lines.append)
    for second in range(1, 901):
        whole.samples = samples[: second + 1]
        live.check(second, has_news=False, is_closing_in=False)
        whole.events += live.take_entries()
    assert [line.split()[-1] for line in lines] == ["[stalled]", "(a.py:1)"] * 2
    assert [type(event) for event in whole.events] == [Alert, Stack] * 2


def test_a_check_that_raises_does_not_end_the_watch(monkeypatch):
    monkeypatch.setattr(alerts, "CHECKS", (lambda record, roles: 1 / 0,))
    live = alerts.Alerts(run(100), print)
    for now in (100, 200):
        assert live.check(now, has_news=False, is_closing_in=False)
    (remark,) = live.take_entries()
    assert isinstance(remark, Remark) and "ZeroDivisionError" in remark.text
