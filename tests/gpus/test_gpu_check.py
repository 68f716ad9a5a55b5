"""Tests the runner and the checks of scripts/gpu_check.sh, which is rarely run on a real GPU."""

import os
import re
import textwrap
from types import SimpleNamespace

import pytest

from support import REPOSITORY, sim
from support.process import run_python

pytestmark = pytest.mark.linux
SCRIPTS = str(REPOSITORY / "scripts")
STAND_IN = [[sim.H100.name, [9, 0], sim.H100.total_bytes]] * 2
ROWS = f"""
import os, signal, subprocess, sys, tempfile, time
from pathlib import Path
sys.path.insert(0, {SCRIPTS!r})
from bench.harness import Row
from gpu_checks._runner import Limits, require, run

def line(met, text="a line"): return Row(text, "", "", "", "", met)
def passes(): yield line(True)
def hangs():
    yield line(True, "before the hang")
    time.sleep(60)
"""


@pytest.fixture
def run_rows(tmp_path):
    """Runs checks in a new process, because the runner kills all of its process's children."""

    def run(code, limits="", spent=0):
        last = f"sys.exit(run(checks, Path(), Limits(reserve=0, {limits}), {spent}))"
        done = run_python("-c", f"{ROWS}{textwrap.dedent(code)}\n{last}", cwd=tmp_path, timeout=50)
        assert not done.stderr
        assert done.stdout == (tmp_path / "results.txt").read_text()
        return done.returncode, re.sub(r" \(\d+ s\)", "", done.stdout)

    return run


def test_one_failing_row_does_not_affect_the_others(run_rows, tmp_path):
    status, output = run_rows("""
        def raises():
            os.environ["BROKEN"] = "yes"
            yield line(True, "before the error")
            raise KeyError("typo")
        checks = {
            "a/raises": raises,
            "a/fresh": lambda: [line("BROKEN" not in os.environ)],
            "a/dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "a/misses": lambda: [line(False), line(True)],
            "a/empty": list,
            "a/informs": lambda: [line(None)],
        }
    """)
    assert status == 1 and "4 failed, 1 passed, 1 measured" in output
    assert "a/raises\n  yes before the error\n  FAILED: KeyError: 'typo'\n" in output
    assert re.findall(r"(\S+) FAILED", output) == ["a/raises", "a/dies", "a/misses", "a/empty"]
    assert "Traceback" in (tmp_path / "log.txt").read_text()


def test_a_row_that_hangs_is_killed_with_all_that_it_started(run_rows, tmp_path):
    code = """
        def launches():
            Path("scratch").write_text(tempfile.mkdtemp())
            subprocess.run("sleep 60 & echo $! >pid", shell=True, start_new_session=True)
            yield from hangs()
        gone = lambda: [line(not Path("/proc", Path("pid").read_text().strip()).exists())]
        checks = {"a/hangs": launches, "a/next": gone}
    """
    status, output = run_rows(code, "row=3")
    assert status == 1 and "  yes before the hang\n  CUT OFF" in output
    assert "a/next\n  yes a line\n  passed" in output
    assert not os.path.exists((tmp_path / "scratch").read_text())


@pytest.mark.parametrize(
    ("limits", "unreached"), [("part=101", ["a/late"]), ("whole=101", ["a/late", "b/next"])]
)
def test_rows_past_the_time_limit_are_not_run_and_setup_time_counts(run_rows, limits, unreached):
    code = 'checks = {"a/hangs": hangs, "a/late": passes, "b/next": passes}'
    status, output = run_rows(code, limits, spent=100.5)
    assert status == 1 and "a/hangs CUT OFF" in output
    assert re.findall(r"(\S+) NOT RUN", output) == unreached
    assert ("passed" in output) == ("b/next" not in unreached)


def test_an_interrupted_run_reports_the_unfinished_rows(run_rows):
    status, output = run_rows("""
        def stops():
            os.kill(os.getppid(), signal.SIGTERM)
            yield from hangs()
        checks = {"a/first": passes, "a/stops": stops, "b/late": passes}
    """)
    assert status == 1 and "1 passed, 1 cut off, 1 not run" in output


def test_results_are_on_disk_before_the_next_row_starts(run_rows):
    status, output = run_rows("""
        reads = lambda: [line("a line\\n  passed" in Path("results.txt").read_text())]
        checks = {"a/first": passes, "a/reads": reads, "a/lacks": lambda: require("no_such")}
    """)
    assert status == 0 and "2 passed, 1 skipped" in output
    assert "skipped: no_such is not installed" in output


def test_a_run_that_skipped_everything_fails(run_rows):
    assert run_rows('checks = {"a/lacks": lambda: require("no_such")}')[0] == 1


def test_rows_are_chosen_by_part_name_or_pattern():
    def listed(*patterns):
        return run_python("-m", "gpu_checks", "--list", *patterns, cwd=SCRIPTS)

    assert listed("planning/*/neox-1b*", "nccl", "detection/totals", "nccl/*").stdout.split() == [
        "detection/totals",
        "nccl/bench",
        "planning/estimate/neox-1b,4x2048,bf16-mixed",
        "planning/plan/neox-1b,gpu_memory_gib=40",
    ]
    typo = listed("nccl", "plan")
    assert typo.returncode == 2 and "no row matches 'plan'" in typo.stderr


def test_the_detection_checks_run_and_can_fail(on):
    code = f"""
        import sys
        sys.path.insert(0, {SCRIPTS!r})
        from gpu_checks import detection
        detection.TORCH, detection.TORCH_GPUS = "pass", "result = {STAND_IN}"
        lines = [line for check in detection.checks().values() for line in check()]
        result = [line.met for line in lines if line.met is not None]
        detection.TORCH_GPUS += "; result[1] = ['other', [8, 0], 1]"
        result = result, [line.measure for line in detection.against_torch() if line.met is False]
    """
    outcomes, missed = on([sim.H100] * 2, code)
    assert len(outcomes) > 30 and all(outcomes)
    assert missed == ["GPU 1: name", "GPU 1: capability", "GPU 1: total memory"]


@pytest.mark.parametrize(
    ("total", "met"),
    [
        (85045379072, True),  # a real H100's, which is 0.6 MiB above NVML's total less reserved
        (sim.H100.total_bytes - 2 * sim.MIB, True),
        (sim.H100.total_bytes - 2 * sim.MIB - 1, False),
        (sim.H100.total_bytes + 2 * sim.MIB + 1, False),
    ],
)
def test_the_totals_may_differ_by_2_mib(monkeypatch, total, met):
    monkeypatch.syspath_prepend(SCRIPTS)
    from gpu_checks import detection

    nvml = {"uuid": "a", "total_bytes": sim.H100.total_bytes}
    card = SimpleNamespace(index=0, name="H100", compute_capability=(9, 0), **nvml)
    monkeypatch.setattr(detection, "ask_nvml", lambda: {"gpus": [nvml]})
    monkeypatch.setattr(detection, "_drivers_gpus", lambda: [nvml | {"total_bytes": total}])
    monkeypatch.setattr(detection, "require", lambda package: None)
    monkeypatch.setattr(detection, "result_of", lambda code: [("H100", (9, 0), total)])
    monkeypatch.setattr("hwcfg.require_gpus", lambda: [card])
    assert [line.met for line in detection.totals()] == [met]
    assert [line.met for line in detection.against_torch()] == [True, True, True, met]
