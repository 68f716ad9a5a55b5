"""Which GPUs count as the job's, their running totals, and what the readings cost."""

import os

import pytest

from hwcfg._gpu.vendors.meter import ACTIVITY, COUNTERS, PROCESSES
from hwcfg._watch.record import GpuHealth, Remark
from support.gpu_runs import FIRST_PID, GIB, Run

HOSTS_PID = FIRST_PID + 999


def used(run):
    return [index for index, gpu in run.record.gpus.items() if gpu.used_since is not None]


def events(run, kind):
    return [event for event in run.record.events if isinstance(event, kind)]


def test_on_a_shared_machine_only_a_listed_process_makes_a_gpu_the_jobs():
    run = Run(3).play(2)
    run.cards[0].memory, run.cards[0].pids = 30 * GIB, [HOSTS_PID]
    run.cards[2].memory = GIB  # a desktop, which is no compute process
    assert used(run.play(20)) == []
    assert used(run.start(1).play(20)) == [1] and run.record.gpus[1][4:6] == (25, [0])


@pytest.mark.parametrize("pids", [[HOSTS_PID], [], None], ids=["the host's", "none", "unsupported"])
def test_in_a_container_memory_that_rises_and_stays_is_the_evidence(pids):
    run = Run(3, container=True)
    earlier, ours, brief = run.cards
    earlier.memory = 30 * GIB
    run.play(2)
    ours.memory, ours.pids, brief.memory = GIB, pids, GIB
    run.play(2)
    brief.memory = 0
    run.play(20)
    assert used(run) == [1] and run.record.gpus[1][4:6] == (3, [])


def test_in_a_container_a_process_that_is_not_the_jobs_explains_the_rise():
    run = Run(container=True).play(2)
    run.cards[0].memory, run.cards[0].pids = GIB, [os.getpid()]
    assert used(run.play(20)) == []


def test_a_guess_from_memory_is_withdrawn_once_the_driver_lists_the_job():
    run = Run(2, container=True).play(2)
    run.cards[0].memory = GIB
    assert used(run.play(10)) == [0]
    assert used(run.start(1).play(10)) == [1]


def test_an_attached_watch_never_guesses_and_says_what_it_cannot_know():
    run = Run(container=True, attached=True).play(2)
    run.cards[0].memory, run.cards[0].pids = 30 * GIB, [HOSTS_PID]
    (remark,) = events(run.play(30), Remark)
    assert used(run) == [] and "cannot tell which GPUs are the job's" in remark.text


def test_a_hidden_gpu_is_added_once_the_job_uses_it():
    run = Run(3, hidden=(0, 1)).start(1).play(20, 80)
    assert {i: gpu.pci_bus_id for i, gpu in run.record.gpus.items()} == {
        0: "0000:12:00.0",
        1: "0000:11:00.0",
    }
    assert used(run) == [1] and run.sampler.usage[1].busy_ms > 0
    assert "called GPU 1 here" in events(run, Remark)[0].text
    assert set(run.cards[0].calls) == {PROCESSES}


def test_use_is_a_running_total_that_leaves_out_gaps_and_unknown_readings():
    run = Run().play(11, 50).play(10, None).play(100, 100, step=100).play(10, 20)
    assert run.sampler.usage[0][1:3] == (7_000, 20_000)


def test_energy_follows_the_counter_and_the_power_across_a_reset():
    run = Run()
    (card,) = run.cards
    card.energy_mj = 9_000_000
    run.play(10)
    card.energy_mj += 2_000_000
    assert run.play(1).sampler.usage[0].energy_mj == 2_000_000
    card.energy_mj = 5
    assert run.play(10).sampler.usage[0].energy_mj == 3_000_000
    card.energy_mj = 1 << 60
    assert run.play(10).sampler.usage[0].energy_mj == 4_000_000


def test_without_a_counter_energy_comes_from_the_power_and_without_both_is_unknown():
    run = Run(2)
    run.cards[1].power_mw = None
    assert [usage.energy_mj for usage in run.play(31).sampler.usage] == [3_000_000, None]


def test_slow_calls_are_made_less_often_even_for_a_job_that_keeps_stopping():
    run = Run(2).start()
    for card in run.cards:
        card.costs = {ACTIVITY: 0.002, COUNTERS: 0.01, PROCESSES: 0.005, "health": 0.1}
    for _ in range(200):
        run.play(20, 90, step=2).play(20, 0, step=2)
    assert run.cpu_seconds / run.now < 0.0012
    assert run.sampler.usage[0].measured_ms > 0.99 * 1000 * run.now


def test_a_card_that_flaps_adds_only_a_few_entries():
    run = Run().start()
    (card,) = run.cards
    for turn in range(400):
        card.slowdowns, card.error = (3, 999) if turn % 2 else (0, 0)
        card.health |= {"active_links": 18 - turn % 3, "thermal_margin_c": turn % 7}
        card.health["link_errors"] += turn
        card.health["pcie_replays"] += turn
        run.play(40, 90, step=10)
    assert run.sampler.usage[0].slowdowns == 200 and card.calls.count("health") > 200
    assert len(events(run, GpuHealth)) < 20
