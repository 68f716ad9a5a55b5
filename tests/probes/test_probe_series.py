"""Tests how samples are reduced to a measurement, and when the report takes them."""

import itertools
import types
from unittest import mock

import pytest

from hwcfg import _core
from hwcfg._machine import host
from hwcfg._measure import gpu_copies, probes, suite
from hwcfg._measure.series import Series, measurement, spread_of


def burst(*samples, cpu_ns=10**9):
    times = {"wall_ns": 10**9, "cpu_ns": cpu_ns, "pinned": True, "throttled": False, "streams": 1}
    found = {"kept": list(samples), "least": min(samples), "most": max(samples)}
    return times | found | {"count": len(samples)}


def result_of(statistic, *bursts):
    series = Series(iter(bursts).__next__, "GB/s", "read", statistic)
    return [series.measure() for _ in bursts][-1]


def test_spread_is_the_interquartile_range_over_the_median():
    assert spread_of([1, 9, 10, 11, 500]) == pytest.approx(0.2)
    assert spread_of([3]) is None
    assert measurement(1, "ns", "", spread=0.21)["flags"] == ["noisy"]
    assert measurement(1, "ns", "", spread=0.19)["flags"] == []


@pytest.mark.parametrize("slowed_bursts", [1, 5, 8, 9])
def test_bursts_slowed_by_another_tenant_keep_the_best_rate_and_flag_it_noisy(slowed_bursts):
    """A Skylake guest reads 115 GB/s while another tenant shares its core, and 210 otherwise."""
    bursts = [burst(115, 115, 115)] * slowed_bursts + [burst(210, 210, 210)] * (10 - slowed_bursts)
    found = result_of("max", *bursts)
    assert (found["value"], found["method"]) == (210, "read, best of 30")
    assert found["flags"] == ([] if slowed_bursts == 1 else ["noisy"])
    if slowed_bursts > 5:
        assert found["value"] * (1 - found["spread"] / 2) == pytest.approx(115, abs=0.5)


def test_the_minimum_and_the_median_cover_all_bursts():
    bursts = burst(5, 6, 7), burst(4, 8, 9), burst(10, 11, 12)
    assert [result_of(statistic, *bursts)["value"] for statistic in ("min", "median")] == [4, 8]


def test_one_interrupted_burst_among_many_is_not_a_busy_machine():
    interrupted = burst(1, 1, cpu_ns=0)
    assert result_of("max", interrupted, *[burst(1, 1)] * 9)["flags"] == []
    assert result_of("max", interrupted, burst(1, 1))["flags"] == ["busy"]


def test_a_late_failure_is_not_hidden_by_good_bursts():
    take = mock.Mock(side_effect=[burst(1, 1), OSError("read other bytes")])
    found = Series(take, "GB/s", "read", "max").try_burst().try_burst().result()
    assert (found["value"], found["error"]) == (None, "read other bytes")


