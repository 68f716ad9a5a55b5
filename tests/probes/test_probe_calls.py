"""Runs the real probes, and checks their results, argument errors, flags and cleanup."""

import math
import os
import threading
import time

import numpy
import pytest

import hwcfg
from hwcfg import _core
from hwcfg._machine import host
from hwcfg._measure import probes
from hwcfg.report import probe_bandwidth, probe_thread_sync
from support.process import evaluate

PLAN = ((-1,), 2, 0, 10**11, True)
two_cpus = pytest.mark.skipif(hwcfg.cpu().usable < 2, reason="needs two usable CPUs")


def test_the_available_kernels_match_the_cpu_features():
    needs = {"avx512": "avx512f", "avx2": "avx2", "sse2": "sse2", "neon": "asimd"}
    runnable = [name for name, feature in needs.items() if feature in hwcfg.cpu().features]
    assert _core.read_kernels() == [*runnable, "portable"]


@pytest.mark.parametrize("kernel", _core.read_kernels())
@pytest.mark.parametrize("size", [256, 16_000, 9_000_000])
def test_each_kernel_reads_back_what_was_written(kernel, size):
    result = _core.probe_bandwidth(PLAN, kernel, size)
    assert len(result["kept"]) == 2
    assert result["most"] == max(result["kept"]) > 0


def test_a_kernel_that_this_cpu_lacks_is_refused():
    foreign = "avx2" if "neon" in _core.read_kernels() else "neon"
    with pytest.raises(ValueError, match=foreign):
        _core.probe_bandwidth(PLAN, foreign, 4096)


@pytest.mark.parametrize(
    ("size_mb", "threads"), [(1e-9, 1), (0.016, 1), (numpy.float32(2), numpy.int64(2)), (1, 3)]
)
def test_bandwidth_is_physically_plausible(size_mb, threads):
    """The buffer is read within the call, and no core loads 2,000 bytes a nanosecond."""
    start = time.perf_counter()
    rate = probe_bandwidth(size_mb, 1, threads=threads)
    assert type(rate) is float
    assert size_mb / 1e3 / (time.perf_counter() - start) < rate < 2000 * threads


@pytest.mark.parametrize("mode", ["block", pytest.param("spin", marks=two_cpus)])
@pytest.mark.parametrize("rounds", [10, 300])
def test_round_trip_time_is_physically_plausible(mode, rounds):
    """The trips fit into the call, and no two cores exchange a cache line twice in 2 ns."""
    start = time.perf_counter()
    microseconds = probe_thread_sync(rounds, mode=mode)
    assert 0.002 <= microseconds <= (time.perf_counter() - start) * 1e6 / rounds


def test_one_round_trip_is_enough():
    assert probe_thread_sync(1) > 0


@pytest.fixture
def fail_if_a_probe_starts(monkeypatch):
    monkeypatch.setattr(probes, "run_burst", lambda *_, **__: pytest.fail("a probe was started"))


@pytest.mark.usefixtures("fail_if_a_probe_starts")
class TestBadArgumentsRaiseBeforeProbing:
    @pytest.mark.parametrize("size", [0, -1, -0.0, math.nan, math.inf, 1e12, 1e305, 10**400])
    def test_size(self, size):
        with pytest.raises(ValueError, match="size_mb"):
            probe_bandwidth(size)

    def test_size_just_past_usable_memory(self):
        with pytest.raises(ValueError, match="usable memory"):
            probe_bandwidth(hwcfg.memory().usable_bytes / 1e6 + 1)

    @pytest.mark.parametrize("count", [0, -1, math.nan, math.inf, 2**64])
    def test_counts(self, count):
        with pytest.raises(ValueError, match="reps"):
            probe_bandwidth(1, count)
        with pytest.raises(ValueError, match="threads"):
            probe_bandwidth(1, threads=count)
        with pytest.raises(ValueError, match="rounds"):
            probe_thread_sync(count)

    @pytest.mark.parametrize("value", ["1", None, True, [1]])
    def test_types(self, value):
        with pytest.raises(TypeError, match="size_mb"):
            probe_bandwidth(value)
        with pytest.raises(TypeError, match="rounds"):
            probe_thread_sync(value)

    def test_mode(self):
        with pytest.raises(ValueError, match="mode"):
            probe_thread_sync(mode="sleep")
        with pytest.raises(TypeError, match="mode"):
            probe_thread_sync(mode=None)


@pytest.mark.linux
def test_only_the_probes_own_threads_are_pinned():
    before = os.sched_getaffinity(0)
    assert "unpinned" not in probes.bandwidth(4096, [max(before)], 1, 0).measure()["flags"]
    assert "unpinned" in probes.bandwidth(4096, [16000], 1, 0).measure()["flags"]
    assert os.sched_getaffinity(0) == before


@pytest.mark.linux
def test_threads_that_share_a_cpu_are_flagged_busy():
    crowded = [min(os.sched_getaffinity(0))] * 4
    assert "busy" in probes.bandwidth(4096, crowded, 2, 20_000_000).measure()["flags"]


def test_throttling_during_a_probe_is_flagged(monkeypatch):
    for readings, flagged in (([5, 9], True), ([9, 9], False), ([None, None], False)):
        monkeypatch.setattr(host, "throttled_ns", iter(readings).__next__)
        assert ("throttled" in probes.bandwidth(4096, [-1], 1, 0).measure()["flags"]) is flagged


def test_a_probe_past_its_deadline_ends():
    with pytest.raises(TimeoutError):
        _core.probe_ping_pong(((-1, -1), 1, 0, 1, True), False, 10**12)


def test_probes_run_from_several_threads():
    rates = []
    threads = [threading.Thread(target=lambda: rates.append(probe_bandwidth(1, 1))) for _ in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(rates) == 3 and min(rates) > 0


@pytest.mark.linux
@pytest.mark.parametrize(
    "endless_call",
    [
        "probe_bandwidth(64, 10**12, threads=2)",
        "probe_thread_sync(10**12)",
        pytest.param("probe_thread_sync(10**12, mode='spin')", marks=two_cpus),
        "probes.latency(2**20, 64, -1, 10**12, 10**6).measure()",
    ],
)
def test_ctrl_c_ends_a_probe_and_its_threads(endless_call):
    """The signal comes from a Python thread, which can run only if the GIL was released."""
    leaked_threads = evaluate(f"""
        import os, signal, threading, time
        from hwcfg.report import probe_bandwidth, probe_thread_sync
        from hwcfg._measure import probes

        def threads():
            return len(os.listdir("/proc/self/task"))

        def interrupt():
            while threads() < before + 2:
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        before = threads()
        sender = threading.Thread(target=interrupt)
        sender.start()
        try:
            {endless_call}
        except KeyboardInterrupt:
            sender.join()
            time.sleep(0.05)  # /proc lists a joined thread for a moment longer
            result = threads() - before
    """)
    assert leaked_threads == 0


def test_the_interpreter_may_exit_during_a_probe():
    assert evaluate("""
        import threading, time
        from hwcfg.report import probe_bandwidth
        thread = threading.Thread(target=probe_bandwidth, args=(1, 10**12), daemon=True)
        thread.start()
        time.sleep(0.1)
        result = thread.is_alive()
    """)


@pytest.mark.linux
def test_buffers_are_freed():
    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_bytes()
    for _ in range(3):
        probes.bandwidth(32 << 20, [-1, -1], 1, 0).measure()
        probes.latency(32 << 20, 64, -1, 1, 0).measure()
    assert resident_bytes() - before < 24 << 20
