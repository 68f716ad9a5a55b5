"""Tests the choice of buffer sizes and CPUs for the probes."""

import pytest

from hwcfg import Cache, Memory
from hwcfg._machine.host import CpuLocation
from hwcfg._measure.buffers import BufferSizer
from hwcfg._measure.cpus import UNPINNED, CpuPicker

KIB, MIB, GIB = 2**10, 2**20, 2**30
PLENTY = Memory(usable_bytes=512 * GIB, usable_available_bytes=500 * GIB)
# The sizes of L1d, L2 and L3. A level has two sizes if the cores differ.
DESIGNS = {
    "Zen 3": ([32 * KIB], [512 * KIB], [32 * MIB]),
    "Zen 4 with stacked cache on one die": ([32 * KIB], [MIB], [32 * MIB, 96 * MIB]),
    "Emerald Rapids": ([48 * KIB], [2 * MIB], [320 * MIB]),
    "Alder Lake": ([32 * KIB, 48 * KIB], [1280 * KIB, 2 * MIB], [30 * MIB]),
    "Gracemont": ([32 * KIB], [2 * MIB], [6 * MIB]),
    "big.LITTLE": ([32 * KIB, 64 * KIB], [128 * KIB, MIB], [4 * MIB]),
}


def caches(l1, l2, l3, instances=1):
    sizes = {"l1d": l1, "l1i": [4 * MIB], "l2": l2, "l3": l3}
    return [
        Cache(kind=kind, size_bytes=size, line_bytes=64, instances=instances)
        for kind in sizes
        for size in sizes[kind]
    ]


@pytest.mark.parametrize("design", DESIGNS)
def test_each_buffer_lies_in_its_level_on_any_core(design):
    l1, l2, l3 = DESIGNS[design]
    sizes = {}
    for fast in (False, True):
        sizer = BufferSizer(caches(l1, l2, l3), PLENTY, fast=fast)
        buffers = [*map(sizer.for_cache, ("l1", "l2", "l3")), sizer.for_ram()]
        first, second, third, ram = sizes[fast] = [buffer.size for buffer in buffers]
        assert first < min(l1) <= max(l1) < second <= min(l2) <= max(l2) < third < min(l3)
        assert max(l2) < sizer.for_cache_latency("l3").size <= third
        assert ram >= 3 * max(l3)
        assert not any(buffer.flags for buffer in buffers)
    assert all(small < full for small, full in zip(sizes[True][1:], sizes[False][1:], strict=True))


def test_many_threads_get_a_buffer_larger_than_all_their_caches():
    sizer = BufferSizer(caches(*DESIGNS["Zen 3"], instances=24), PLENTY, fast=False)
    assert sizer.for_ram(192).size >= 4 * 24 * 32 * MIB > sizer.for_ram(1).size


@pytest.mark.parametrize(("left", "expected"), [(250 * MIB, 64 * MIB), (40 * MIB, 20 * MIB)])
def test_the_memory_cap_wins_and_is_flagged(left, expected):
    memory = Memory(usable_bytes=256 * MIB, usable_available_bytes=left)
    sizer = BufferSizer(caches(*DESIGNS["Zen 3"]), memory, fast=False)
    assert sizer.for_ram() == (expected, ("memory_capped",))
    assert sizer.for_cache("l3").flags == ()


def test_a_cache_that_is_not_reported_is_assumed_and_flagged():
    no_caches = BufferSizer([], Memory(), fast=False)
    buffers = [*map(no_caches.for_cache, ("l1", "l2", "l3")), no_caches.for_ram()]
    assert [buffer.size for buffer in buffers] == [16 * KIB, 512 * KIB, 8 * MIB, 256 * MIB]
    assert all(buffer.flags == ("assumed_cache",) for buffer in buffers)

    apple = BufferSizer(caches([64 * KIB, 128 * KIB], [4 * MIB, 12 * MIB], []), PLENTY, fast=False)
    assert 12 * MIB < apple.for_cache("l3").size < apple.for_ram().size
    assert (apple.for_cache("l3").flags, apple.for_ram().flags) == (("assumed_cache",), ())


def hybrid():
    """CPUs 0-3 are efficiency cores; 4-7 are two performance cores with SMT."""
    return CpuPicker(
        CpuLocation(cpu=n, core=n if n < 4 else n & ~1, package=0, node=0, efficiency=n < 4)
        for n in range(8)
    )


def two_sockets():
    """CPU numbers alternate between the sockets, and the SMT siblings start at 64."""
    return CpuPicker(
        CpuLocation(cpu=n, core=n % 64, package=n % 2, node=n % 2, efficiency=False)
        for n in range(128)
    )


def test_performance_cores_come_first_and_siblings_last():
    assert hybrid().spread_out(1) == [4]
    assert hybrid().adjacent_pair() == [4, 6]
    assert hybrid().spread_out(9) == [4, 6, 0, 1, 2, 3, 5, 7, 4]
    assert hybrid().sample_cores(16) == [0, 1, 2, 3, 4, 6]


def test_threads_spread_over_sockets_and_a_pair_stays_in_one():
    assert two_sockets().spread_out(4) == [0, 32, 1, 33]
    assert two_sockets().adjacent_pair() == [0, 2]
    sample = two_sockets().sample_cores(16)
    assert len(sample) == 16
    assert {0, 2} <= set(sample) <= set(range(64))
    assert {cpu % 2 for cpu in sample} == {0, 1}


def test_one_cpu_or_none_known():
    assert CpuPicker([CpuLocation(cpu=12, efficiency=False)]).adjacent_pair() == [12, 12]
    assert CpuPicker([]).spread_out(2) == [UNPINNED, UNPINNED]
