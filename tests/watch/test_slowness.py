"""The findings for a job that crawls or hangs, and the sound runs next to them."""

import pytest

from hwcfg._watch import thinning
from hwcfg._watch.explanation import explain
from hwcfg._watch.record import Alert, Exit, Gap, Gpu, Process, Stack
from hwcfg._watch.roles import WORKER_NAME
from hwcfg._watch.sample import GpuUsage
from support.records import GIB
from support.scenarios import IDLE, found, only_finding, run


def quota(throttled_ms, until=10**9):
    def system(time):
        seconds = min(time, until)
        counters = {"throttled_periods": 10 * seconds, "throttled_ms": throttled_ms * seconds}
        return {"quota_millicpus": 1000, "periods": 10 * time, **counters}

    return system


def crowding(time, process):
    return {"cpu_ms": 1000, "wait_ms": 7000}


def test_throttling_is_not_also_called_oversubscription():
    record = run(60, crowding, lambda time: {**quota(3000)(time), "cpus": 2})
    assert found(record) == ["cpu-throttled"]
    assert found(run(60, crowding, lambda _: {"cpus": 2})) == ["cpu-oversubscribed"]


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(run(60, system=quota(20)), id="a job that just fills its quota"),
        pytest.param(run(100, system=quota(3000, until=30)), id="a throttled start-up"),
        pytest.param(run(40, system=quota(3000), status="running"), id="too early to tell"),
    ],
)
def test_brief_or_slight_throttling_is_no_finding(record):
    assert found(record) == []


def test_throttling_that_starts_late_in_a_long_run_is_found():
    def system(time):
        return quota(3000)(max(time - 28_000, 0)) | {"periods": 10 * time}

    assert found(run(30_000, system=system, status="running")) == ["cpu-throttled"]


def test_other_programs_on_the_cpus_give_a_note():
    explanation = explain([run(60, lambda time, process: {"cpu_ms": 400, "wait_ms": 600})])
    assert explanation.ok and [note.id for _, note in explanation.notes] == ["cpu-contended"]


def starved(worker, during=lambda time: True):
    def behaviour(time, process):
        return (
            {} if not during(time) else worker if process.name == WORKER_NAME else {"cpu_ms": 200}
        )

    return behaviour


def with_gpu(record_at, busy, watts=lambda time: 500):
    def system(time):
        energy = 1000 * sum(map(watts, range(time)))
        return {"gpus": [GpuUsage(0, int(1000 * busy * time), 1000 * time, energy_mj=energy)]}

    record = record_at(system)
    record.add(Gpu(0, "H100", None, 80 * GIB, 0.0))
    return record


@pytest.mark.parametrize(
    ("worker", "words"),
    [
        ({"cpu_ms": 980}, "were busy on the CPU 98%"),
        ({"cpu_ms": 100, "disk_wait_ms": 900}, "waited for the disk 90%"),
        ({"cpu_ms": 100, "other_wait_ms": 900}, "waited for the network 90%"),
    ],
)
def test_input_bound_says_what_the_workers_do(worker, words):
    finding = only_finding(run(60, starved(worker), workers=4))
    assert finding.id == "input-bound" and "4 loader workers" in finding.message
    assert words in finding.message


def test_busy_workers_are_sound_if_the_trainer_or_its_gpu_is_busy_too():
    busy = {"cpu_ms": 900}
    assert found(run(60, lambda time, process: busy, workers=4)) == []
    assert found(with_gpu(lambda system: run(60, starved(busy), system, workers=4), 0.95)) == []
    assert "input-bound" in found(with_gpu(lambda s: run(60, starved(busy), s, workers=4), 0.3))


def test_an_evaluation_that_waits_for_data_is_sound():
    behaviour = starved({"cpu_ms": 990}, during=lambda time: time % 300 > 220)
    assert found(run(600, behaviour, workers=4)) == []


def slow_rank(slow, others, during=lambda time: True):
    def behaviour(time, process):
        if process.rank is None or not during(time):
            return {}
        return slow if process.rank == 2 else others

    return behaviour


