"""The findings about GPUs, for jobs that are played through the real sampler."""

import pytest

from hwcfg._watch.checks.registry import CHECKS as ALL_CHECKS
from hwcfg._watch.record import Exit, GpuHealth, Process
from support.gpu_runs import CHECKS, FIRST_PID, GIB, Run

HARDWARE, HOT, BRAKE, DRIVER = 1, 2, 4, 8


def test_the_checks_are_registered():
    assert set(CHECKS) <= set(ALL_CHECKS)


def test_gpus_that_mostly_wait_are_idle():
    run = Run(2, ranks=2).start().play(40, 12, 15)
    (finding,) = run.findings()
    assert finding[:2] == ("gpu-idle", "warning") and finding.gpus == finding.ranks == (0, 1)
    assert finding.message == (
        "GPUs 0-1 of ranks 0-1 ran kernels for only 12% to 15% of the 39 s in which the job held "
        "them."
    )
    assert run.ids(live=True) == [] and run.play(30).ids(live=True) == ["gpu-idle"]


def test_a_gpu_that_is_held_with_no_work_is_idle_only_after_a_long_time():
    run = Run().start().play(800, 0, step=10)
    assert run.ids() == []
    (finding,) = run.play(200, step=10).findings(live=True)
    assert "only 0% of the" in finding.message and "are on the GPU" in finding.remedy


def test_the_message_says_when_the_gpu_is_only_inferred_to_be_the_jobs():
    run = Run(container=True).start()
    run.cards[0].pids = []
    assert "because the memory in use rose" in run.play(40, 10).findings()[0].message


def loading():
    run = Run().start()
    for _ in range(30):
        run.cards[0].memory += GIB
        run.play(3, 10)
    return run


def compiling():
    run = Run().start()
    for number in range(1, 30):
        run.record.add(Process(number, run.now, number, 0, "ptxas"))
        run.play(3, 5)
    return run


def stray_context():
    run = Run(2).start()
    run.cards[0].memory = GIB // 2
    return run.play(1200, 0, 95, step=10)


def handed_over():
    run = Run(ranks=1).start().play(30, 95)
    run.record.add(Exit(1, run.now, 0))
    return run.play(300, 10, step=5)


def one_process():
    return Run(3).start().play(100, 95, 50, 95)


def sampling_server():
    run = Run(3, ranks=2).start()
    run.cards[2].pids = [FIRST_PID - 1]
    return run.play(100, 95, 95, 40)


SOUND = {
    "steady training": lambda: Run(4, ranks=4).start().play(100, 92, 99, 85, 95),
    "a long start-up": lambda: Run().start().play(200, 0, step=5).play(20, 95),
    "a slow warm-up": lambda: Run().start().play(100, 8).play(20, 95),
    "loading": loading,
    "compiling": compiling,
    "a long checkpoint": lambda: Run().start().play(20, 95).play(200, 0, step=5),
    "evaluation": lambda: Run().start().play(100, 95).play(120, 15),
    "too short to tell": lambda: Run().start().play(12, 10),
    "unknown use, as under MIG": lambda: Run().start().play(1200, None, step=10),
    "others' GPUs": lambda: Run(3).start(1).play(1200, 10, 95, 0, step=10),
    "a stray context": stray_context,
    "a GPU that the job has left": handed_over,
    "rank 0 saves": lambda: Run(3, ranks=3).start().play(30, 95).play(100, 0, 100, 100),
    "rank 0 evaluates": lambda: Run(3, ranks=3).start().play(50, 95).play(100, 90, 0, 0),
    "a short imbalance": lambda: Run(3, ranks=3).start().play(100, 95).play(80, 40, 100, 100),
    "pipeline stages": lambda: Run(3, ranks=3).start().play(100, 35, 65, 95),
    "two unlike GPUs": lambda: Run(2, ranks=2).start().play(100, 40, 75),
    "one process on unlike GPUs": one_process,
    "a GPU that serves no rank": sampling_server,
}


@pytest.mark.parametrize("job", SOUND)
def test_a_sound_job_has_no_finding(job):
    assert SOUND[job]().findings() == []


def test_granted_gpus_that_nothing_uses_get_a_note_in_a_long_job():
    run = Run(4, slurm=True).start(0).play(600, 95, 0, 0, 50, step=10)
    assert run.ids() == []
    (note,) = run.play(400, step=10).findings()
    assert (note.id, note.severity, note.gpus) == ("gpu-idle", "note", (1, 2))


def test_the_rank_that_the_others_spin_for_is_the_straggler():
    run = Run(4, ranks=4).start(3, 2, 1, 0)
    run.cards[0].pids += [FIRST_PID + rank for rank in range(3)]
    (finding,) = run.play(100, 20, 100, 99, 100).findings(live=True)
    assert (finding.id, finding.ranks, finding.gpus) == ("straggler", (3,), (0,))
    assert (
        "GPU 0 (0000:10:00.0) of rank 3 ran kernels 20% of the time, and the job's 3 other GPUs "
        "99% to 100%. A GPU that waits in NCCL"
    ) in finding.message


def test_the_one_gpu_that_is_busy_while_the_others_wait_is_the_straggler():
    (finding,) = Run(3, ranks=3).start().play(100, 50, 98, 55).findings()
    assert (finding.id, finding.ranks) == ("straggler", (1,)) and "clocks" in finding.remedy


def test_in_a_container_the_straggler_is_named_by_its_gpu_alone():
    run = Run(2, ranks=2, container=True).start()
    for card in run.cards:
        card.pids = []
    (finding,) = run.play(100, 100, 60).findings()
    assert (finding.id, finding.ranks, finding.gpus) == ("straggler", (), (1,))


