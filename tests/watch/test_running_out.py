"""The findings for memory, shared memory, disks and open files, and the sound runs next to them."""

import pytest

from hwcfg._watch.record import Exit, FailedSharedMemory
from hwcfg._watch.roles import WORKER_NAME
from hwcfg._watch.sample import DiskSpace
from support.records import GIB, MIB
from support.scenarios import found, only_finding, run

FAILED = 1 << 8


def holding(mib_at, **more):
    """The first process holds `mib_at(time)` MiB."""
    return lambda time, process: {} if process.id else {"own_kib": int(mib_at(time) * 1024), **more}


def test_a_leak_gives_the_minutes_that_are_left():
    # After 300 s, 4,000 of 10,240 MiB are used, and 10 MiB a second use up the rest in 624 s.
    record = run(300, holding(lambda time: 1000 + 10 * time), limit=10 * GIB, status="running")
    finding = only_finding(record)
    assert finding.id == "memory-running-out"
    assert "600 MiB a minute, memory runs out in 10 min" in finding.message


def test_a_leak_shows_through_the_rise_and_fall_of_each_epoch():
    saw = holding(lambda time: 1000 + 2 * time + 100 * (time % 25))
    assert found(run(1000, saw, limit=10 * GIB, status="running")) == ["memory-running-out"]


@pytest.mark.parametrize("seconds", range(10, 400, 29))
@pytest.mark.parametrize(
    "behaviour",
    [
        pytest.param(holding(lambda t: min(400 * t, 8700)), id="a quick start-up to 85%"),
        pytest.param(
            holding(lambda t: min(30 * t, 8700), read_bytes=30 * MIB), id="five minutes of loading"
        ),
        pytest.param(holding(lambda t: 3000 if t < 200 else 9900), id="one step up to 97%"),
        pytest.param(holding(lambda t: 3000 + 200 * (t % 30)), id="the same rise in each epoch"),
        pytest.param(holding(lambda t: 3000 + t / 10), id="growth that would take a day"),
    ],
)
def test_growth_that_is_sound_never_warns(behaviour, seconds):
    assert found(run(seconds, behaviour, limit=10 * GIB, status="running")) == []


def test_growth_that_stopped_is_no_finding_afterwards():
    assert found(run(400, holding(lambda time: min(30 * time, 9000)), limit=10 * GIB)) == []


def test_another_programs_growth_on_the_host_is_not_the_jobs():
    def system(time):
        return {"host_bytes": (100 + time) * GIB}

    assert found(run(200, system=system, status="running")) == []


@pytest.mark.parametrize(("mib", "expected"), [(9900, ["memory-running-out"]), (7000, [])])
def test_a_record_that_breaks_off_near_the_limit(mib, expected):
    assert found(run(50, holding(lambda _: mib), limit=10 * GIB, status="broken-off")) == expected


@pytest.mark.parametrize(("mib", "expected"), [(9900, ["memory-running-out"]), (3000, [])])
def test_pressure_counts_only_if_more_than_the_page_cache_fills_the_limit(mib, expected):
    def system(time):
        return {"memory_pressure_ms": 700 * time}

    record = run(50, holding(lambda _: mib), system, limit=10 * GIB, status="running")
    assert found(record) == expected


@pytest.mark.parametrize(
    ("mib", "limit", "is_found"), [(180, None, True), (90, None, False), (90, 1400 * MIB, True)]
)
def test_copies_count_if_they_are_large_or_the_limit_is_small(mib, limit, is_found):
    def behaviour(time, process):
        if process.name != WORKER_NAME:
            return {"own_kib": 300 << 10}
        return {"copied_kib": mib << 10, "own_kib": mib << 10, "anonymous_kib": 300 << 10}

    record = run(30, behaviour, workers=4, limit=limit)
    assert found(record) == ["copy-on-write"] * is_found


def space(disk, total, free_at, inodes=1000):
    return lambda time: {"disks": [DiskSpace(disk, total, max(int(free_at(time)), 0), inodes)]}


def writing(time, process):
    return {"written_bytes": 100 * MIB}


def test_shared_memory_that_another_program_fills_matters_only_to_a_job_that_uses_it():
    filling = space(0, GIB, lambda time: GIB - time * 100 * MIB)
    assert found(run(20, system=filling)) == []
    assert found(run(20, system=filling, workers=2)) == ["shm-full"]


@pytest.mark.parametrize(
    ("total", "deaths", "expected"),
    [
        (64 * MIB, [], ["shm-full"]),
        (64 * GIB, [], []),
        (64 * MIB, [Exit(1, 9.5, 15)], []),
    ],
)
def test_a_file_without_pages_counts_only_if_it_may_not_have_fitted(total, deaths, expected):
    record = run(
        10, system=space(0, total, lambda _: total), workers=1, deaths=deaths, status=FAILED
    )
    record.add(FailedSharedMemory(1, 9, 20 * MIB))
    assert found(record) == expected


@pytest.mark.parametrize(
    ("system", "status", "severity"),
    [
        (space(1, 10 * GIB, lambda time: 2 * GIB - time * 100 * MIB), FAILED, "error"),
        (space(1, 100 * GIB, lambda time: 4 * GIB - time * 100 * MIB), 0, "warning"),
        (space(1, 100 * GIB, lambda _: 50 * GIB, inodes=0), FAILED, "error"),
        (space(1, 10_000 * GIB, lambda time: 500 * GIB - time * 100 * MIB), 0, None),
        (space(1, 10 * GIB, lambda time: 5 * GIB - time * 100 * MIB), 0, None),
        (space(2, 10 * GIB, lambda _: 0), 0, None),
    ],
    ids=["full", "nearly", "no inodes", "95% of a huge disk", "80%", "a disk that is not written"],
)
def test_disks(system, status, severity):
    record = run(30, writing, system, status=status)
    if severity is None:
        assert found(record) == []
    else:
        finding = only_finding(record)
        assert (finding.id, finding.severity) == ("disk-full", severity)
        assert "/data" in finding.message and "'python' (pid 1000)" in finding.message


@pytest.mark.parametrize(("count", "expected"), [(1000, ["too-many-files"]), (800, [])])
def test_open_files(count, expected):
    def behaviour(time, process):
        return {"open_files": count if process.rank == 1 else 20, "open_files_limit": 1024}

    record = run(9, behaviour, lambda _: {"open_files_percent": count * 100 // 1024}, ranks=2)
    assert found(record) == expected
    assert not expected or only_finding(record).ranks == (1,)


def test_a_leak_shows_on_a_host_where_other_programs_come_and_go():
    def system(time):
        others = 5 * GIB if time % 100 < 50 else GIB
        return {"host_bytes": (700 + 30 * time) * MIB + others, "host_limit": 24 * GIB}

    finding = only_finding(run(150, holding(lambda time: 700 + 30 * time), system))
    assert "1.76 GiB a minute" in finding.message and "the job's memory grew" in finding.message


@pytest.mark.parametrize(("mib", "expected"), [(100, ["disk-full"]), (60, [])])
def test_a_checkpoint_that_did_not_fit_and_was_deleted(mib, expected):
    def behaviour(time, process):
        return {"written_bytes": mib * MIB} if time == 19 else {}

    assert found(run(20, behaviour, space(1, GIB, lambda _: 100 * MIB), status=FAILED)) == expected
