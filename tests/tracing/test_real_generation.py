"""Inference plans against transformers itself: its caches, its peaks and its modules' names.

scripts/check_inference.py makes the first comparison for many more architectures.
"""

import pytest

import hwcfg
from hwcfg._model.description import PassProfile, PassSettings
from hwcfg._model.formulas.families import FAMILIES
from support.models import script, tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", "5.27")
CHECK = script("check_inference")


PADDED = CHECK.Call(3, 200, 202, "bfloat16", padded=True)


@pytest.mark.parametrize(
    ("name", "changes", "call"),
    [
        *((name, {}, PADDED) for name in ("phi3", "gemma3_text", "deepseek_v32", "lfm2")),
        ("llama", {"num_hidden_layers": 2}, CHECK.Call(2, 900, 901, "float32", padded=True)),
        ("llama", {"vocab_size": 8192}, CHECK.Call(32, 1, 4, "float32")),
    ],
    ids=["fused", "windows", "latent and indexed", "recurrent", "the mask", "sampling"],
)
def test_the_cache_and_the_peak_are_those_of_a_real_generate(name, changes, call):
    cache_error, peak_error = CHECK.errors_of(CHECK.config_of(name) | changes, call)
    assert abs(cache_error) <= max(
        0.02, 1.001 / (call.context - 1)
    )  # The last token is not cached.
    assert 1 / 1.05 <= 1 + peak_error <= 1.4


def test_a_formula_counts_the_padded_copy_of_a_mask_as_a_trace_for_a_gpu_does():
    job = {"context": 1024, "prompt_len": 1008, "concurrency": 2, "gpu": "H100"}
    config = CHECK.config_of("llama") | {"num_hidden_layers": 2}
    formula, trace = (hwcfg.plan_inference(config, method=m, **job) for m in ("formula", "trace"))
    assert formula.peak_bytes == pytest.approx(trace.peak_bytes, rel=0.05)
    assert trace.breakdown["activations"] > 2 * 1008 * 1008 * (1 + 2 + 2)


def spread(config):
    """Returns a plan that puts a layer on the second GPU."""
    job = {"context": 64, "prompt_len": 1, "gpu_memory_gib": 2, "gpu_count": 2}
    alone = hwcfg.plan_inference(config, **job | {"gpu_count": 1, "concurrency": 2})
    plan = hwcfg.plan_inference(config, **job, concurrency=alone.max_concurrency + 1)
    assert plan.gpu_count == 2
    return plan


@pytest.mark.parametrize("name", [*FAMILIES, "gemma3", "opt"])
def test_the_device_map_names_every_tensor_once_and_only_real_modules(name):
    is_traced = name not in FAMILIES
    config = CHECK.config_of(name) if is_traced else tiny(name, num_hidden_layers=4, pad_token_id=0)
    device_map = spread(config).device_map
    with torch.device("meta"):
        built = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(built)
    assert device_map.keys() <= dict(model.named_modules()).keys()
    for tensor in (*model.state_dict(), *dict(model.named_buffers())):
        assert sum(tensor.startswith(f"{module}.") for module in device_map) == 1, tensor


def test_a_loaded_model_is_planned_in_its_own_dtype():
    config = transformers.AutoConfig.for_model(**CHECK.config_of("llama"))
    model = transformers.AutoModelForCausalLM.from_config(config).half()
    plan = hwcfg.plan_inference(model, context=64, gpu="H100")
    assert (plan.dtype_name, plan.weights_bytes) == ("float16", 2 * model.num_parameters())
    with pytest.raises(ValueError, match="Linear has no generate"):
        hwcfg.plan_inference(torch.nn.Linear(2, 2), context=64)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5", "num_layers": 1}, "only for a causal language model"),
        ({"model_type": "rwkv", "num_hidden_layers": 2}, "returns no cache"),
    ],
)
def test_a_model_that_cannot_be_sized_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        hwcfg.plan_inference(config, context=64, gpu="H100")


def test_a_recurrent_model_decodes_in_the_same_memory_at_any_length():
    config = {"model_type": "mamba", "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
    job = {"prompt_len": 1, "gpu": "H100"}
    short, long = (hwcfg.plan_inference(config, context=n, **job).peak_bytes for n in (8, 40))
    assert long == pytest.approx(short, rel=0.01)


def test_skipping_slow_layers_does_not_change_what_generation_holds():
    from hwcfg._model.tracing.tracer import Tracer

    tracer = Tracer(CHECK.config_of("qwen3_5_text") | {"max_position_embeddings": 4096}, None)

    def peak_and_layers(every_layer):
        trace = tracer.generation(PassSettings(seq_len=2048, dropout="off"), 2, 2, every_layer)
        peak = PassProfile(trace.moments, input_bytes=0).peak_bytes(2)
        return peak, {moment.layer for moment in trace.moments}

    peak, layers = peak_and_layers(every_layer=True)
    assert 1 in layers and peak_and_layers(every_layer=False) == (peak, layers - {1})
