"""plan() on detected hardware: simulated GPUs, and stand-ins for the CPUs, RAM and Apple's GPU."""

import types

import pytest

import hwcfg
from hwcfg import _facts, _gpu
from support import sim
from support.models import CONFIGS, GIB
from support.process import evaluate

JOB = {"seq_len": 1024, "global_batch_tokens": 1024 * 1024}


@pytest.fixture
def plan_on(tmp_path):
    def run(cards, model=1, env=None, cuda="13.0", **pins):
        build = sim.torch_build(tmp_path, cuda=cuda)
        code = f"result = hwcfg.plan({model!r}, **{JOB | pins!r}).to_dict()"
        changes = {**sim.environment(cards), **build, **(env or {})}
        return types.SimpleNamespace(**evaluate(code, env=changes))

    return run


def torchrun(rank, world_size, local_world_size):
    return {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": rank % local_world_size,
        "LOCAL_WORLD_SIZE": local_world_size,
    }


def test_accumulation_counts_the_gpus_of_every_node(plan_on):
    """Lightning-AI/litgpt#1927: counting one node's GPUs doubled the global batch."""
    plan = plan_on([sim.H100] * 8, env=torchrun(0, 16, 8), micro_batch=16)
    assert (plan.device, plan.world_size, plan.grad_accum) == ("cuda", 16, 4)


def test_ranks_agree_whatever_their_card_and_its_free_memory(plan_on):
    first = plan_on([sim.H100, sim.L4], env=torchrun(0, 2, 2))
    second = plan_on([sim.H100.but(used_mib=70000), sim.L4], env=torchrun(1, 2, 2))
    assert first == second
    assert first.capacity_bytes == sim.L4.total_bytes


def test_one_card_without_bfloat16_decides_the_precision(plan_on):
    assert plan_on([sim.A100]).precision == "bf16-mixed"
    assert plan_on([sim.A100, sim.T4]).precision == "16-mixed"


def test_an_old_card_has_no_fused_kernel_for_grouped_keys(plan_on):
    unmasked = CONFIGS["mistral-250m"] | {"sliding_window": None}  # a window would be a mask
    job = {"model": unmasked, "attention_mask": False, "micro_batch": 1}
    old, new = (plan_on([card], **job).memory["peak_bytes"] for card in (sim.T4, sim.L4))
    assert old - new > 12 * 32 * 1024 * 1024 * 4  # each layer's and head's float32 scores


def test_without_a_launcher_one_gpu_is_used_and_the_rest_are_pointed_out(plan_on):
    plan = plan_on([sim.H100] * 4)
    assert plan.world_size == 1
    assert any("torchrun --nproc-per-node 4" in line for line in plan.reasons)
    assert plan_on([sim.H100] * 4, gpu_count=4).world_size == 4


def test_ranks_that_share_a_card_share_its_memory(plan_on):
    assert (
        plan_on([sim.H100] * 2, env=torchrun(0, 4, 4)).capacity_bytes == sim.H100.total_bytes // 2
    )
    assert plan_on([sim.H100], env=torchrun(0, 4, 4)).capacity_bytes == sim.H100.total_bytes


def test_a_cpu_build_of_torch_plans_for_the_cpu_unless_told(plan_on):
    plan = plan_on([sim.H100], cuda=None)
    assert (plan.device, plan.precision) == ("cpu", "32-true")
    assert any("cannot drive the GPU" in line for line in plan.reasons)
    assert plan_on([sim.H100], cuda=None, device="cuda").capacity_bytes == sim.H100.total_bytes