@pytest.mark.parametrize(
    ("slow", "words"),
    [({"cpu_ms": 990}, "computing"), ({"cpu_ms": 300, "other_wait_ms": 700}, "sleeping")],
)
def test_a_straggler_is_named_with_what_it_does(slow, words):
    record = run(2000, slow_rank(slow, {"cpu_ms": 300}), ranks=4)
    thinning.thin(record)
    finding = only_finding(record)
    assert (finding.id, finding.ranks) == ("straggler", (2,)) and words in finding.message


@pytest.mark.parametrize("period", [10, 37, 600])
def test_a_rank_that_evaluates_alone_most_of_the_time_is_no_straggler(period):
    behaviour = slow_rank({"cpu_ms": 990}, IDLE, during=lambda time: time % period > 0.3 * period)
    assert found(run(1200, behaviour, ranks=4)) == []


def test_a_straggler_is_found_across_nodes_with_one_rank_each():
    def node(rank):
        first = Process(0, 0, 50, None, "python", rank, 0)
        record = run(60, lambda *_: {"cpu_ms": 990 if rank == 2 else 300}, host=f"node{rank}")
        record.add(first)
        return record

    ((node_index, finding),) = explain([*map(node, range(4))]).findings
    assert (node_index, finding.id, finding.ranks) == (2, "straggler", (2,))


def hanging(since, odd=None, usual=IDLE):
    def behaviour(time, process):
        if time <= since or process.name == "pt_elastic":
            return {}
        if process.name == WORKER_NAME:
            return IDLE
        return IDLE | odd if odd and process.rank == 1 else usual

    return behaviour


@pytest.mark.parametrize(
    ("odd", "words"), [({"state": ord("T")}, "is stopped"), ({}, "another line")]
)
def test_a_stall_names_the_rank_that_is_unlike_the_others(odd, words):
    record = run(700, hanging(100, odd), ranks=3, workers=1, status="running")
    for process in (1, 2, 3):
        frames = ["save (train.py:9)"] if process == 2 else ["all_reduce (torch/c10d.py:1)"]
        record.add(Stack(process, 300, frames))
    finding = only_finding(record)
    assert (finding.id, finding.ranks) == ("stalled", (1,))
    assert finding.time == pytest.approx(100, abs=20) and words in finding.message
    assert finding.stacks[0] == "Rank 1 (pid 1002): save (train.py:9)"


def test_a_stall_that_ended_in_a_timeout_is_found_with_the_crash():
    record = run(730, hanging(100), ranks=2, deaths=[Exit(1, 700.5, 6)], status=1 << 8)
    assert found(record) == ["stalled", "crashed"]


def test_a_rank_that_left_early_is_named():
    record = run(400, hanging(100), ranks=3, deaths=[Exit(3, 100.5, 0)], status="running")
    assert "Rank 2 (pid 1003) had already ended" in only_finding(record).message


@pytest.mark.parametrize(
    "behaviour",
    [
        pytest.param(hanging(320), id="for under two minutes"),
        pytest.param(hanging(100, usual=IDLE | {"written_bytes": 1}), id="slow but logging"),
        pytest.param(hanging(100, {"cpu_ms": 990, "faults": 99}), id="one rank evaluates"),
        pytest.param(lambda time, _: IDLE | {"state": ord("T")} if time > 100 else {}, id="Ctrl-Z"),
        pytest.param(lambda time, _: IDLE | {"cpu_ms": 990}, id="silent from the start"),
    ],
)
def test_a_quiet_job_that_is_not_stalled(behaviour):
    assert found(run(430, behaviour, ranks=3, status="running")) == []


def test_a_job_whose_gpu_works_is_not_stalled():
    def record_at(system):
        return run(500, hanging(100), system, status="running")

    assert found(with_gpu(record_at, 0.9)) == []


@pytest.mark.parametrize(("watts", "expected"), [(120, ["stalled"]), (480, [])])
def test_spinning_ranks_are_stalled_if_their_gpus_draw_little_power(watts, expected):
    def record_at(system):
        spinning = hanging(400, usual=IDLE | {"cpu_ms": 1000})
        return run(800, spinning, system, ranks=2, workers=1, status="running")

    assert found(with_gpu(record_at, 1, lambda time: 500 if time < 400 else watts)) == expected


