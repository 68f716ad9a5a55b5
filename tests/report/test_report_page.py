"""Tests the report as it is printed for a person."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from hwcfg._cli.render import report
from hwcfg._measure.series import measurement
from support import DATA
from support.process import environment, run_python

COMMAND = [sys.executable, "-m", "hwcfg.report"]
UNSET_TERMINAL_VARIABLES = dict.fromkeys(("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "COLUMNS"))
H100 = {"vendor": "nvidia", "name": "NVIDIA H100", "arch": "sm_90", "total_bytes": 85 * 10**9}
H100 |= {"bf16": True, "tf32": True, "fp8": True, "mig": False, "unified_memory": False}
H100 |= {"driver_version": "580.82.07"}


@pytest.fixture
def stored():
    return json.loads((DATA / "report-v1.json").read_text())


@pytest.fixture
def page(capsys, monkeypatch):
    def render(data, columns=80):
        for name in UNSET_TERMINAL_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("COLUMNS", str(columns))
        report.show(data)
        return capsys.readouterr().out

    return render


def line_with(text, words):
    return next(line for line in text.splitlines() if words in line)


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_the_stored_sample_renders_within_the_terminal(stored, page, columns):
    text = page(stored, columns)
    headings = ["This machine", "This process may use", "Read speed", "By buffer", "What it means"]
    assert sorted(headings, key=text.index) == headings
    assert f"{stored['bandwidth_ladder']['l3_class']['gbps']:.1f}" in line_with(text, "  L3  ")
    assert all(len(line) <= columns and line == line.rstrip() for line in text.splitlines())
    assert "\x1b" not in text


@pytest.mark.parametrize("columns", [20, 30, 52, 53])
def test_a_narrow_terminal_shows_every_number(stored, page, columns):
    narrow = page(stored, columns)
    assert max(map(len, narrow.splitlines())) <= columns
    figures = re.compile(r"\b\d+(?:\.\d+)?\b")
    assert figures.findall(narrow) == figures.findall(page(stored, 88))


def test_bars_are_in_proportion(stored, page):
    for level, rate in {"l1": 100, "l2": 50, "l3": 25, "dram": 10, "dram_all_cores": 20}.items():
        stored["probes"][f"bandwidth_{level}"]["value"] = rate
    first, second = (line_with(page(stored), f"  {name}  ").count("█") for name in ("L1", "L2"))
    assert first > 20
    assert second == first // 2


def test_plus_or_minus_is_half_of_the_spread(stored, page):
    """Quartiles of 92 and 108 around 100 are a spread of 16%, and lie 8% to either side."""
    stored["probes"]["bandwidth_l2"] |= {"value": 100, "spread": 0.16, "flags": []}
    assert re.search(r"100\.0 [±~]8% ", line_with(page(stored), "  L2  "))


def test_flags_and_failures_are_explained(stored, page):
    stored["probes"]["bandwidth_l2"] |= {"value": 12.3, "flags": ["throttled"]}
    stored["probes"]["bandwidth_l3"] = measurement(None, "GB/s", "", error="no room")
    text = page(stored)
    assert "12.3*" in text
    assert "quota throttled" in " ".join(text.split())
    assert "not measured: no room" in line_with(text, "  L3  ")


@pytest.mark.parametrize(("detected", "warns"), [("Docker on KVM", True), (None, False)])
def test_a_virtual_machine_gets_a_warning_about_variation(stored, page, detected, warns):
    stored["virtualization"]["detected"] = detected
    assert ("vary more between runs" in page(stored)) == warns


def test_limits(stored, page):
    stored["cpu"]["logical_processors"] = 384
    stored["limits"] |= {"affinity": [0, 1, 2, 3, 52], "usable_cpus": 2, "cpu_quota": 2.5}
    stored["limits"] |= {"memory_limit_bytes": 256e6, "usable_memory_bytes": 256e6}
    text = page(stored)
    assert "2 of 384, affinity 0-3,52, quota 2.5" in text
    assert "256 MB (memory limit)" in text


def test_identical_gpus_share_a_line(stored, page):
    stored["gpus"] = [H100 | {"index": n} for n in range(8)] + [H100 | {"index": 8, "name": "L4"}]
    text = page(stored)
    assert "8 \N{MULTIPLICATION SIGN} NVIDIA H100, 85.0 GB, sm_90" in line_with(text, "GPU 0-7")
    assert "L4" in line_with(text, "GPU 8")


def test_an_unusable_gpu_does_not_look_like_none(stored, page):
    stored["gpu_problems"] = ["The driver is too old. Update it."]
    text = page(stored)
    assert "none usable" in text
    assert "The driver is too old. Update it." in text


def test_markup_and_escape_codes_are_printed_literally(stored, page):
    stored["cpu"]["name"] = "[red]:smile:\x1b[2J\n"
    assert r"[red]:smile:\x1b[2J\n" in page(stored)


def test_an_ascii_stream_gets_ascii():
    done = run_python(
        *COMMAND[1:], "--fast", env={"PYTHONIOENCODING": "ascii", **UNSET_TERMINAL_VARIABLES}
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "####" in done.stdout
    assert "\\" not in done.stdout


@pytest.mark.linux
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_is_no_error(form):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "--skip-bench", *form]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def on_a_terminal(*arguments, **variables):
    ours, theirs = os.openpty()
    env = environment(UNSET_TERMINAL_VARIABLES | {"TERM": "xterm", "PYTHONUTF8": "1"} | variables)
    shown = b""
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with contextlib.suppress(OSError):  # Reading fails once the child has exited.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode()


@pytest.mark.linux
def test_a_terminal_gets_progress_and_colour_unless_no_color_is_set():
    colour = re.compile(r"\x1b\[(\d+;)*3\d")
    shown = on_a_terminal("--fast")
    assert "Measuring RAM latency" in shown
    assert colour.search(shown)
    shown = on_a_terminal("--skip-bench", NO_COLOR="1")
    assert "This machine" in shown
    assert not colour.search(shown)
