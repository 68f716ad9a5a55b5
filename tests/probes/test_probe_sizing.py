import pytest

from hwcfg import Cache, Memory
from hwcfg._machine.host import CpuLocation
from hwcfg._measure.buffers import Buffers
from hwcfg._measure.cpus import UNPINNED, Cpus

KIB, MIB, GIB = 2**10, 2**20, 2**30
PLENTY = Memory(usable_bytes=512 * GIB, usable_available_bytes=500 * GIB)
# Sizes of L1d, L2 and L3; two of a level mean cores that differ.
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
        buffers = Buffers(caches(l1, l2, l3), PLENTY, fast=fast)
        rungs = [*map(buffers.cache, ("l1", "l2", "l3")), buffers.ram()]
        first, second, third, ram = sizes[fast] = [rung.size for rung in rungs]
        assert first < min(l1) <= max(l1) < second <= min(l2) <= max(l2) < third < min(l3)
        assert max(l2) < buffers.chase("l3").size <= third
        assert ram >= 3 * max(l3)
        assert not any(rung.flags for rung in rungs)
    assert all(small < full for small, full in zip(sizes[True][1:], sizes[False][1:], strict=True))


def test_many_threads_get_a_buffer_past_all_their_caches():
    buffers = Buffers(caches(*DESIGNS["Zen 3"], instances=24), PLENTY, fast=False)
    assert buffers.ram(192).size >= 4 * 24 * 32 * MIB > buffers.ram(1).size


@pytest.mark.parametrize(("left", "expected"), [(250 * MIB, 64 * MIB), (40 * MIB, 20 * MIB)])
def test_the_memory_cap_wins_and_is_flagged(left, expected):
    memory = Memory(usable_bytes=256 * MIB, usable_available_bytes=left)
    buffers = Buffers(caches(*DESIGNS["Zen 3"]), memory, fast=False)
    assert buffers.ram() == (expected, ("memory_capped",))
    assert buffers.cache("l3").flags == ()


def test_a_cache_that_is_not_reported_is_assumed_and_flagged():
    blind = Buffers([], Memory(), fast=False)
    rungs = [*map(blind.cache, ("l1", "l2", "l3")), blind.ram()]
    assert [rung.size for rung in rungs] == [16 * KIB, 512 * KIB, 8 * MIB, 256 * MIB]
    assert all(rung.flags == ("assumed_cache",) for rung in rungs)

    apple = Buffers(caches([64 * KIB, 128 * KIB], [4 * MIB, 12 * MIB], []), PLENTY, fast=False)
    assert 12 * MIB < apple.cache("l3").size < apple.ram().size
    assert (apple.cache("l3").flags, apple.ram().flags) == (("assumed_cache",), ())


def hybrid():
    """CPUs 0-3 are efficiency cores; 4-7 are two performance cores with SMT."""
    return Cpus(
        CpuLocation(cpu=n, core=n if n < 4 else n & ~1, package=0, node=0, efficiency=n < 4)
        for n in range(8)
    )


def two_sockets():
    """Numbered in turn across the sockets, with the SMT siblings from 64."""
    return Cpus(
        CpuLocation(cpu=n, core=n % 64, package=n % 2, node=n % 2, efficiency=False)
        for n in range(128)
    )


def test_performance_cores_come_first_and_siblings_last():
    assert hybrid().spread(1) == [4]
    assert hybrid().neighbours() == [4, 6]
    assert hybrid().spread(9) == [4, 6, 0, 1, 2, 3, 5, 7, 4]
    assert hybrid().sample(16) == [0, 1, 2, 3, 4, 6]


def test_threads_spread_over_sockets_and_a_pair_stays_in_one():
    assert two_sockets().spread(4) == [0, 32, 1, 33]
    assert two_sockets().neighbours() == [0, 2]
    sample = two_sockets().sample(16)
    assert len(sample) == 16
    assert {0, 2} <= set(sample) <= set(range(64))
    assert {cpu % 2 for cpu in sample} == {0, 1}


def test_one_cpu_or_none_known():
    assert Cpus([CpuLocation(cpu=12, efficiency=False)]).neighbours() == [12, 12]
    assert Cpus([]).spread(2) == [UNPINNED, UNPINNED]