def test_a_job_that_was_frozen_with_its_watcher_is_not_stalled():
    record = run(400, hanging(100), status="running")
    record.samples[102:400] = []
    record.add(Gap(101, 400))
    assert found(record) == []


def test_srun_only_waits_for_a_job_that_hwcfg_cannot_see():
    record = run(400, lambda *_: IDLE)
    record.add(Process(0, 0, 1000, None, "srun"))
    explanation = explain([record])
    assert not explanation.findings and "srun hwcfg run" in explanation.notes[0].finding.remedy


def test_a_monitoring_loop_does_not_hide_a_stall():
    script = [Process(0, 0, 50, None, "bash"), Process(1, 0, 51, 0, "python")]
    sleeps = [Process(2 + n, 10 * n, 60 + n, 0, "sleep") for n in range(41)]
    ends = [Exit(sleep.id, sleep.time + 10, 0) for sleep in sleeps[:-1]]

    def behaviour(time, process):
        return {"written_bytes": 200} if process.name == "bash" else hanging(100)(time, process)

    record = run(405, behaviour, extra=[*script, *sleeps], deaths=ends, status="running")
    assert found(record) == ["stalled"]


def test_a_script_that_sleeps_and_a_trial_that_logs_are_not_stalled():
    script = [Process(0, 0, 50, None, "bash"), Process(1, 0, 51, 0, "sleep")]
    assert found(run(200, lambda *_: IDLE, extra=script, status="running")) == []

    def behaviour(time, process):
        return IDLE | {"written_bytes": 9 * process.id}

    assert (
        found(run(200, behaviour, extra=[Process(1, 0, 51, 0, "python")], status="running")) == []
    )


def test_a_node_that_waits_for_a_working_one_is_not_stalled():
    waiting = run(400, hanging(100), status="running")
    assert found(waiting, run(400, host="other", status="running")) == []
    assert found(waiting, run(400, hanging(100), host="other", status="running")) == ["stalled"] * 2


def trials(*spans):
    """Returns a script whose trainers, each with a worker, live for those spans of time."""
    extra, deaths = [Process(0, 0, 50, None, "bash")], []
    for number, (start, stop) in enumerate(spans):
        trainer = Process(1 + 2 * number, start, 100 + 2 * number, 0, "python")
        extra += [trainer, Process(trainer.id + 1, start, trainer.pid + 1, trainer.id, WORKER_NAME)]
        deaths += [Exit(process.id, stop, 0) for process in extra[-2:]]
    return {"extra": extra, "deaths": deaths}


def test_a_final_evaluation_script_does_not_make_a_run_input_bound():
    behaviour = starved({"cpu_ms": 990}, during=lambda time: time > 3000)
    assert found(run(3600, behaviour, **trials((0, 3000), (3000, 3601)))) == []


def test_a_sweep_of_short_input_bound_trials_is_found():
    spans = [(start, start + 47) for start in range(0, 1800, 47)]
    finding = only_finding(run(1800, starved({"cpu_ms": 990}), **trials(*spans)))
    assert finding.id == "input-bound" and "other training processes" in finding.message


def test_a_fork_server_is_not_taken_for_a_waiting_trainer():
    extra = [Process(1, 0, 51, 0, "python"), Process(2, 0, 52, 1, WORKER_NAME)]

    def behaviour(time, process):
        return IDLE if process.id == 1 else {"cpu_ms": 900}

    assert found(run(60, behaviour, extra=extra)) == []


def test_one_uneven_moment_in_a_long_run_is_no_straggler():
    behaviour = slow_rank(
        {"cpu_ms": 990}, {"cpu_ms": 300}, during=lambda time: 29_999 < time < 30_003
    )
    record = run(32_000, behaviour, ranks=3, status="running")
    assert found(record) == []


def test_a_warning_that_did_not_last_stays_as_a_note():
    record = run(100)
    record.add(Alert(60, "memory-running-out", "Memory runs out in 9 min."))
    ((_, note),) = explain([record]).notes
    assert note.id == "memory-running-out" and note.message.endswith("runs out in 9 min.")
