"""Tests plan() on detected hardware: simulated GPUs, and fake CPUs, RAM and Apple GPUs."""

import types

import pytest

import hwcfg
from hwcfg import _core
from hwcfg._machine import facts
from support import sim, stand_ins
from support.models import CONFIGS, GIB
from support.plans import lines
from support.process import evaluate
from support.roots import kfd, machine, write_files

JOB = {"seq_len": 1024, "global_batch_tokens": 1024 * 1024}


@pytest.fixture
def plan_on(tmp_path):
    def run(cards, model=1, env=None, cuda="13.0", **pins):
        keywords = JOB | {"ram_gib": 1024} | pins
        build = sim.torch_build(tmp_path, cuda=cuda)
        code = f"result = hwcfg.plan({model!r}, **{keywords!r}).to_dict()"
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
    assert vars(first) | {"reasons": None} == vars(second) | {"reasons": None}
    assert first.capacity_bytes == sim.L4.total_bytes


def test_one_card_without_bfloat16_decides_the_precision(plan_on):
    assert plan_on([sim.A100]).precision == "bf16-mixed"
    assert plan_on([sim.A100, sim.T4], env=torchrun(0, 2, 2)).precision == "16-mixed"


def test_an_old_card_has_no_fused_kernel_for_grouped_keys(plan_on):
    unmasked = CONFIGS["mistral-250m"] | {"sliding_window": None}  # a window would be a mask
    job = {"model": unmasked, "attention_mask": False, "micro_batch": 1}
    old, new = (plan_on([card], **job).memory["peak_bytes"] for card in (sim.T4, sim.L4))
    assert old - new > 12 * 32 * 1024 * 1024 * 4  # each layer's and head's float32 scores


def test_without_a_launcher_one_gpu_is_used_and_torchrun_is_suggested(plan_on):
    plan = plan_on([sim.H100] * 4)
    assert plan.world_size == 1
    assert any("torchrun --nproc-per-node 4" in line for line in plan.reasons)
    assert plan_on([sim.H100] * 4, gpu_count=4).world_size == 4


def test_ranks_that_share_a_card_share_its_memory(plan_on):
    assert (
        plan_on([sim.H100] * 2, env=torchrun(0, 4, 4)).capacity_bytes == sim.H100.total_bytes // 2
    )
    assert plan_on([sim.H100], env=torchrun(0, 4, 4)).capacity_bytes == sim.H100.total_bytes


def test_a_cpu_build_of_torch_plans_for_the_cpu_unless_device_is_cuda(plan_on):
    plan = plan_on([sim.H100], cuda=None)
    assert (plan.device, plan.precision) == ("cpu", "32-true")
    assert any("cannot drive the GPU" in line for line in plan.reasons)
    assert plan_on([sim.H100], cuda=None, device="cuda").capacity_bytes == sim.H100.total_bytes