def test_unified_memory_is_planned_against_ram(plan_on):
    plan = plan_on([sim.GB10], ram_gib=2)
    assert (plan.device, plan.capacity_bytes, plan.budget_bytes) == ("cuda", 2 * GIB, GIB // 2)


def test_flash_attention_is_chosen_where_every_card_runs_it(plan_on, tmp_path):
    assert plan_on([sim.H100]).attn_implementation == "sdpa"
    for module in ("flash_attn", "flash_attn_2_cuda"):
        (tmp_path / f"{module}.py").write_text("raise ImportError\n")
    assert plan_on([sim.H100]).attn_implementation == "flash_attention_2"
    assert plan_on([sim.H100], precision="32-true").attn_implementation == "sdpa"
    assert plan_on([sim.H100, sim.T4]).attn_implementation == "sdpa"


@pytest.fixture
def host(monkeypatch):
    """12 usable CPUs and 32 GiB of usable RAM, of which little is free, and no GPU."""
    survey = types.SimpleNamespace(gpus=())
    memory = hwcfg.Memory(total_bytes=512 * GIB, usable_bytes=32 * GIB, usable_available_bytes=GIB)
    monkeypatch.setattr(_gpu, "Survey", lambda: survey)
    cpu = hwcfg.Cpu(logical=12, affinity=tuple(range(12)), usable=12)
    monkeypatch.setattr(_facts, "cpu", lambda: cpu)
    monkeypatch.setattr(_facts, "memory", lambda: memory)
    return survey


def test_cpu_ranks_share_usable_ram_and_cpus(host, monkeypatch):
    alone = hwcfg.plan(0.125, **JOB)
    assert (alone.device, alone.capacity_bytes, alone.num_threads) == ("cpu", 32 * GIB, 12)
    for name, value in torchrun(5, 8, 4).items():
        monkeypatch.setenv(name, str(value))
    rank = hwcfg.plan(0.125, **JOB)
    assert (rank.world_size, rank.capacity_bytes, rank.num_threads) == (8, 8 * GIB, 3)
    assert rank.zero == 0 and rank.hf_args()["use_cpu"]


def test_a_slurm_tasks_own_cpus_are_not_divided_again(host, monkeypatch):
    step = {"STEP_ID": 0, "PROCID": 0, "NTASKS": 4, "TASKS_PER_NODE": 4, "CPUS_PER_TASK": 12}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    bound = hwcfg.Cpu(logical=128, affinity=tuple(range(12)), usable=12)
    monkeypatch.setattr(_facts, "cpu", lambda: bound)
    assert hwcfg.plan(0.125, **JOB).num_threads == 12


@pytest.mark.parametrize(("bf16", "precision"), [(True, "bf16-mixed"), (False, "16-mixed")])
def test_apple_silicon_plans_against_ram(host, bf16, precision):
    host.gpus = (hwcfg.Gpu(vendor="apple", total_bytes=32 * GIB, bf16=bf16, unified_memory=True),)
    plan = hwcfg.plan(0.125, **JOB)
    assert (plan.device, plan.precision, plan.budget_bytes) == ("mps", precision, 23 * GIB)
    assert hwcfg.plan(0.125, **JOB, world_size=2).device == "cpu"


def test_absent_or_unreadable_hardware_asks_for_its_size(host, monkeypatch):
    with pytest.raises(hwcfg.DeviceError, match="gpu_memory_gib"):
        hwcfg.plan(1, **JOB, device="cuda")
    with pytest.raises(ValueError, match="gpu_memory_gib"):
        hwcfg.plan(1, **JOB, gpu_count=8)
    monkeypatch.setattr(_facts, "memory", hwcfg.Memory)
    with pytest.raises(ValueError, match="ram_gib"):
        hwcfg.plan(1, **JOB)
    host.gpus = (hwcfg.Gpu(vendor="nvidia"),)
    with pytest.raises(ValueError, match="cannot be read; give it as gpu_memory_gib"):
        hwcfg.plan(1, **JOB, device="cuda")


def test_planning_imports_no_framework():
    code = f"""
        import sys
        hwcfg.plan(1, **{JOB!r}).to_dict()
        result = sorted({{"torch", "numpy", "transformers", "socket", "rich"}} & set(sys.modules))
    """
    assert evaluate(code) == []
