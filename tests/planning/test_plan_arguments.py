"""Tests hf_args(), model_args() and lora_args() under each version of transformers."""

import json
import sys

import pytest

import hwcfg
from support import sim
from support.models import CONFIGS
from support.plans import lines, plan
from support.process import evaluate

LLAMA = CONFIGS["llama-8b"]


def test_hf_args_match_the_plan():
    result = plan(27)
    arguments = result.hf_args()
    assert arguments["per_device_train_batch_size"] == result.micro_batch
    assert arguments["gradient_accumulation_steps"] == result.grad_accum
    assert arguments["optim"] == "adamw_torch_fused"
    assert arguments["bf16"] and arguments["gradient_checkpointing"] and not arguments["fp16"]
    assert arguments["fsdp_config"]["reshard_after_forward"]
    assert not plan(7).hf_args()["fsdp_config"]["reshard_after_forward"]
    assert not {"fsdp", "use_liger_kernel"} & plan(1).hf_args().keys()
    assert plan(1, precision="16-mixed").hf_args()["fp16"]


def test_hf_args_warn_of_a_plan_that_does_not_fit():
    with pytest.warns(RuntimeWarning, match="does not fit"):
        plan(70, 1, 24).hf_args()


@pytest.mark.parametrize(("loss", "whole_logits"), [("fused", True), ("chunked", False)])
def test_each_loss_selects_the_matching_liger_kernel(loss, whole_logits):
    arguments = plan(LLAMA, loss=loss).hf_args()
    kernels = {"cross_entropy": whole_logits, "fused_linear_cross_entropy": not whole_logits}
    assert (arguments["use_liger_kernel"], arguments["liger_kernel_config"]) == (True, kernels)


@pytest.mark.parametrize(
    ("version", "names"),
    [
        ("5.17.0", ["gradient"]),
        ("5.23.0.dev0", ["gradient", "activation"]),
        ("6.0.0rc1", ["activation"]),
    ],
)
def test_each_version_gets_the_keywords_that_it_needs(installed, version, names):
    installed(version)
    installed("1.15.0", "accelerate")
    arguments = plan(LLAMA, zero=3, checkpointing=True).hf_args()
    assert arguments["fsdp"] is True
    assert [key[: -len("_checkpointing")] for key in arguments if key.endswith("pointing")] == names


@pytest.mark.parametrize(
    ("package", "version", "oldest"),
    [
        ("transformers", "4.55.4", "5.17"),  # runs FSDP1
        ("transformers", "5.1.0", "5.17"),  # ignores sync_each_batch
        ("transformers", "5.16.1", "5.17"),
        ("accelerate", "1.13.0", "1.15"),  # leaves the weights and Adam's state in bfloat16
        ("accelerate", "1.14.0", "1.15"),  # cannot shard a tied model from torch 2.13
    ],
)
def test_a_sharded_plan_names_the_library_that_is_too_old(installed, package, version, oldest):
    installed(version, package)
    cause = f"needs {package} {oldest} or later; {package} {version} is installed"
    sharded = plan(LLAMA)
    assert cause in lines(sharded, "versions")[0]
    with pytest.raises(RuntimeError, match=cause):
        sharded.hf_args()
    assert "fsdp" not in plan(LLAMA, lora_rank=8).hf_args()


def test_an_unsharded_plan_runs_under_transformers_4(installed):
    installed("4.55.4")
    unsharded = plan(LLAMA, lora_rank=8)
    assert unsharded.hf_args()["gradient_checkpointing"] is False
    assert unsharded.model_args()["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("card", "zero", "dtype", "compute", "storage"),
    [
        ("T4", 0, "float32", "float16", "uint8"),
        ("H100", 0, "bfloat16", "bfloat16", "uint8"),
        ("H100", 3, "bfloat16", "bfloat16", "bfloat16"),
    ],
)
def test_quantized_weights_use_the_plans_compute_and_storage_dtypes(
    card, zero, dtype, compute, storage
):
    result = hwcfg.plan(1, gpu=card, gpu_count=2, zero=zero, lora_rank=8, quantization="nf4")
    arguments = json.loads(json.dumps(result.model_args()))
    quantization_config = arguments["quantization_config"]
    assert not zero or not result.hf_args()["fsdp_config"]["cpu_ram_efficient_loading"]
    assert arguments["dtype"] == result.dtype_name == dtype
    assert (
        quantization_config["bnb_4bit_compute_dtype"],
        quantization_config["bnb_4bit_quant_storage"],
    ) == (
        compute,
        storage,
    )


def test_an_unsharded_model_is_loaded_onto_the_ranks_own_gpu(tmp_path):
    rank = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
    env = sim.environment([sim.H100] * 2) | sim.torch_build(tmp_path) | rank
    whole, sharded = evaluate(
        "result = [hwcfg.plan(1, zero=zero).model_args() for zero in (0, 3)]", env=env
    )
    assert whole["device_map"] == {"": "cuda:1"} and "device_map" not in sharded


def test_lora_args_need_a_lora_rank():
    with pytest.raises(ValueError, match="lora_rank"):
        plan(1).lora_args()


def test_dtype_without_torch_suggests_dtype_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="dtype_name is 'bfloat16'"):
        _ = plan(1, lora_rank=8).dtype
