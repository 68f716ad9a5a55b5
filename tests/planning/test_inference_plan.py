"""plan_inference() with either engine: its sizes, its limits, its remedies and its errors."""

import ast
import json
import pickle
import random
import re

import pytest

import hwcfg
from hwcfg._cli import main
from support.models import CONFIGS, GIB, tiny
from support.plans import lines

LLAMA_8B = CONFIGS["llama-8b"] | {"max_position_embeddings": 131072}
ENGINES = ("transformers", "vllm")


def plan(model=LLAMA_8B, **keywords):
    return hwcfg.plan_inference(model, **{"context": 8192, "gpu": "H100"} | keywords)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_8b_model_for_16_users_at_32k_holds_79_gib(engine):
    """A token has 32 layers x 2 x 8 heads x 128 elements x 2 bytes, which is 128 KiB."""
    result = plan(context=32768, concurrency=16, engine=engine)
    assert result.kv_bytes == 64 * GIB
    assert result.weights_bytes == pytest.approx(2 * 8_030_261_248, rel=0.003)
    assert not result.fits and result.peak_bytes == sum(result.breakdown.values())


def test_vllm_splits_weights_and_cache_and_copies_key_heads_that_are_too_few():
    one, two, sixteen = (plan(engine="vllm", gpu_count=count) for count in (1, 2, 16))
    assert (two.kv_bytes, sixteen.kv_bytes) == (one.kv_bytes // 2, one.kv_bytes // 8)
    # Halving the GPUs' part again leaves each with a whole key head of k_proj and v_proj.
    eight, keys = plan(engine="vllm", gpu_count=8), 32 * 2 * 128 * 4096 * 2
    assert 2 * sixteen.weights_bytes - eight.weights_bytes > keys + (32 << 20)
    assert two.weights_bytes == pytest.approx(one.weights_bytes / 2, rel=0.01)
    assert plan(engine="vllm", kv_dtype="fp8").kv_bytes == one.kv_bytes // 2


def test_vllm_args_pin_everything_that_the_plan_counted_on():
    result = plan(engine="vllm", gpu="2xL40S", kv_dtype="fp8", gpu_memory_utilization=0.8)
    assert result.vllm_args() == {
        "tensor_parallel_size": 2,
        "max_model_len": 8192,
        "dtype": "bfloat16",
        "kv_cache_dtype": "fp8",
        "gpu_memory_utilization": 0.8,
        "max_num_seqs": 256,
        "max_num_batched_tokens": 2048,
    }
    assert (
        "--tensor-parallel-size=2 --max-model-len=8192" in lines(result, "flags for vllm serve")[0]
    )
    assert plan(engine="vllm", context=64, concurrency=3000).vllm_args()["max_num_seqs"] == 3000


def test_vllm_cannot_have_the_memory_that_the_cuda_context_takes():
    result = plan(engine="vllm", gpu_memory_utilization=1)
    assert (result.fits, result.max_tokens) == (False, 0)
    assert lines(result, "would fit")[0] == "gpu_memory_utilization=0.95"


def test_a_layer_keeps_its_whole_cache_if_the_config_lists_it_as_full_attention():
    mistral = tiny("mistral", sliding_window=16, num_key_value_heads=8)
    listed = mistral | {"layer_types": ["full_attention", "sliding_attention"]}
    token_bytes = 2 * 8 * 4 * 2
    assert plan(mistral, context=1000).kv_bytes == (16 + 16) * token_bytes
    assert plan(listed, context=1000).kv_bytes == (1000 + 16) * token_bytes


def test_a_window_holds_the_whole_prompt_until_the_first_new_token():
    result = plan(tiny("mistral", sliding_window=16, num_key_value_heads=8), context=1000)
    assert result.breakdown["cache"] == result.kv_bytes * 999 // 16


def test_without_a_flash_kernel_a_layer_with_no_mask_keeps_the_scores_of_its_grouped_keys():
    """Gemma 3's full layers have no mask, and nor does a prompt that is within Mistral's window."""
    gemma = plan(CONFIGS["gemma3-4b"], gpu="T4").breakdown["activations"]
    assert gemma > 2 * 4 * 8 * 8191 * 8191
    mistral = plan(CONFIGS["mistral-7b"] | {"sliding_window": 4096}, gpu="T4")
    assert mistral.breakdown["activations"] > 2 * 4 * 32 * 4095 * 4095


def test_experts_are_copied_as_they_are_stacked_and_for_a_small_batch():
    loading = plan(CONFIGS["mixtral-8x7b"], gpu="H200", context=8)
    assert loading.peak_moment == "loading"
    assert loading.breakdown["buffers"] == 2 * (8 * 2 * 14336 * 4096 * 2)
    decoding = plan(CONFIGS["mixtral-8x7b"], gpu="B200", prompt_len=1, concurrency=8)
    assert decoding.peak_moment == "decoding"
    assert decoding.breakdown["buffers"] >= 2 * (3 * 14336 * 4096 * 2)


@pytest.mark.parametrize(
    ("model", "keywords", "dtype"),
    [
        (LLAMA_8B | {"dtype": "float16"}, {}, "float16"),
        (LLAMA_8B | {"torch_dtype": "float32"}, {}, "float32"),
        (LLAMA_8B | {"dtype": "float32"}, {"engine": "vllm"}, "bfloat16"),
        (LLAMA_8B | {"dtype": "bfloat16"}, {"gpu": "T4"}, "float16"),
        (LLAMA_8B | {"dtype": "bfloat16"}, {"gpu": None, "device": "cpu"}, "bfloat16"),
        (LLAMA_8B, {"gpu": None, "device": "cpu"}, "float32"),
        (LLAMA_8B, {"dtype": "torch.Float16"}, "float16"),
        (LLAMA_8B, {"dtype": "bf16", "kv_dtype": "auto"}, "bfloat16"),
        (CONFIGS["gemma3-4b"], {"gpu": "T4"}, "float32"),
        (CONFIGS["gemma2-2b"], {"gpu": "T4", "engine": "vllm"}, "float32"),
    ],
)
def test_the_dtype_is_the_checkpoints_where_that_works(model, keywords, dtype):
    assert plan(model, **keywords).dtype_name == dtype


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"context": 131073}, "context=131073 is past the 131,072 positions"),
        ({"model": CONFIGS["gpt2-124m"], "context": 1025}, "past the 1,024 positions"),
        ({"context": 1}, "context must be at least 2"),
        ({"prompt_len": 8192}, "prompt_len must be less than context"),
        ({"engine": "vllm", "gpu_count": 3}, "do not divide the model's 32 attention heads"),
        ({"model": CONFIGS["phi3-14b"], "context": 64, "engine": "vllm", "gpu_count": 4}, "10 key"),
        ({"engine": "vllm", "gpu": None, "device": "cpu"}, "planned only for NVIDIA's and AMD's"),
        ({"engine": "vllm", "gpu": "T4", "dtype": "bfloat16"}, "vLLM will not start"),
        ({"engine": "vllm", "gpu_memory_utilization": 90}, "a share of at most 1, not 90"),
        ({"gpu_memory_utilization": 0.9}, "is a setting of engine='vllm'"),
        ({"kv_dtype": "fp8"}, "transformers keeps its cache in the model's type, bfloat16"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"gpu": "16xH100"}, "planned for one node"),
        ({"memory_bandwidth": 400}, "bytes a second, such as 400e9"),
        ({"memory_bandwidth": "measure"}, "only for a plan on this machine's CPU"),
        ({"model": tiny("llama", architectures=["LlamaForSequenceClassification"])}, "causal"),
        ({"model": tiny("llama", num_hidden_layers=1 << 24)}, "more layers than the limit"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_cause(keywords, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        plan(**keywords)


def test_yarn_extends_the_positions_only_for_transformers():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    model = tiny("qwen3", max_position_embeddings=1024, rope_scaling=yarn)
    assert plan(model, context=4096).fits
    for keywords in ({"context": 4097}, {"context": 1025, "engine": "vllm"}):
        with pytest.raises(ValueError, match="positions"):
            plan(model, **keywords)


def test_a_config_that_turns_the_cache_off_is_planned_with_a_whole_pass_for_each_token():
    uncached = plan(LLAMA_8B | {"use_cache": False}, prompt_len=1)
    assert uncached.peak_bytes == plan().peak_bytes > plan(prompt_len=1).peak_bytes
    assert uncached.tokens_per_second == plan(prompt_len=1).tokens_per_second


def test_an_adapter_is_refused(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(LLAMA_8B))
    adapter = {"peft_type": "LORA", "r": 8, "target_modules": ["q_proj"]}
    adapter["base_model_name_or_path"] = str(tmp_path / "base")
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with pytest.raises(ValueError, match="plan its base model"):
        plan(tmp_path)


def test_a_size_warns_of_its_cache_and_has_no_map_for_several_gpus():
    assert "assumed not to be" in lines(plan("8B"), "cache")[0]
    assert plan("8B").model_args()["device_map"] == {"": 0}
    assert plan("8B", engine="vllm", gpu_count=8).fits
    with pytest.raises(ValueError, match="names of this model's modules are not known"):
        plan("70B", context=512, gpu="4xH100").model_args()


def test_the_arguments_are_only_for_the_planned_engine_and_warn_if_it_does_not_fit():
    with pytest.raises(ValueError, match=r"use model_args\(\)"):
        plan().vllm_args()
    with pytest.raises(ValueError, match=r"use vllm_args\(\)"):
        plan(engine="vllm").model_args()
    with pytest.warns(RuntimeWarning, match="does not fit"):
        plan(concurrency=1000).model_args()


def test_the_ceiling_counts_the_chosen_experts_and_the_prompts_cache_but_no_embedding():
    """Mixtral 8x7B's paper gives 12.9B active parameters, of which 0.13B are the embedding."""
    mixtral = CONFIGS["mixtral-8x7b"]
    short = plan(mixtral, gpu="H200", prompt_len=1, memory_bandwidth=1e12)
    assert 1e12 / short.tokens_per_second == pytest.approx(2 * 12.75e9, rel=0.005)
    long = plan(mixtral, gpu="H200", prompt_len=8001, memory_bandwidth=1e12)
    added = 1e12 / long.tokens_per_second - 1e12 / short.tokens_per_second
    assert added == pytest.approx(8000 * 128 * 1024)


def test_only_tensor_parallelism_raises_the_ceiling():
    alone = plan(gpu="L40S").tokens_per_second
    assert plan(gpu="2xL40S", concurrency=30).tokens_per_second == pytest.approx(alone)
    split = plan(gpu="2xL40S", engine="vllm").tokens_per_second
    assert split == pytest.approx(2 * alone, rel=0.01)


def test_the_cpu_has_a_ceiling_only_once_it_is_measured():
    keywords = {"model": tiny("llama"), "context": 64, "gpu": None, "device": "cpu"}
    unknown = plan(**keywords)
    assert unknown.tokens_per_second is None
    assert "give memory_bandwidth='measure'" in lines(unknown, "speed")[0]
    measured = plan(**keywords, memory_bandwidth="measure")
    assert 1e8 < measured.tokens_per_second * measured.weights_bytes < 1e14


def test_a_disturbed_measurement_is_said_to_be(monkeypatch):
    monkeypatch.setattr("hwcfg._measure.suite.read_rate", lambda size: (size, True))
    result = plan("1B", gpu=None, device="cpu", memory_bandwidth="measure")
    assert result.tokens_per_second == 1 and "may be too low" in lines(result, "speed")[0]


def random_jobs(count):
    choose = random.Random(0).choice
    models = ("llama-1b", "llama-8b", "gemma3-4b", "mixtral-8x7b", "qwen3-moe-30b", "neox-6.9b")
    for _ in range(count):
        engine = choose(ENGINES)
        yield {
            "model": CONFIGS[choose(models)] | {"max_position_embeddings": 1 << 20},
            "context": choose((300, 4096, 30000)),
            "concurrency": choose((1, 2, 7, 40)),
            "engine": engine,
            "gpu": choose(("T4", "L4", "A100-40GB", "H100")),
            "gpu_count": choose((1, 2, 4) if engine == "vllm" else (1, 2, 3)),
            "ram_gib": choose((None, 32, 256)),
        }


def test_a_plan_fits_exactly_up_to_its_max_concurrency():
    verdicts = set()
    for job in random_jobs(150):
        result = plan(**job)
        verdicts.add((job["engine"], result.fits))
        assert result.fits == (result.max_concurrency >= job["concurrency"]), job
        assert result.fits == (result.peak_bytes <= result.budget_bytes), job
        assert result.max_tokens >= result.max_concurrency * job["context"], job
        if result.max_concurrency:
            assert plan(**job | {"concurrency": result.max_concurrency}).fits, job
    assert len(verdicts) == 4


def test_every_remedy_fits_when_it_is_planned():
    tried = set()
    for job in random_jobs(100):
        for remedy in lines(plan(**job), "would fit"):
            pairs = re.findall(r"(\w+)=([^, ]+)", remedy)
            changes = {name: ast.literal_eval(value) for name, value in pairs}
            if bits := re.search(r"(\d)-bit GPTQ", remedy):
                stored = {"quant_method": "gptq", "bits": int(bits[1])}
                changes["model"] = job["model"] | {"quantization_config": stored}
            assert plan(**job | changes).fits, (job, remedy)
            tried |= changes.keys()
    assert tried >= {"engine", "prompt_len", "context", "gpu_count", "ram_gib", "kv_dtype", "model"}


def test_a_plan_prints_pickles_and_becomes_json():
    result = plan(context=32768, concurrency=16)
    page = " ".join(str(result).split())
    assert page.startswith("Does not fit: generating peaks at") and "- concurrency=" in page
    assert "Memory on cuda:0, at its peak in the prompt's forward pass" in page
    assert "the ceiling for one sequence is" in page and "<meter" in result._repr_html_()
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert json.loads(json.dumps(result.to_dict()))["device_map"] == {"": 0}


def test_the_command_prints_remedies_as_flags_and_exits_with_the_verdict(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    command = ["plan", str(tmp_path), "--inference", "--context", "32K", "--engine", "vllm"]
    assert main([*command, "--gpu", "H100", "--concurrency", "16"]) == 1
    assert "- --kv-dtype fp8" in capsys.readouterr().out
    assert main([*command, "--gpu", "2xH100", "--concurrency", "16", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kv_bytes"] == 32 * GIB


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--inference", "--inference needs --context"),
        ("--context 8K", "--context needs --inference"),
        ("--inference --context 8K --seq-len 8K", "--seq-len is for training"),
        ("--inference --context 8K --no-attention-mask", "is for training"),
        ("--inference --context 8K --quantization nf4", "has a quantization_config"),
        ("--inference --context 8K --compare-gpus", "--compare-gpus is for training"),
        ("--inference --context 8K --memory-bandwidth fast", "--memory-bandwidth must be"),
    ],
)
def test_the_command_keeps_training_and_inference_apart(flags, message, capsys):
    assert main(["plan", "8B", *flags.split()]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_the_example_goes_from_a_name_to_text(run_example):
    pytest.importorskip("transformers")
    assert run_example("generate.py", "--new-tokens", 6) == "The capital of France is Paris\n"
