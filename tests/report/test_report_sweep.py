"""Tests --sweep, its check of the reported cache sizes, and --plot."""

import json
import sys

import pytest

import hwcfg
from hwcfg import report
from hwcfg._cli import render
from hwcfg._measure import sweep
from hwcfg._measure.buffers import Buffer
from hwcfg._measure.cache_steps import check_caches, find_steps
from hwcfg._measure.series import measurement
from hwcfg._report import collect
from support import DATA

KIB, MIB = 2**10, 2**20
REAL = {"l1d": 32 * KIB, "l2": MIB, "l3": 32 * MIB}


@pytest.fixture
def stored():
    return json.loads((DATA / "report-v1.json").read_text())


def curve(capacities, largest=256 * MIB):
    """Models latency with random replacement, where each cache serves the fraction that it fits."""
    points = []
    for buffer in sweep.buffer_sizes(Buffer(largest)):
        ns = served = 0
        for capacity, cost in zip([*capacities, largest], (1, 4, 16, 100), strict=True):
            share = min(capacity / buffer.size, 1)
            ns, served = ns + (share - served) * cost, share
        points.append((buffer.size, ns))
    return points


def checks(points, claims=REAL, flags=(), noisy=()):
    sizes = [
        {"buffer_bytes": size, "latency": measurement(ns, "ns", "", flags=flags)}
        for size, ns in points
    ]
    for point in sizes:
        if point["buffer_bytes"] in noisy:
            point["latency"]["flags"] = ["noisy"]
    caches = [{"kind": kind, "size_bytes": size} for kind, size in claims.items()]
    machine = {"cpu": {"caches": caches}, "virtualization": {"detected": "KVM"}}
    return {check["level"]: check for check in check_caches(sizes, machine)}


def test_spikes_do_not_hide_or_add_steps():
    points = curve(REAL.values())
    assert find_steps(points) == list(REAL.values())
    spiked = [(size, ns * 5 if size in (8 * KIB, 8 * MIB) else ns) for size, ns in points]
    assert find_steps(spiked) == list(REAL.values())
    assert find_steps([(size, 3.0) for size, _ in points]) == find_steps([]) == []


def test_correctly_reported_sizes_agree():
    assert [check["agrees"] for check in checks(curve(REAL.values())).values()] == [True] * 3


def test_an_l3_that_other_tenants_mostly_fill_is_detected():
    found = checks(curve([32 * KIB, MIB, 8 * MIB]))
    assert [check["agrees"] for check in found.values()] == [True, True, False]
    assert found["l3"]["measured_bytes"] == 8 * MIB
    assert "32 MiB, but latency steps up after 8 MiB: other tenants" in found["l3"]["note"]


def test_an_l2_size_that_qemu_invented_is_detected():
    found = checks(curve(REAL.values()), REAL | {"l2": 4 * MIB})
    assert [check["agrees"] for check in found.values()] == [True, False, True]
    assert "hypervisor" in found["l2"]["note"]


def test_a_reported_level_that_does_not_exist_is_detected():
    found = checks(curve([32 * KIB, MIB, MIB]))
    assert (found["l3"]["agrees"], found["l3"]["measured_bytes"]) == (False, None)


def test_a_busy_or_short_sweep_is_inconclusive():
    assert checks(curve([32 * KIB, MIB, 8 * MIB]), flags=["busy"])["l3"]["agrees"] is None
    assert checks(curve(REAL.values())[:-7])["l3"]["agrees"] is None


def test_doubtful_latencies_neither_confirm_nor_contradict_a_size():
    assert {c["agrees"] for c in checks(curve(REAL.values()), flags=["noisy"]).values()} == {None}
    found = checks(curve([32 * KIB, MIB, 8 * MIB]), noisy=[12 * MIB])
    assert [check["agrees"] for check in found.values()] == [True, True, None]
    assert found["l3"]["measured_bytes"] is None
    assert checks(curve([32 * KIB, MIB, 8 * MIB]), noisy=[4 * KIB])["l3"]["agrees"] is False


