"""Compares Plan.step_flops with what torch's FlopCounterMode counts in a real step."""

import pytest

import hwcfg
from hwcfg._cost.library_versions import installed_version
from hwcfg._model.description import PassSettings
from hwcfg._model.formulas.families import FAMILIES
from hwcfg._model.recipe import Lora
from hwcfg._model.sources import describe
from support.models import tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
flop_counter = pytest.importorskip("torch.utils.flop_counter")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

needs_trls_transformers = pytest.mark.skipif(
    installed_version("transformers") < (5, 17), reason="TRL's plans need transformers 5.17"
)

LENGTH, BATCH = 64, 2
SMALL = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}


def decoder(family, **changes):
    config = tiny(family, **SMALL | {"sliding_window": 16} | changes)
    if family == "gpt2":
        return {"model_type": family, "n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 512}
    if family in ("mixtral", "qwen3_moe"):
        config |= EXPERTS | {"moe_intermediate_size": 64}
    return config


def build(config):
    """The counter knows neither the CPU's fused attention nor grouped matmuls, so both are off."""
    made = transformers.AutoConfig.for_model(**config)
    made._attn_implementation, made._experts_implementation = "eager", "eager"
    name = config.get("architectures", [None])[0]
    maker = getattr(transformers, name) if name else transformers.AutoModelForCausalLM.from_config
    return maker(made).train()


def counted(model, *, backward=True, batch=BATCH, **inputs):
    if not inputs:
        tokens = torch.randint(1, 500, (batch, LENGTH))
        inputs = {"input_ids": tokens, "labels": tokens}
    with flop_counter.FlopCounterMode(display=False) as counter, torch.set_grad_enabled(backward):
        output = model(**inputs)
        if backward:
            (output.loss if hasattr(output, "loss") else output.sum()).backward()
    return counter.get_total_flops()


def planned(model, **keywords):
    job = {"seq_len": LENGTH, "micro_batch": BATCH, "grad_accum": 1, "gpu": "H100"}
    return hwcfg.plan(model, **job | keywords).step_flops


def exactly(flops):
    """The rotary tables take one tiny matrix product, which the formulas leave out."""
    return pytest.approx(flops, rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_formula_counts_what_torch_does(family):
    config = decoder(family)
    assert planned(config, method="formula") == exactly(counted(build(config)))


@pytest.mark.parametrize("method", ["formula", "trace"])
@pytest.mark.parametrize(
    ("family", "adapters"),
    [
        ("llama", {}),
        ("llama", {"lora_targets": ["down_proj"], "lora_modules_to_save": ["lm_head"]}),
        ("llama", {"lora_targets": ["q_proj", "k_proj", "v_proj"], "quantization": "nf4"}),
        ("gpt_neox", {"lora_targets": ["query_key_value"]}),
        ("mixtral", {}),
    ],
)
def test_lora_has_no_gradients_for_frozen_weights(family, adapters, method):
    config = decoder(family, num_hidden_layers=4)
    lora = hwcfg.plan(config, gpu="H100", lora_rank=8, **adapters).lora_args()
    expected = counted(peft.get_peft_model(build(config), peft.LoraConfig(**lora)))
    assert planned(config, method=method, lora_rank=8, **adapters) == exactly(expected)


@pytest.mark.parametrize("method", ["formula", "trace"])
@needs_trls_transformers
def test_kernels_and_recomputation_do_not_change_the_count(method):
    config = decoder("llama", num_hidden_layers=5)
    expected = exactly(counted(build(config)))
    for choices in (
        {"checkpointing": True},
        {"checkpointing": True, "attn_implementation": "flash_attention_2", "loss": "chunked"},
        {"checkpointing": True, "trainer": "sft"},
        {"gpu": None, "device": "cpu", "attention_mask": False},
    ):
        assert planned(config, method=method, **choices) == expected, choices


def test_a_step_has_every_micro_batch_of_every_rank():
    config = decoder("llama")
    expected = counted(build(config), batch=BATCH * 3 * 4)
    assert planned(config, grad_accum=3, gpu="4xH100") == exactly(expected)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 32}])
@needs_trls_transformers
def test_dpo_counts_both_sequences_and_the_reference(lora):
    config = decoder("llama")
    model = build(config)
    reference = counted(model, backward=False, batch=2 * BATCH)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))
    policy = counted(model, batch=2 * BATCH)
    assert planned(config, trainer="dpo", **lora) == exactly(policy + reference)
    assert planned(config, trainer="dpo", precompute_ref_log_probs=True, **lora) == exactly(policy)


