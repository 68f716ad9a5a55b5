"""Tests `hwcfg explain`: its page, its JSON, its plot and its exit status."""

import io
import json
import os
import sys

import pytest

from hwcfg import _cli
from hwcfg._watch import explanation, record_liveness, saved_run
from hwcfg._watch.finding import Finding
from hwcfg._watch.process_rows import ProcessRows, most_important
from hwcfg._watch.record import End, Process
from hwcfg._watch.sample import ProcessUsage
from support.process import evaluate
from support.records import GIB, MIB, STARTED, record_of, sample, save, sound_run, to_bytes

KILLED = Finding("oom-killed", "error", "It was killed.", "Use less.", 8.0, stacks=("rank 0: f",))
HOSTILE = "$\\x$\x1b[2J[red]日本"


@pytest.fixture(autouse=True)
def failed_jobs_were_killed(monkeypatch, tmp_path):
    """Stands in for the checks, so that these tests are about the presentation alone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(record_liveness, "_GROWTH_SECONDS", 0)
    monkeypatch.setattr(
        explanation, "findings_of", lambda r: [KILLED] if r.end and r.end.status == 9 else []
    )


@pytest.fixture
def explain(tmp_path, capsys):
    """Returns a function that saves records, explains them, and returns the status and output."""

    def explain(*arguments):
        words = [
            given if isinstance(given, str) else save(given, tmp_path / f"{n}.hwrun")
            for n, given in enumerate(arguments)
        ]
        status, output = _cli.main(["explain", *words]), capsys.readouterr()
        if "--json" in words:
            return status, json.loads(output.out)
        assert all(line.isprintable() and len(line) <= 80 for line in output.out.splitlines())
        return status, " ".join((output.out + output.err).split())

    return explain


def test_a_sound_run_shows_its_totals_and_ranks(explain):
    status, page = explain(sound_run(90, ranks=2, workers=4, gpus=1, limit=8 * GIB))
    assert status == 0 and page.endswith("No problem was found.")
    assert "GPU 0 peak memory 60 GiB of 80 GiB, use 90%, energy 10.0 Wh" in page
    assert "rank 1 (pid 1002) and 4 workers 1.39 GiB 2.00 status 0 torchrun" in page


def test_a_finding_says_when_it_happened(explain):
    status, page = explain(sound_run(9, status=9))
    assert status == 1 and "error oom-killed after 8.0 s (2026-09-2" in page
    assert page.endswith("It was killed. rank 0: f Use less. Found 1 error and 0 warnings.")


@pytest.mark.parametrize("ending", [{"status": 256}, {"ended": False}])
def test_a_failure_without_a_finding_is_not_called_fine(ending, explain):
    status, page = explain(sound_run(9, **ending))
    assert status == 1 and page.endswith("Nothing in the record explains this.")


@pytest.mark.linux
def test_a_record_that_is_being_written_is_of_a_running_job(explain):
    from hwcfg._watch.record_file import RecordFile

    run = sound_run(9, ended=False)
    file = RecordFile("live", run.header, pytest.fail)
    file.append(run.entries())
    while_open, with_a_copy = explain("live", "--json"), explain(run, "live", "--json")
    file.close()
    states = [(status, data["nodes"][0]["state"]) for status, data in (while_open, with_a_copy)]
    assert states == [(0, "running")] * 2
    assert explain("live", "--json")[1]["nodes"][0]["state"] == "broken-off"


def test_a_job_that_ends_while_its_record_is_read_does_not_break_off(
    explain, tmp_path, monkeypatch
):
    def finish(paths):
        save(sound_run(9), tmp_path / "0.hwrun")
        return set()

    monkeypatch.setattr(saved_run, "being_written", finish)
    assert explain(sound_run(8, ended=False))[0] == 0


def test_many_nodes_get_a_row_each_and_share_their_findings(explain, tmp_path):
    for n in range(64):
        save(sound_run(9, step=3, status=9, gpus=1, host=f"n{n:02}"), tmp_path / f"{n:02}.any")
    (tmp_path / "train.py").write_text("import torch")
    status, page = explain(".")
    assert status == 1 and page.count("SIGKILL 9.0 s 9 GiB of 512 GiB 1.00 of 64 90%") == 64
    assert page.count("It was killed.") == 1 and "On n00, n01, n02 and 61 more:" in page
    assert "First on n00: The job was ended by SIGKILL" in page and "not from one job" not in page


def test_records_that_do_not_overlap_are_not_one_job(explain):
    runs = sound_run(9), sound_run(9, host="node2", started=STARTED + 69)
    assert "one ends 60 s before another starts" in explain(*runs)[1]
    assert [note["id"] for note in explain(*runs, "--json")[1]["notes"]] == ["not-one-job"]


def test_a_file_given_twice_or_with_an_earlier_copy_counts_once(explain):
    arguments = sound_run(5, ended=False), sound_run(9), "1.hwrun", "./1.hwrun", ".", "--json"
    status, data = explain(*arguments)
    assert (status, [node["seconds"] for node in data["nodes"]]) == (0, [9])


def test_a_record_can_come_from_standard_input(explain, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(to_bytes(sound_run(9)))))
    assert explain("-")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "absent: No such file"),
        (["train.py"], "train.py: not a record"),
        (["."], "no record from 'hwcfg run' in this folder"),
    ],
)
def test_bad_input_gets_status_2(arguments, words, explain, tmp_path):
    (tmp_path / "train.py").write_text("import torch")
    status, message = explain(*arguments)
    assert status == 2 and words in message


def test_explain_needs_nothing_that_only_unix_has(tmp_path):
    path = save(sound_run(3, ended=False), tmp_path / "run.hwrun")
    os.utime(path, (STARTED, 0))
    code = f"""
        import contextlib, io, os, sys
        import argparse, pathlib, shutil
        sys.modules["fcntl"] = sys.modules["resource"] = None
        for name in ("pread", "uname", "fchmod", "O_NONBLOCK", "O_NOFOLLOW"):
            vars(os).pop(name, None)
        sys.platform = "win32"
        from hwcfg._cli import main
        with contextlib.redirect_stdout(io.StringIO()) as page:
            result = main(["explain", {path!r}, "--json"]), "broken-off" in page.getvalue()
    """
    assert evaluate(code) == [1, True]


def test_workers_that_replace_each_other_are_not_added_up():
    workers = [Process(n, n - 1.0, 10 + n, 0, "pt_data_worker") for n in (1, 2)]
    record = record_of(Process(0, 0.0, 10, None, "python"), *workers)
    for n in (1, 2):
        rows = ProcessUsage(0, own_kib=1024), ProcessUsage(n, cpu_ms=500, own_kib=n * 1024)
        record.add(sample(n, rows))
    (row,) = ProcessRows(record).of_whole_run()
    assert (row.workers, row.own_bytes, row.cpus) == (1, 3 * MIB, 0.5)


def test_workers_that_a_thinned_record_has_forgotten_do_not_lower_the_average():
    record = record_of(Process(0, 0.0, 10, None, "python"))
    for n in range(1, 9):
        if n > 4:
            record.add(Process(n, n * 1000 - 9.0, 10 + n, 0, "pt_data_worker"))
        record.add(
            sample(n * 1000, [ProcessUsage(0, cpu_ms=n * 10**6), ProcessUsage(n, cpu_ms=5000)])
        )
    (row,) = ProcessRows(record).of_whole_run()
    assert (row.workers, row.cpus) == (1, 1.5)


def test_the_largest_process_is_listed_however_many_ranks_there_are():
    rows = ProcessRows(sound_run(1, ranks=8)).of_whole_run()
    rows[0] = rows[0]._replace(own_bytes=9 * GIB)
    assert [row.rank for row in most_important(rows, 3)] == [0, 1, None]


def picture_of(*records):
    pytest.importorskip("matplotlib")
    from hwcfg._cli.render import run_plot

    return run_plot.picture_of(records, explanation.explain(records))


def levels(axes):
    """Returns the highest value of each line of a panel."""
    lines = (line for line in axes.lines if line.get_gid() != "finding")
    return sorted(round(max(line.get_ydata()), 2) for line in lines)


def test_the_plot_shows_each_use_against_its_limit_and_marks_the_findings():
    panels = picture_of(sound_run(9, gpus=2, limit=4 * GIB, status=9)).axes
    assert [*map(levels, panels)] == [[1, 1, 4], [1, 64], [60, 60, 80, 80], [90, 90], [400, 400]]
    for axes in panels:
        assert [line.get_xdata()[0] for line in axes.lines if line.get_gid() == "finding"] == [8]
    assert [text.get_text() for text in panels[0].texts] == ["oom-killed"]


def test_the_plot_of_a_week_keeps_a_brief_peak_and_shows_the_last_minutes():
    week = sound_run(7 * 86400, step=200, limit=4 * GIB)
    week.samples[1001] = sample(week.samples[1001].time, group_bytes=3 * GIB, group_limit=4 * GIB)
    memory, last_memory, _, last_cpus = picture_of(week).axes
    assert (levels(memory), levels(last_memory)) == ([1, 3, 4], [1, 1, 4])
    assert len(memory.lines[0].get_xdata()) < 700 and last_cpus.get_xlim()[0] == -5


def test_samples_in_quick_succession_leave_no_gap_in_the_plot():
    busy = picture_of(sound_run(3, step=0.05)).axes[1].lines[0].get_ydata()
    assert len(busy) > 10 and all(cpus == pytest.approx(1) for cpus in busy)


def test_names_stay_text_on_the_page_and_in_the_plot(explain, tmp_path):
    pytest.importorskip("matplotlib")
    run = sound_run(3, host=HOSTILE)
    run.add(run.processes[0]._replace(name=HOSTILE))
    for records in ([run], [run, record_of(End(1.0, 0))]):
        page = explain(*records, "--plot", "run.svg")[1]
        assert page.count("$\\x$\\x1b[2J[red]") >= 2
        assert "$\\x$\\x1b[2J[red]" in (tmp_path / "run.svg").read_text(encoding="utf-8")


def test_a_plot_that_cannot_be_saved_is_refused_first(explain):
    pytest.importorskip("matplotlib")
    status, message = explain(sound_run(3), "--plot", "0.hwrun")
    assert status == 2 and message.startswith("hwcfg: --plot 0.hwrun: the name must end in")
