"""vLLM's own rules, as its release 0.36 applied them without a GPU.

vllm_caches.jsonl has the bytes that its cache planner gave one request, on an H100 that was mocked.
Each refusal below is one that its configuration or its models' constructors raised, or that stands
in their source.
"""

import json
import re

import pytest

import hwcfg
from hwcfg._model.formulas.families import FAMILIES
from support import REPOSITORY
from support.models import CONFIGS, tiny
from support.plans import lines

CACHES = [
    *map(json.loads, (REPOSITORY / "tests/planning/vllm_caches.jsonl").read_bytes().splitlines())
]
# A chunk of attention is planned as a sliding window, and a recurrent state in float32.
MOST_EXCESS = {"llama4": 1.02, "falconh1": 1.35, "mamba2": 2}


def plan(model=CONFIGS["llama-8b"], stored=None, **keywords):
    config = model | {"quantization_config": stored}
    return hwcfg.plan_inference(
        config, **{"context": 64, "engine": "vllm", "gpu": "H100"} | keywords
    )


@pytest.mark.parametrize("case", CACHES, ids=lambda case: case["name"])
def test_a_request_takes_the_blocks_that_vllm_gives_it(case):
    if case["config"]["model_type"] not in FAMILIES:
        pytest.importorskip("torch")
        pytest.importorskip("transformers", "5.27")
    job = {"context": case["context"], "gpu_count": case["tensor_parallel"], "dtype": "bfloat16"}
    result, kind = (
        plan(case["config"], **job, kv_dtype=case["kv_dtype"]),
        case["name"].split("-")[0],
    )
    assert 1 <= result.kv_bytes / case["request_bytes"] <= MOST_EXCESS.get(kind, 1)
    if kind == "mamba2":  # A request is one block, and there may be no more sequences than blocks.
        assert result.max_num_seqs == result.max_tokens // case["context"] < 1024


GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gpu": "V100-32GB"}, "compute capability 7.5 or later"),
        ({"gpu": "T4", "kv_dtype": "fp8"}, "8.0 or later for this cache in fp8"),
        ({"gpu": "T4", "stored": {"quant_method": "mxfp4"}}, "8.0 or later for MXFP4 weights"),
        ({"stored": {"quant_method": "mxfp4"}, "dtype": "float16"}, "mxfp4 weights in float16"),
        ({"model": CONFIGS["gemma3-4b"], "stored": AWQ, "gpu": "T4"}, "awq weights in float32"),
        ({"stored": {"load_in_4bit": True}, "gpu_count": 2}, "cannot share bitsandbytes"),
        ({"model": CONFIGS["phi3-14b"], "gpu_count": 5}, "the model's vocabulary of 100352"),
        ({"model": tiny("llama", n_groups=2), "gpu_count": 4}, "the model's n_groups of 2"),
        (
            {"model": CONFIGS["qwen2-0.5b"], "stored": AWQ, "gpu_count": 2},
            "896 inputs of self_attn.o_proj into whole groups of 128",
        ),
    ],
)
def test_what_vllm_would_refuse_is_an_error(keywords, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        plan(**keywords)


def test_what_vllm_accepts_is_planned():
    assert plan(stored={"quant_method": "fp8"}, gpu="T4").fits
    assert plan(CONFIGS["qwen3-moe-30b"], AWQ, gpu_count=8).fits
    scaled = tiny("llama", max_position_embeddings=16, rope_scaling={"type": "linear", "factor": 4})
    assert plan(scaled).fits
    result = plan(stored={"quant_method": "fbgemm_fp8"})
    assert result.vllm_args()["allow_deprecated_quantization"] is True
    assert lines(result, "flags for vllm serve")[0].endswith(" --allow-deprecated-quantization")


def test_blackwell_pads_each_gpus_part_of_an_expert():
    """Eight GPUs get 96 columns each, which become 128."""
    hopper, blackwell = (plan(CONFIGS["qwen3-moe-30b"], gpu=gpu) for gpu in ("8xH100", "8xB200"))
    assert blackwell.weights_bytes - hopper.weights_bytes == 48 * 128 * 3 * 2048 * 32 * 2


def test_a_format_that_vllm_dropped_is_a_warning_where_its_release_is_not_known():
    assert not lines(plan(stored=GPTQ), "vLLM's release")
    [warning] = lines(plan(stored=GPTQ | {"desc_act": True}), "vLLM's release")
    assert warning.startswith("vLLM 0.36 no longer runs GPTQ with desc_act")
    in_capitals = GPTQ | {"quant_method": "GPTQ", "desc_act": True}
    assert lines(plan(stored=in_capitals), "vLLM's release") == [warning]
