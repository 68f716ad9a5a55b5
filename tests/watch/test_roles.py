"""Which process is which rank, below launchers that pass on or withhold variables."""

from hwcfg._watch.record import Process
from hwcfg._watch.roles import Roles
from support.records import record_of


def labels(*processes):
    roles = Roles(record_of(*processes))
    return [roles.label(process.id).split(" (")[0] for process in processes]


def test_lightnings_first_process_is_local_rank_0():
    first, second = Process(0, 0, 1, None, "python"), Process(1, 0, 2, 0, "python", 1, 1)
    worker = Process(2, 0, 3, 0, "pt_data_worker")
    assert labels(first, second, worker) == [
        *("local rank 0", "local rank 1", "a loader worker of local rank 0")
    ]


def test_a_launcher_and_its_helpers_do_not_take_the_rank_that_they_inherited():
    assert labels(
        Process(0, 0, 1, None, "bash", 1, 8),
        Process(1, 0, 2, 0, "pt_elastic", 1, 8),
        Process(2, 0, 3, 0, "tee", 1, 8),
        Process(3, 0, 4, 1, "bash", 9, 0),
        Process(4, 0, 5, 3, "python", 9, 0),
        Process(5, 0, 6, 4, "wandb", 9, 0),
        Process(6, 0, 7, 3, "tee", 9, 0),
    ) == [
        *("the process 'bash'", "torchrun", "the process 'tee'"),
        *("rank 9", "rank 9", "the process 'wandb' of rank 9", "the process 'tee' of rank 9"),
    ]


def test_torchrun_on_a_master_pod_has_the_same_rank_as_its_first_child():
    assert labels(
        Process(0, 0, 1, None, "pt_elastic", 0, 0),
        Process(1, 0, 2, 0, "python", 0, 0),
        Process(2, 0, 3, 0, "python", 1, 0),
    ) == ["torchrun", "rank 0", "rank 1"]


def test_spawned_trainers_do_not_get_the_rank_of_their_slurm_task():
    assert labels(
        Process(0, 0, 1, None, "python", 1, 8),
        Process(1, 0, 2, 0, "python", 1, 8),
        Process(2, 0, 3, 0, "python", 1, 8),
        Process(3, 0, 4, 2, "pt_data_worker", 1, 8),
    ) == ["rank 1", "the process 'python'", "the process 'python'", "a loader worker"]
