"""hf_args() raises if, and only if, Trainer would not run the ranks that were planned."""

import os
import sys
import types

import pytest

import hwcfg
from support import sim
from support.jobs import OPEN_MPI, SLURM, TORCHRUN
from support.process import evaluate

RENDEZVOUS = {"MASTER_ADDR": "head", "MASTER_PORT": 29500}
SRUN = SLURM | {"SLURM_JOB_ID": 7, "SLURM_STEP_NODELIST": "gpu098"}
HYDRA = {"PMI_RANK": 0, "PMI_SIZE": 8, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 8}
SAGEMAKER = {"SM_HOSTS": '["algo-1","algo-2"]', "SM_CURRENT_HOST": "algo-1"}
LIGHTNING = {"NODE_RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 8} | RENDEZVOUS


@pytest.fixture
def set_env(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def global_batch(plan):
    arguments = plan.hf_args()
    per_rank = arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"]
    return per_rank * int(os.environ.get("WORLD_SIZE", 1))


@pytest.mark.parametrize(
    "variables",
    [
        SRUN,
        SRUN | RENDEZVOUS,
        SRUN | RENDEZVOUS | {"RANK": 0, "WORLD_SIZE": 8},
        SRUN | RENDEZVOUS | {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_RANK": -1},
        OPEN_MPI | RENDEZVOUS,
        HYDRA | RENDEZVOUS,
        SAGEMAKER | RENDEZVOUS,
        LIGHTNING | {"LOCAL_WORLD_SIZE": 8},
    ],
)
def test_ranks_that_trainer_cannot_see_are_refused_until_they_are_exported(variables, set_env):
    set_env(variables)
    plan = hwcfg.plan(0.1, gpu="H100", global_batch=64)
    with pytest.raises(RuntimeError, match=r"launch\(\)\.torch_environ\(\)"):
        plan.hf_args()
    set_env(hwcfg.launch().torch_environ())
    assert plan.world_size > 1 and global_batch(plan) == 64


def test_on_the_cpu_trainer_reads_mpi_by_itself_but_not_slurm(set_env):
    set_env(SRUN | RENDEZVOUS)
    with pytest.raises(RuntimeError, match="torch_environ"):
        hwcfg.plan(0.01, device="cpu").hf_args()
    set_env(OPEN_MPI)
    assert hwcfg.plan(0.01, device="cpu", seq_len=8).hf_args()["ddp_backend"] == "gloo"


def test_a_lone_rank_on_the_cpu_keeps_a_second_copy_of_its_gradients(set_env):
    """With LOCAL_RANK set, accelerate wraps it in DistributedDataParallel."""
    alone = hwcfg.plan(0.01, device="cpu", micro_batch=1).memory
    set_env(hwcfg.launch().torch_environ() | {"LOCAL_RANK": 0})
    wrapped = hwcfg.plan(0.01, device="cpu", micro_batch=1).memory
    assert wrapped.peak_bytes - alone.peak_bytes == 4 * alone.parameters


def test_setting_local_rank_after_planning_fails_only_if_ddp_does_not_fit(set_env):
    job = {"device": "cpu", "seq_len": 8, "micro_batch": 1}
    roomy = hwcfg.plan(1, **job, ram_gib=64)
    tight = hwcfg.plan(1, **job, ram_gib=(roomy.memory.peak_bytes / 2**30 + 2) / 0.75)
    assert tight.fits and tight.hf_args()
    set_env({"LOCAL_RANK": 0})
    assert roomy.hf_args()
    with pytest.raises(RuntimeError, match="second copy of the gradients"):
        tight.hf_args()


def test_an_existing_process_group_needs_only_local_rank(set_env, monkeypatch):
    group = {"is_available": lambda: True, "is_initialized": lambda: True}
    distributed = types.SimpleNamespace(**group, get_world_size=lambda: 8)
    monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
    set_env(SRUN)
    plan = hwcfg.plan(0.1, gpu="H100")
    with pytest.raises(RuntimeError, match="without LOCAL_RANK, so"):
        plan.hf_args()
    set_env({"LOCAL_RANK": 0})
    assert plan.hf_args()["ddp_find_unused_parameters"] is False


def test_tasks_that_each_train_their_own_model_are_allowed(set_env):
    set_env(SRUN)
    assert global_batch(hwcfg.plan(0.01, device="cpu", world_size=1)) == 64


@pytest.mark.parametrize("planned", [1, 4, 16])
def test_a_world_size_other_than_the_launchers_is_refused(planned, set_env):
    plan = hwcfg.plan(0.1, gpu="H100", world_size=planned)
    set_env(TORCHRUN | RENDEZVOUS)
    with pytest.raises(RuntimeError, match=f"world_size={planned} and Trainer would have 8"):
        plan.hf_args()


def test_trainer_does_not_shard_on_the_cpu(set_env):
    set_env(TORCHRUN | RENDEZVOUS)
    with pytest.raises(RuntimeError, match="shards only on GPUs"):
        hwcfg.plan(0.01, device="cpu", zero=3).hf_args()


def test_several_gpus_without_a_launcher_are_refused(tmp_path):
    code = """
        import os

        def outcome(**keywords):
            try:
                hwcfg.plan(0.1, **keywords).hf_args()
            except RuntimeError as error:
                return str(error)

        refused = [outcome(), outcome(ram_gib=512), outcome(gpu_count=1)]
        too_few = [outcome(gpu_count=4), outcome(world_size=4)]
        accepted = [outcome(gpu="H100"), outcome(gpu_count=8), outcome(device="cpu")]
        os.environ["CUDA_VISIBLE_DEVICES"] = "2"
        result = refused, too_few, [*accepted, outcome()]
    """
    env = sim.environment([sim.H100] * 4) | sim.torch_build(tmp_path)
    refused, too_few, accepted = evaluate(code, env=env)
    for message in refused:
        assert "torchrun --nproc-per-node 4" in message and "CUDA_VISIBLE_DEVICES" in message
    for message in too_few:
        assert "world_size=4 and Trainer would have 1" in message
    assert accepted == [None] * 4