@pytest.mark.parametrize(("fast", "seconds"), [(False, 1.0), (True, 0.3)])
def test_each_probe_is_sampled_throughout_the_time_budget(monkeypatch, fast, seconds):
    """The clock is a fake that advances by 4 ms with each burst, or 1 ms for arithmetic."""
    calls, now = [], [0.0]

    def probe(kind):
        def call(plan, *arguments):
            calls.append((now[0], (kind, len(plan[0]), *arguments)))
            now[0] += 0.001 if kind == "probe_compute" else 0.004
            return burst(1, 1)

        return call

    for kind in ("probe_bandwidth", "probe_compute", "probe_latency", "probe_ping_pong"):
        monkeypatch.setattr(_core, kind, probe(kind))
    monkeypatch.setattr(suite, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    suite.run({}, fast=fast, progress=probes.no_progress)
    assert now[0] == pytest.approx(seconds, abs=0.06)
    for one_probe in {call for _, call in calls}:
        moments = [0, *(moment for moment, call in calls if call == one_probe), now[0]]
        assert max(b - a for a, b in itertools.pairwise(moments)) < 0.12, one_probe


@pytest.mark.parametrize(("cpu_share", "flags"), [(1.0, []), (0.5, ["busy"])])
def test_sleeping_threads_are_flagged_busy_only_if_running_threads_lost_cpu_time(
    monkeypatch, cpu_share, flags
):
    """Sleeping threads get little CPU time even on an idle machine, so theirs proves nothing."""
    running, sleeping = burst(1, 1, cpu_ns=int(cpu_share * 1e9)), burst(1, 1, cpu_ns=0)
    monkeypatch.setattr(_core, "probe_bandwidth", lambda *_: running)
    monkeypatch.setattr(_core, "probe_compute", lambda *_: running)
    monkeypatch.setattr(_core, "probe_latency", lambda *_: running)
    monkeypatch.setattr(_core, "probe_ping_pong", lambda _, spin, __: running if spin else sleeping)
    monkeypatch.setattr(host, "throttled_ns", lambda: None)
    results = suite.run({}, fast=True, progress=probes.no_progress)["probes"]
    assert results["sync_block"]["flags"] == flags


@pytest.mark.parametrize(
    ("hypervisor", "cores", "together", "flags"),
    [
        ("KVM", (0, 1), 218, ["shared_cores"]),
        ("KVM", (0, 1), 406, []),
        ("KVM", (0, 0), 218, []),
        (None, (0, 1), 218, []),
    ],
)
def test_virtual_cores_that_compute_like_one_are_flagged(
    monkeypatch, hypervisor, cores, together, flags
):
    """These are a guest's rates with its two CPUs on one core of the host, and on two."""
    for kind in ("probe_bandwidth", "probe_latency", "probe_ping_pong"):
        monkeypatch.setattr(_core, kind, lambda *_: burst(1, 1))
    rates = {1: burst(211, 211), 2: burst(together, together, cpu_ns=2 * 10**9)}
    monkeypatch.setattr(_core, "probe_compute", lambda plan, *_: rates[len(plan[0])])
    places = [
        types.SimpleNamespace(cpu=cpu, core=core, package=0, node=0, efficiency=False)
        for cpu, core in enumerate(cores)
    ]
    monkeypatch.setattr(host, "placement", lambda: places)
    cpu = suite.facts.cpu()._replace(usable=2)
    monkeypatch.setattr(suite.facts, "cpu", lambda: cpu)
    report = {"virtualization": {"detected": hypervisor}}
    results = suite.run(report, fast=True, progress=probes.no_progress)["probes"]
    assert [f for f in results["compute_float32_all_cores"]["flags"] if "shared" in f] == flags
    assert "shared_cores" not in results["compute_float32"]["flags"]


def test_one_thread_samples_a_cache_in_tens_of_microseconds_and_several_take_one_long_sample():
    """Only short samples fit into another tenant's pauses, and only long ones overlap."""
    total_ns = 5_000_000
    count, sample_ns = probes.split_into_samples(24 * 1024, 1, total_ns)
    assert 10_000 <= sample_ns < 100_000
    assert count * sample_ns == pytest.approx(total_ns, abs=sample_ns)
    assert probes.split_into_samples(24 * 1024, 8, total_ns) == (1, total_ns)


def test_each_gpu_copy_direction_gets_the_median_of_its_own_rates(monkeypatch):
    # Each round has the rates to the GPU, from it and within it.
    rounds = [(50, 41, 900), (20, 40, 1500), (51, 45, 1400)]
    monkeypatch.setattr(gpu_copies.child, "call_all", lambda calls: [rounds for _ in calls])
    results = gpu_copies.measure_all([3], fast=True)
    assert {key: result["value"] for key, result in results.items()} == {
        "gpu3_host_to_device": 50,
        "gpu3_device_to_host": 41,
        "gpu3_on_device": 1400,
    }