def test_the_command_explains_the_report_after_the_sweep(stored, monkeypatch, capsys):
    stored["sweep"]["caches"] = [{"level": "l3", "agrees": False}]
    found = stored.pop("sweep")
    monkeypatch.setattr(collect, "live", lambda **_: stored)
    monkeypatch.setattr(sweep, "run", lambda *_, **__: found)
    assert report.main(["--json", "--sweep"]) == 0
    assert "L3 cache" not in " ".join(json.loads(capsys.readouterr().out)["interpretation"])


def test_thread_counts():
    assert sweep.thread_counts(1) == [1]
    assert sweep.thread_counts(12) == [1, 2, 3, 4, 6, 8, 11, 12]
    assert len(sweep.thread_counts(4096)) < 25


def test_a_sweep_of_this_machine(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "sweep.PNG"
    assert report.main(["--json", "--fast", "--plot", str(picture)]) == 0
    found = json.loads(capsys.readouterr().out)["sweep"]
    sizes = [point["buffer_bytes"] for point in found["sizes"]]
    assert sizes == sorted(set(sizes))
    assert all(
        point["bandwidth"]["value"] and point["latency"]["value"] for point in found["sizes"]
    )
    assert found["threads"][-1]["bandwidth"]["setup"]["threads"] == hwcfg.cpu().usable
    assert bool(found["pairs"]) is (hwcfg.cpu().usable > 1)
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("cpus", [0, 16])
def test_the_plot_takes_any_machine_and_any_name(stored, tmp_path, cpus):
    pytest.importorskip("matplotlib")
    from hwcfg._cli.render import plot

    stored["platform"]["cpu_model"] = r"$\nonsense{$"
    stored["sweep"]["pairs"] = [
        {"cpus": [a, b], "round_trip": measurement(0.1 + b / 100, "us", "")}
        for b in range(cpus)
        for a in range(b)
    ]
    plot.draw(stored, tmp_path / "sweep.svg")
    assert r"$\nonsense{$" in (tmp_path / "sweep.svg").read_text(encoding="utf-8")


def test_the_plot_shows_round_trips_in_nanoseconds(stored, tmp_path):
    pytest.importorskip("matplotlib")
    from hwcfg._cli.render import plot

    stored["sweep"]["pairs"] = [{"cpus": [0, 1], "round_trip": measurement(0.137, "us", "")}]
    plot.draw(stored, tmp_path / "sweep.svg")
    # matplotlib writes each label into the SVG as a comment. The pair has two cells in the grid.
    assert (tmp_path / "sweep.svg").read_text(encoding="utf-8").count("<!-- 137 -->") == 2


class TestRefusedBeforeMeasuring:
    @pytest.fixture(autouse=True)
    def no_probes(self, monkeypatch, tmp_path):
        monkeypatch.delattr(hwcfg._core, "probe_bandwidth")
        monkeypatch.chdir(tmp_path)

    @pytest.mark.parametrize("other", [["--skip-bench"], ["--sysroot", "."], ["--cpuid-dump", "x"]])
    def test_flags_that_measure_nothing(self, other, capsys):
        assert report.main(["--sweep", *other]) == 2
        assert other[0] in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("name", "cause"),
        [("", ".png"), ("a.txt", ".png"), ("absent/a.png", "no folder"), ("b.png", "is a folder")],
    )
    def test_destinations(self, name, cause, tmp_path, capsys):
        pytest.importorskip("matplotlib")
        (tmp_path / "b.png").mkdir()
        assert report.main(["--plot", name]) == 2
        assert cause in capsys.readouterr().err

    def test_no_matplotlib(self, monkeypatch, capsys):
        monkeypatch.delitem(sys.modules, "hwcfg._cli.render.plot", raising=False)
        monkeypatch.delattr(render, "plot", raising=False)
        monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
        assert report.main(["--plot", "a.png"]) == 2
        assert "hwcfg[plot]" in capsys.readouterr().err
