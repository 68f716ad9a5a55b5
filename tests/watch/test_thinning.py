"""A long run's record stays small, and still has what the findings need."""

import itertools

from hwcfg._watch import thinning
from hwcfg._watch.explanation import explain
from hwcfg._watch.pace import Pace
from hwcfg._watch.record import Exit, Process
from support.long_runs import thinned_times
from support.records import GIB, MIB, sample
from support.scenarios import run


def test_a_day_keeps_the_last_minutes_in_full_and_an_even_spread_of_the_rest():
    times = thinned_times(86_400, thin_every=2400)
    assert times[0] == 0 and times[-301:] == list(range(86_100, 86_401))
    assert len(times) < 2400 + 1100
    assert max(after - before for before, after in itertools.pairwise(times)) < 86_400 / 128


def test_thinning_keeps_the_peaks_and_an_old_kill():
    def behaviour(time, process):
        return {"own_kib": 5 << 20} if time == 1111 and process.id == 1 else {}

    def system(time):
        return {"group_oom_kills": int(time >= 2222)}

    record = run(9000, behaviour, system, ranks=2, limit=8 * GIB, deaths=[Exit(2, 2221.5, 9)])
    before = explain([record])
    thinning.thin(record)
    after = explain([record])
    assert len(record.samples) < 1100
    assert after.nodes == before.nodes
    assert [finding.id for _, finding in after.findings] == ["oom-killed"]


def test_processes_that_come_and_go_are_forgotten_but_not_the_living_or_their_parents():
    record = run(10, status="running")
    for number in range(1, 5000):
        record.add(Process(number, 1, 2000 + number, 0, "sh"))
        record.add(Exit(number, 1 + number / 1000, 0))
    record.add(Process(5000, 1, 7000, 1, "python"))
    thinning.thin(record)
    assert len(record.processes) < 500 and {0, 1, 5000} <= record.processes.keys()


def intervals(used_mib):
    pace = Pace()
    for time, used in enumerate(used_mib):
        pace.note(sample(time, group_bytes=used * MIB, group_limit=1000 * MIB))
        yield pace.interval


def test_samples_come_faster_as_a_limit_nears_and_not_for_a_familiar_swing():
    assert list(intervals([100] * 5 + [500, 900]))[-3:] == [1, 0.3125, 0.1]
    assert list(intervals([900, 100] * 5))[-4:] == [1] * 4


def test_a_ranks_crash_outlasts_any_number_of_killed_helpers():
    record = run(700, ranks=2, deaths=[Exit(1, 30.5, 11)], status="running")
    for number in range(10, 1000):
        record.add(Process(number, number / 2, 2000 + number, 2, "helper"))
        record.add(Exit(number, number / 2 + 0.1, 9))
    thinning.thin(record)
    assert [finding.id for _, finding in explain([record]).findings] == ["crashed"]
