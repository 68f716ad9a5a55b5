"""From samples to a figure, and when the report takes them."""

import itertools
import types
from unittest import mock

import pytest

from hwcfg import _core
from hwcfg._measure import probes, suite
from hwcfg._measure.series import Series, measurement, spread_of


def burst(*samples, cpu_ns=10**9):
    times = {"wall_ns": 10**9, "cpu_ns": cpu_ns, "pinned": True, "throttled": False, "streams": 1}
    found = {"kept": list(samples), "least": min(samples), "most": max(samples)}
    return times | found | {"count": len(samples)}


def result_of(figure, *bursts):
    series = Series(iter(bursts).__next__, "GB/s", "read", figure)
    return [series.measure() for _ in bursts][-1]


def test_spread_is_the_interquartile_range_over_the_median():
    assert spread_of([1, 9, 10, 11, 500]) == pytest.approx(0.2)
    assert spread_of([3]) is None
    assert measurement(1, "ns", "", spread=0.21)["flags"] == ["noisy"]
    assert measurement(1, "ns", "", spread=0.19)["flags"] == []


@pytest.mark.parametrize("shared", [1, 5, 8, 9])
def test_a_neighbour_on_the_core_never_lowers_the_rate_unflagged(shared):
    """A Skylake guest's two rates. Each burst agrees with itself exactly."""
    bursts = [burst(115, 115, 115)] * shared + [burst(210, 210, 210)] * (10 - shared)
    found = result_of("most", *bursts)
    assert (found["value"], found["method"]) == (210, "read, best of 30")
    assert found["flags"] == ([] if shared == 1 else ["noisy"])
    if shared > 5:
        assert found["value"] * (1 - found["spread"] / 2) == pytest.approx(115, abs=0.5)


def test_the_least_and_the_median_are_over_all_bursts():
    bursts = burst(5, 6, 7), burst(4, 8, 9), burst(10, 11, 12)
    assert [result_of(figure, *bursts)["value"] for figure in ("least", "median")] == [4, 8]


def test_one_interrupted_burst_among_many_is_not_a_busy_machine():
    interrupted = burst(1, 1, cpu_ns=0)
    assert result_of("most", interrupted, *[burst(1, 1)] * 9)["flags"] == []
    assert result_of("most", interrupted, burst(1, 1))["flags"] == ["busy"]


def test_a_late_failure_is_not_hidden_by_good_bursts():
    take = mock.Mock(side_effect=[burst(1, 1), OSError("read other bytes")])
    found = Series(take, "GB/s", "read", "most").try_burst().try_burst().result()
    assert (found["value"], found["error"]) == (None, "read other bytes")


@pytest.mark.parametrize(("fast", "seconds"), [(False, 1.0), (True, 0.3)])
def test_each_figure_is_sampled_all_through_the_report(monkeypatch, fast, seconds):
    """On a clock that each burst moves on by 4 ms."""
    calls = []

    def probe(kind):
        def call(plan, *arguments):
            calls.append((kind, len(plan[0]), *arguments))
            return burst(1, 1)

        return call

    for kind in ("probe_bandwidth", "probe_latency", "probe_ping_pong"):
        monkeypatch.setattr(_core, kind, probe(kind))
    monkeypatch.setattr(suite, "time", types.SimpleNamespace(monotonic=lambda: len(calls) * 0.004))
    suite.run({}, fast=fast, progress=probes.silent)
    assert len(calls) * 0.004 == pytest.approx(seconds, abs=0.06)
    for figure in set(calls):
        moments = [0, *(n for n, call in enumerate(calls) if call == figure), len(calls)]
        assert max(b - a for a, b in itertools.pairwise(moments)) * 0.004 < 0.12, figure
