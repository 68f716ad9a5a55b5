"""Tests the report's arithmetic: the batch size, the page and the plot."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwcfg._cli.render import report
from hwcfg._measure.series import DOUBTS, measurement
from hwcfg.report import verdict
from support import DATA


@pytest.fixture
def data():
    """A stored report, with round rates and no bfloat16."""
    stored = json.loads((DATA / "report-v1.json").read_text())
    for suffix, threads, gbps in (("", 1, 20), ("_all_cores", 8, 50)):
        stored["probes"][f"bandwidth_dram{suffix}"] = measurement(gbps, "GB/s", "", threads=threads)
        for dtype, rate, kernel in (("float32", 100, "AVX2 FMA"), ("int8", 210, "AVX2")):
            stored["probes"][f"compute_{dtype}{suffix}"] = measurement(
                rate * threads, "GFLOP/s", "", spread=0.04, threads=threads, kernel=kernel
            )
        lacking = measurement(None, "GFLOP/s", "", error="this CPU has no bfloat16 instructions")
        stored["probes"][f"compute_bfloat16{suffix}"] = lacking
    return stored


def batch_sentence(data):
    return next((sentence for sentence in verdict(data) if "batch size" in sentence), None)


def page(data, capsys, monkeypatch, columns=88):
    monkeypatch.setenv("COLUMNS", str(columns))
    report.show(data)
    return capsys.readouterr().out


def plotted(data, tmp_path):
    """matplotlib writes each label into the SVG as a comment."""
    pytest.importorskip("matplotlib")
    from hwcfg._cli.render import plot

    plot.draw(data, tmp_path / "plot.svg")
    return (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_the_batch_size_is_where_arithmetic_takes_as_long_as_reading_the_weights(data):
    """A billion float32 weights take 80 ms to read, and each row takes 2.5 ms to multiply.

    As int8 they take 20 ms, and each row 1.19 ms.
    """
    sentence = batch_sentence(data)
    assert "8 threads" in sentence
    assert "about 32 in float32 and 17 in int8." in sentence


@pytest.mark.parametrize("flag", DOUBTS)
def test_no_batch_size_comes_from_a_doubtful_rate(data, flag):
    data["probes"]["compute_int8_all_cores"]["flags"] = [flag]
    assert "about 32 in float32." in batch_sentence(data)
    data["probes"]["bandwidth_dram_all_cores"]["flags"] = [flag]
    assert "1 thread," in batch_sentence(data)
    assert "about 10 in float32 and 6 in int8." in batch_sentence(data)
    data["probes"]["bandwidth_dram"]["flags"] = [flag]
    assert batch_sentence(data) is None


def test_unpinned_threads_are_no_reason_for_doubt(data):
    expected = verdict(data)
    for result in data["probes"].values():
        result["flags"] = ["unpinned"]
    assert verdict(data) == expected


@given(*[st.none() | st.floats() | st.integers() | st.text() | st.just([{}])] * 3)
def test_odd_rates_never_raise(gflops, gbps, threads):
    ram = {"value": gbps, "flags": threads, "setup": {"threads": threads}}
    sentences = verdict({"probes": {"compute_float32": {"value": gflops}, "bandwidth_dram": ram}})
    assert not any(" nan" in line or " inf" in line for line in sentences)


def test_the_page_shows_each_format(data, capsys, monkeypatch):
    text = page(data, capsys, monkeypatch)
    assert "float32   100 ±2% on 1 thread, 800 ±2% on 8 threads, with AVX2 FMA\n" in text
    assert "bfloat16  not measured: this CPU has no bfloat16 instructions\n" in text
    assert max(map(len, page(data, capsys, monkeypatch, 24).splitlines())) <= 24


def test_the_page_says_which_instructions_a_rate_leaves_out(data, capsys, monkeypatch):
    data["probes"]["compute_int8"]["flags"] = ["below_peak"]
    data["probes"]["compute_int8"]["setup"]["unmeasured"] = "AMX"
    text = " ".join(page(data, capsys, monkeypatch).split())
    assert "210* ±2% on 1 thread" in text
    assert "with AVX2 (not AMX)" in text
    assert DOUBTS["below_peak"] in text


def test_the_roofline_marks_a_batch_size_only_where_both_rates_are_sound(data, tmp_path):
    data["probes"]["compute_int8_all_cores"]["flags"] = ["busy"]
    svg = plotted(data, tmp_path)
    assert "Roofline of one core" in svg and "Roofline of 8 threads" in svg
    assert "<!-- float32 800 GFLOP/s -->" in svg and "<!-- int8 1680 GFLOP/s* -->" in svg
    assert [size for size in (6, 10, 17, 32) if f"<!-- batch {size} -->" in svg] == [6, 10, 32]


def test_the_plot_survives_a_failed_ram_probe(data, tmp_path):
    data["probes"]["bandwidth_dram_all_cores"] = measurement(None, "GB/s", "", error="no memory")
    assert "the roofline was not measured" in plotted(data, tmp_path)