@pytest.mark.parametrize(
    ("changes", "name", "severity", "words"),
    [
        ({"lost": True}, "gpu-lost", "error", "the GPU has fallen off the bus."),
        ({"ecc_uncorrected": 2}, "gpu-ecc-uncorrected", "error", "at least 2 uncorrected ECC"),
        ({"remap_pending": True}, "gpu-remap-pending", "warning", "a bad memory row is waiting"),
        ({"active_links": 16}, "gpu-links-down", "error", "16 NVLink or xGMI links are up, but 18"),
        ({"link_errors": 47}, "gpu-link-errors", "warning", "at least 7 NVLink errors occurred."),
        ({"pcie_replays": 509}, "gpu-pcie-replays", "warning", "500 PCIe replays occurred in 60 s"),
        ({"pcie_width": 4}, "gpu-narrow-pcie", "warning", "the PCIe link is x4, but it was x16"),
        ({"power_limit_w": 300}, "gpu-low-power-limit", "warning", "the power limit is 300 W, but"),
    ],
)
def test_a_fault_that_appears_on_the_jobs_gpu_is_reported(changes, name, severity, words):
    run = Run(2, ranks=1).start(1).play(400, 95, step=2)
    for card in run.cards:
        card.health |= changes
    (finding,) = run.play(200, step=2).findings(live=True)
    assert (finding.id, finding.severity) == (name, severity)
    assert (finding.gpus, finding.ranks) == ((1,), (0,)) and 400 < finding.time < 465
    assert finding.message.startswith(f"GPU 1 (0000:11:00.0): {words}")


@pytest.mark.parametrize(
    ("symptom", "seconds"), [({"error": 15}, 1), ({"busy": 0}, 1), ({"ecc": 1}, 10)]
)
def test_health_is_read_early_when_something_looks_wrong(symptom, seconds):
    run = Run().start().play(10, 95)
    (card,) = run.cards
    vars(card).update(symptom)
    card.health |= {"remap_failed": True, "ecc_uncorrected": symptom.get("ecc", 0)}
    assert "gpu-remap-failed" in run.play(seconds).ids()


def test_old_faults_and_normal_changes_are_not_reported():
    run = Run()
    (card,) = run.cards
    card.health |= {"ecc_uncorrected": 3, "remap_pending": True, "power_limit_w": 300}
    run.start().play(100, 95)
    card.health |= {"pcie_replays": 20, "ecc_corrected": 50, "persistence": False}
    run.play(200)
    card.health |= {"pcie_width": 2, "link_errors": 0}
    assert run.play(100, 0).findings() == []
    card.health["ecc_uncorrected"] = 4
    (finding,) = run.play(20).findings()
    assert "at least 1 uncorrected ECC memory error occurred" in finding.message


@pytest.mark.parametrize(
    ("bits", "name", "words"),
    [
        (HARDWARE, "gpu-slowdown", "the hardware is throttling the clocks."),
        (HARDWARE | HOT | DRIVER, "gpu-slowdown", "because of overheating."),
        (HARDWARE | BRAKE, "gpu-slowdown", "the power brake is throttling the clocks."),
        (DRIVER, "gpu-overheating", "because of high temperature."),
    ],
)
def test_a_slowdown_that_keeps_coming_back_is_reported_with_its_length(bits, name, words):
    run = Run().start().play(5, 95)
    for turn in range(16):
        assert turn != 8 or run.ids(live=True) == []
        run.cards[0].slowdowns = bits if turn % 2 == 0 else 0
        run.play(11)
    (finding,) = run.findings(live=True)
    assert (finding.id, finding.severity, finding.time) == (name, "warning", 9)
    assert finding.message.endswith(
        f"{words} That lasted for 80 s of the 3.0 min in which the job used it, in 8 episodes."
    )


def test_slowdown_bits_for_a_moment_or_on_an_idle_gpu_are_no_fault():
    run = Run().start().play(5, 95)
    for turn in range(200):
        run.cards[0].slowdowns = HARDWARE * (turn % 2)
        run.play(1)
    run.cards[0].slowdowns = DRIVER
    assert run.play(200, 0).findings() == []


def test_a_minute_of_slowdown_in_an_hour_does_not_persist():
    run = Run().start().play(3600, 95, step=10)
    run.cards[0].slowdowns = HARDWARE
    assert run.play(100, step=10).ids() == []
    assert run.play(120, step=10).ids() == ["gpu-slowdown"]


def test_a_hung_driver_is_an_error_until_it_answers_and_a_note_for_a_job_without_gpus():
    run, bystander = Run().start().play(60, 95), Run().play(60)
    for record in (run.record, bystander.record):
        record.add(GpuHealth(20.0, {"index": 0, "unresponsive": True}))
    (finding,) = run.findings()
    assert finding[:2] == ("gpu-driver-unresponsive", "error") and "for 42 s" in finding.message
    run.record.add(GpuHealth(55.0, {"index": 0, "unresponsive": False}))
    (finding,) = run.findings()
    assert finding.severity == "warning" and "for 35 s" in finding.message
    assert [finding.severity for finding in bystander.findings()] == ["note"]


def test_a_foreign_records_health_stays_text_and_breaks_nothing():
    run = Run().start().play(10, 95)
    run.record.gpus[0] = run.record.gpus[0]._replace(pci_bus_id="\x1b[2J{x}")
    for card in ({"index": [0]}, {"index": 0, "lost": "yes", "pcie_width": -1}):
        run.record.add(GpuHealth(11.0, card))
    run.record.add(GpuHealth(12.0, {"index": 0, "recovery_action": "\x1b[2J"}))
    (finding,) = run.findings()
    assert finding.id == "gpu-needs-recovery" and "\x1b" not in finding.message