def test_unified_memory_is_planned_against_ram(plan_on):
    plan = plan_on([sim.GB10], ram_gib=2)
    assert (plan.device, plan.capacity_bytes, plan.budget_bytes) == ("cuda", 2 * GIB, GIB // 2)


def test_flash_attention_is_chosen_only_if_every_card_supports_it(plan_on, tmp_path):
    assert plan_on([sim.H100]).attn_implementation == "sdpa"
    for module in ("flash_attn", "flash_attn_2_cuda"):
        (tmp_path / f"{module}.py").write_text("raise ImportError\n")
    assert plan_on([sim.H100]).attn_implementation == "flash_attention_2"
    assert plan_on([sim.H100], precision="32-true").attn_implementation == "sdpa"
    assert plan_on([sim.H100, sim.T4], env=torchrun(0, 2, 2)).attn_implementation == "sdpa"


def test_a_plan_counts_only_the_cards_that_its_ranks_use(plan_on):
    plan = plan_on([sim.H100, sim.T4])
    assert (plan.capacity_bytes, plan.precision) == (sim.H100.total_bytes, "bf16-mixed")
    assert not any("torchrun" in line for line in plan.reasons)


def test_a_card_that_torch_does_not_support_is_skipped(plan_on):
    plan = plan_on([sim.V100, sim.H100], env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert (plan.capacity_bytes, plan.precision) == (sim.H100.total_bytes, "bf16-mixed")
    assert "cannot drive every visible GPU" in lines(plan, "device=cuda")[0]


def test_a_plan_mentions_a_larger_card_that_stays_idle(plan_on):
    plan = plan_on([sim.T4, sim.H100], env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert plan.capacity_bytes == sim.T4.total_bytes
    assert "hide cuda:0" in lines(plan, "device")[0]


def test_a_plan_mentions_a_card_that_is_nearly_full(plan_on):
    idle, busy = (plan_on([sim.H100.but(used_mib=used)]) for used in (4, 78000))
    assert not lines(idle, "free memory")
    assert "cuda:0 has only 3.0 GiB of 79.2 GiB free" in lines(busy, "free memory")[0]


def test_without_a_launcher_the_first_remedy_is_to_use_all_local_gpus(plan_on):
    plan = plan_on([sim.H100] * 8, model=CONFIGS["llama-8b"])
    remedies = lines(plan, "would fit")
    assert remedies[0] == "this node's 8 GPUs (2 would do), by torchrun --nproc-per-node 8"
    assert not any("like these" in line for line in remedies)


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


NODE = {"gpu": "H100", "gpu_count": 8}


@pytest.mark.parametrize("variables", [{"WORLD_SIZE": 16}, torchrun(9, 16, 8)])
def test_a_described_node_takes_its_world_size_from_the_launcher(monkeypatch, variables):
    set_variables(monkeypatch, variables)
    plan = hwcfg.plan(1, **JOB, **NODE, micro_batch=16)
    assert (plan.world_size, plan.grad_accum) == (16, 4)


def test_a_plan_warns_if_world_size_differs_from_the_launchers(monkeypatch):
    set_variables(monkeypatch, torchrun(0, 16, 8))
    assert not lines(hwcfg.plan(1, **JOB, **NODE, world_size=16), "world_size")
    (warning,) = lines(hwcfg.plan(1, **JOB, **NODE, world_size=8), "world_size")
    assert "torchrun started 16 ranks" in warning


def test_world_size_is_required_if_the_launcher_does_not_give_it(monkeypatch):
    set_variables(monkeypatch, {"PALS_RANKID": 5, "PALS_LOCAL_RANKID": 1})
    with pytest.raises(ValueError, match=r"does not say how many ranks.*give world_size"):
        hwcfg.plan(1, **JOB, **NODE)
    assert hwcfg.plan(1, **JOB, **NODE, world_size=32).global_batch == 1024


@pytest.fixture
def host(monkeypatch):
    """Fakes a host with 12 CPUs, 32 GiB of RAM that the ranks share, and no GPU."""
    limits = {"shared_bytes": 32 * GIB, "own_bytes": None}
    cpu = hwcfg.Cpu(logical=12, affinity=tuple(range(12)), usable=12)
    stand_ins.no_nvidia(monkeypatch)
    monkeypatch.setattr(facts, "cpu", lambda: cpu)
    monkeypatch.setattr(_core, "memory_limits", lambda root: limits)
    return limits


def test_cpu_ranks_share_usable_ram_and_cpus(host, monkeypatch):
    alone = hwcfg.plan(0.125, **JOB)
    assert (alone.device, alone.capacity_bytes, alone.num_threads) == ("cpu", 32 * GIB, 12)
    set_variables(monkeypatch, torchrun(5, 8, 4) | {"MASTER_ADDR": "head", "MASTER_PORT": 29500})
    rank = hwcfg.plan(0.01, **JOB)
    assert (rank.world_size, rank.capacity_bytes, rank.num_threads) == (8, 8 * GIB, 3)
    assert rank.zero == 0 and rank.hf_args()["use_cpu"]


def test_cpu_ranks_are_assumed_to_share_this_node_if_the_layout_is_unknown(host, monkeypatch):
    set_variables(monkeypatch, {"RANK": 3, "WORLD_SIZE": 4})
    plan = hwcfg.plan(0.125, **JOB)
    assert plan.capacity_bytes == 8 * GIB and "assumed to have 4" in lines(plan, "world_size=4")[0]


def test_a_ulimit_applies_to_each_rank_separately(host, monkeypatch, only_loading):
    set_variables(monkeypatch, torchrun(0, 4, 4))
    host["own_bytes"] = 6 * GIB
    assert hwcfg.plan(0.125, **JOB).capacity_bytes == 6 * GIB
    loading = hwcfg.plan(3, **JOB, gpu="H100", zero=3)
    assert not loading.fits and "ulimit allows 6.0 GiB" in lines(loading, "host RAM")[0]
    assert lines(loading, "would fit")[-1] == "ulimit -v and -d of at least 13 GiB"


def test_a_slurm_tasks_own_cpus_are_not_divided_again(host, monkeypatch):
    step = {"STEP_ID": 0, "PROCID": 0, "NTASKS": 4, "TASKS_PER_NODE": 4, "CPUS_PER_TASK": 12}
    set_variables(monkeypatch, {f"SLURM_{name}": value for name, value in step.items()})
    bound = hwcfg.Cpu(logical=128, affinity=tuple(range(12)), usable=12)
    monkeypatch.setattr(facts, "cpu", lambda: bound)
    assert hwcfg.plan(0.125, **JOB).num_threads == 12


def test_a_described_node_has_neither_this_machines_cpus_nor_its_ram(host):
    plan = hwcfg.plan(13, **JOB, **NODE)
    assert plan.fits and plan.host_bytes > 32 * GIB
    assert (plan.num_threads, plan.dataloader_workers) == (4, 4)


@pytest.mark.parametrize(("darwin", "precision"), [("23.0", "bf16-mixed"), ("22.0", "16-mixed")])
def test_apple_silicon_plans_against_ram(host, monkeypatch, darwin, precision):
    stand_ins.mac(monkeypatch, "arm64", darwin)
    plan = hwcfg.plan(0.125, **JOB)
    assert (plan.device, plan.precision, plan.budget_bytes) == ("mps", precision, 23 * GIB)
    assert hwcfg.plan(0.125, **JOB, world_size=2).device == "cpu"


def radeons(*cards):
    """Returns KFD's files. Each card is (gfx version, bytes, CPU cores if it is integrated)."""
    files = kfd(*({"gfx_target_version": gfx, "cpu_cores_count": cores} for gfx, _, cores in cards))
    for number, (_, size, _) in enumerate(cards, 1):
        bank = f"sys/class/kfd/kfd/topology/nodes/{number}/mem_banks/0/properties"
        files[bank] = f"heap_type 1\nsize_in_bytes {size}"
    return files


RADEON, INTEGRATED = (110000, 24 * GIB, 0), (100306, GIB // 2, 16)


def test_a_discrete_radeon_is_preferred_to_integrated_graphics(monkeypatch, tmp_path):
    """This setup was reported in ollama/ollama#2054."""
    stand_ins.amd(monkeypatch, tmp_path, radeons(RADEON, INTEGRATED))
    assert len(hwcfg.gpus()) == 2
    plan = hwcfg.plan(7, **JOB)
    assert (plan.capacity_bytes, plan.precision) == (24 * GIB, "bf16-mixed")
    assert not any("torchrun" in line for line in plan.reasons)


@pytest.mark.parametrize(("ram_gib", "capacity_gib"), [(31, 96), (124, 96)])
def test_memory_that_the_firmware_reserves_for_the_gpu_is_its_capacity(
    tmp_path, ram_gib, capacity_gib
):
    """This Strix Halo setup was reported in magnitudedev/magnitude#44."""
    files = radeons((110501, 96 * GIB, 32)) | {"proc/meminfo": f"MemTotal: {ram_gib << 20} kB"}
    plan = hwcfg.plan(1, **JOB, sysroot=write_files(tmp_path, files))
    assert (plan.device, plan.capacity_bytes) == ("cuda", capacity_gib * GIB)
    assert (plan.host_bytes is None) == (ram_gib > 96)


def test_a_capture_is_planned_with_a_rank_on_each_gpu(tmp_path, monkeypatch):
    set_variables(monkeypatch, torchrun(0, 4, 4))
    root = write_files(tmp_path, machine(6) | radeons(INTEGRATED, RADEON, RADEON))
    plan = hwcfg.plan(1, **JOB, sysroot=root)
    assert (plan.world_size, plan.capacity_bytes, plan.precision) == (2, 24 * GIB, "bf16-mixed")
    assert (plan.num_threads, plan.dataloader_workers) == (1, 2)
    assert "a node has 64.0 GiB" in lines(plan, "host RAM")[0]
    assert hwcfg.plan(1, **JOB, sysroot=root, device="cpu").capacity_bytes == 64 * GIB


def test_missing_or_unreadable_hardware_raises_an_error_that_asks_for_its_size(
    host, monkeypatch, tmp_path
):
    with pytest.raises(hwcfg.DeviceError, match="gpu_memory_gib"):
        hwcfg.plan(1, **JOB, device="cuda")
    with pytest.raises(ValueError, match="gpu_memory_gib"):
        hwcfg.plan(1, **JOB, gpu_count=8)
    host["shared_bytes"] = None
    with pytest.raises(ValueError, match="ram_gib"):
        hwcfg.plan(1, **JOB)
    stand_ins.amd(monkeypatch, tmp_path, radeons((110000, "", 0)))
    with pytest.raises(ValueError, match=r"cannot be read.*gpu_memory_gib, and gpu_count"):
        hwcfg.plan(1, **JOB, device="cuda")


def test_planning_imports_no_framework():
    code = f"""
        import sys
        plan = hwcfg.plan(1, **{JOB!r}, lora_rank=8)
        plan.to_dict(), plan.hf_args(), plan.model_args(), plan.lora_args(), str(plan)
        result = sorted({{"torch", "numpy", "transformers", "socket", "rich"}} & set(sys.modules))
    """
    assert evaluate(code) == []