@pytest.mark.parametrize("method", ["formula", "trace"])
@needs_trls_transformers
def test_grpo_has_logits_only_for_the_completions(method):
    config, kept = decoder("llama"), LENGTH // 4
    tokens = torch.randint(1, 500, (BATCH, LENGTH))
    with flop_counter.FlopCounterMode(display=False) as counter:
        build(config)(input_ids=tokens, logits_to_keep=kept).logits.sum().backward()
    job = {"trainer": "grpo", "completion_len": kept, "num_generations": BATCH}
    assert planned(config, method=method, **job) == exactly(counter.get_total_flops())


def test_checkpointing_adds_no_backward_pass_through_frozen_layers():
    model = build(decoder("llama", num_hidden_layers=4))
    for part in (model.model.embed_tokens, model.model.layers[:3]):
        part.requires_grad_(False)
    assert planned(model, checkpointing=True) == exactly(counted(model))


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_torchs_recurrent_layers_have_flops_but_no_time(layer):
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = layer(64, 64, 2, batch_first=True, bidirectional=True)

        def forward(self, series):
            return self.rnn(series)[0]

    module, job = Recurrent(), {"micro_batch": BATCH, "grad_accum": 1, "precision": "32-true"}
    plan = hwcfg.plan(module, example={"series": torch.zeros(32, 64)}, gpu="H100", **job)
    assert plan.step_seconds_range == (None, None) and plan.mfu(1)
    with torch.backends.mkldnn.flags(enabled=False):
        expected = counted(module, series=torch.zeros(BATCH, 32, 64))
    assert plan.step_flops == pytest.approx(expected, rel=0.02)


def test_traced_encoders_and_convolutions():
    bert = tiny("bert", num_hidden_layers=4, architectures=["BertForMaskedLM"])
    assert planned(bert) == exactly(counted(build(bert)))

    resnet = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"]}
    resnet |= {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8}
    image = {"pixel_values": torch.zeros(BATCH, 3, 224, 224), "labels": torch.tensor([0, 1])}
    assert planned(resnet, seq_len=None) == exactly(counted(build(resnet), **image))


class Recomputing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.ConvTranspose2d(3, 8, 4, stride=2)
        self.mix = torch.nn.Conv2d(8, 8, 3)
        self.recomputes = True

    def forward(self, image):
        if self.recomputes:
            return torch.utils.checkpoint.checkpoint(self.run, image, use_reentrant=False)
        return self.run(image)

    def run(self, image):
        return self.mix(self.up(image)).tanh()


def test_a_modules_own_checkpointing_is_not_counted():
    module = Recomputing()
    flops = planned(module, seq_len=None, example={"image": torch.zeros(3, 16, 16)})
    module.recomputes = False
    assert flops == exactly(counted(module, image=torch.zeros(BATCH, 3, 16, 16)))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"weight_itemsize": 4, "trainable_itemsize": 4, "autocast": True}),
        ("llama", {"attn_implementation": "eager", "checkpointing": True}),
        (
            "llama",
            {"lora": Lora(16, "all-linear", 0.1), "trainable_itemsize": 4, "quantized": True},
        ),
        ("gemma3_text", {"attn_implementation": "flash_attention_2", "loss": "tiled"}),
        ("mixtral", {"attention_mask": False, "loss": "fused"}),
    ],
)
def test_the_formulas_work_is_near_a_traces(family, changes):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 32768, "head_dim": 128}
    config = decoder(family, num_hidden_layers=6, sliding_window=256, **sizes)
    settings = PassSettings(1024, weight_itemsize=2, trainable_itemsize=2)._replace(**changes)
    formula, trace = (describe(config, how, None).work(settings, 4) for how in ("formula", "trace"))
    for ours, traced in zip(formula, trace, strict=True):
        for name in ours.__slots__:
            tolerance = 0.02 if "flops" in name else 0.2
            # Older releases of transformers make the rotary tables with a float32 product.
            rotary = 1e6 if name == "flops_float32" else 0
            expected = pytest.approx(getattr(traced, name), rel=tolerance, abs=rotary)
            assert getattr(ours, name) == expected, name
