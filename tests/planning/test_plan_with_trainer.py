"""Runs a plan's arguments and the examples with the real transformers, peft and accelerate."""

import re
from pathlib import Path
from unittest import mock

import pytest

import hwcfg
from support import REPOSITORY
from support.models import script, tiny
from support.process import run_python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

EXAMPLES = REPOSITORY / "examples"
ON_CPU = {"device": "cpu", "ram_gib": 64, "seq_len": 8}

pytestmark = pytest.mark.usefixtures("one_thread_and_no_lasting_state")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Saves a tiny bfloat16 Llama with a character-level tokenizer, and returns its folder."""
    import tokenizers

    folder = tmp_path_factory.mktemp("checkpoint")
    config = transformers.AutoConfig.for_model(**tiny("llama", num_attention_heads=2))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(128)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="\0")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("zero", range(4))
def test_training_arguments_accept_every_zero_stage(zero, checkpointing, tmp_path):
    pins = {"world_size": 2, "zero": zero, "checkpointing": checkpointing}
    plan = hwcfg.plan(0.01, **ON_CPU, global_batch=8, **pins)
    arguments = transformers.TrainingArguments(**plan.hf_args(), output_dir=tmp_path)
    assert arguments.per_device_train_batch_size == 4
    assert plan.hf_args()["gradient_checkpointing"] is checkpointing
    assert arguments.gradient_checkpointing == checkpointing
    assert bool(arguments.fsdp) == (zero > 0)
    if zero:
        plugin = accelerate.FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
        assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, zero == 3)
        assert plugin.auto_wrap_policy.__name__ == "transformer_auto_wrap_policy"
        assert plugin.cpu_ram_efficient_loading


@pytest.mark.parametrize(
    ("optimizer", "module", "options"),
    [
        ("adamw", "torch.optim.adamw", {"fused": True}),
        ("adamw-foreach", "torch.optim.adamw", {"fused": None}),
        ("adamw-8bit", "bitsandbytes.optim.adamw", {"optim_bits": 8, "is_paged": False}),
        ("adafactor", "transformers.optimization", {"relative_step": False}),
    ],
)
def test_trainer_builds_the_optimizer_that_was_planned(optimizer, module, options, tmp_path):
    pytest.importorskip(module)
    plan = hwcfg.plan(0.01, **ON_CPU, optimizer=optimizer)
    arguments = transformers.TrainingArguments(**plan.hf_args(), output_dir=tmp_path)
    kind, keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
    assert (kind.__module__, {name: keywords.get(name) for name in options}) == (module, options)


@pytest.mark.parametrize(
    "recipe",
    [
        {"precision": "bf16-true", "lora_targets": ["q_proj", "v_proj"], "lora_dropout": 0.1},
        {"precision": "bf16-mixed", "quantization": "nf4", "attn_implementation": "eager"},
        {"precision": "bf16-true", "quantization": "nf4-double"},
    ],
)
def test_the_model_that_is_loaded_is_the_one_that_was_planned(recipe, checkpoint):
    peft = pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    plan = hwcfg.plan(checkpoint, **ON_CPU, lora_rank=4, **recipe)
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **plan.model_args())
    model = peft.get_peft_model(base, peft.LoraConfig(**plan.lora_args()))
    assert isinstance(model, peft.PeftModelForCausalLM)
    assert model.get_nb_trainable_parameters()[0] == plan.memory.trainable_parameters
    assert base.lm_head.weight.dtype == plan.dtype
    assert base.config._attn_implementation == plan.attn_implementation
    projection = base.model.layers[0].self_attn.q_proj
    assert getattr(projection.lora_dropout["default"], "p", 0) == plan.lora_dropout
    if plan.quantization:
        state = projection.base_layer.weight.quant_state
        assert (state.quant_type, state.nested) == ("nf4", plan.quantization == "nf4-double")
        assert projection.base_layer.compute_dtype == torch.bfloat16
    loaded_bytes = sum(parameter.nbytes for parameter in model.parameters())
    # the plan adds NF4's scales
    assert plan.memory.breakdown["weights"] == pytest.approx(loaded_bytes, rel=0.05)


def test_preparing_for_kbit_training_adds_no_memory_under_mixed_precision(checkpoint):
    peft = pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    plan = hwcfg.plan(checkpoint, **ON_CPU, lora_rank=4, quantization="nf4", precision="bf16-mixed")
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **plan.model_args())
    loaded = sum(parameter.nbytes for parameter in base.parameters())
    prepared = peft.prepare_model_for_kbit_training(base)
    assert sum(parameter.nbytes for parameter in prepared.parameters()) == loaded


@pytest.mark.parametrize("zero", [0, 3])
def test_a_quantized_checkpoint_is_sharded_only_if_it_loads_as_floats(zero, checkpoint, tmp_path):
    pytest.importorskip("bitsandbytes")
    job = {"lora_rank": 4, "precision": "bf16-true", "world_size": 2}
    load = transformers.AutoModelForCausalLM.from_pretrained
    quantizing_args = hwcfg.plan(
        checkpoint, **ON_CPU, **job, quantization="nf4", zero=zero
    ).model_args()
    load(checkpoint, **quantizing_args).save_pretrained(tmp_path)
    reloading_args = hwcfg.plan(tmp_path, **ON_CPU, **job).model_args()
    weight = load(tmp_path, **reloading_args).model.layers[0].mlp.up_proj.weight
    assert weight.is_floating_point() == bool(zero)
    if weight.is_floating_point():
        assert hwcfg.plan(tmp_path, gpu="H100", **job, zero=3).fits
    else:
        assert "stored as uint8" in " ".join(hwcfg.plan(tmp_path, gpu="H100", **job).reasons)
        with pytest.raises(ValueError, match="zero=3 contradicts quantization='nf4'"):
            hwcfg.plan(tmp_path, gpu="H100", **job, zero=3)


@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
def test_peft_accepts_the_lora_args_for_other_tasks(task):
    peft = pytest.importorskip("peft")
    config = tiny("bert", architectures=[f"BertFor{task}"], num_hidden_layers=1)
    plan = hwcfg.plan(config, **ON_CPU, global_batch=1, lora_rank=4)
    base = getattr(transformers, f"BertFor{task}")(transformers.AutoConfig.for_model(**config))
    model = peft.get_peft_model(base, peft.LoraConfig(**plan.lora_args()))
    assert model.get_nb_trainable_parameters()[0] == plan.memory.trainable_parameters


def unmapped_bytes(model, folder):
    """Returns the bytes of the parameters that are not memory-mapped from the checkpoint."""
    maps = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in maps]
    return sum(p.nbytes for p in model.parameters() if not any(p.data_ptr() in s for s in spans))


@pytest.mark.linux
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "32-true"])
def test_a_plan_counts_a_checkpoint_once_only_if_it_is_memory_mapped(
    precision, checkpoint, only_loading
):
    plan = hwcfg.plan(checkpoint, gpu="H100", gpu_count=8, zero=3, precision=precision)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **plan.model_args())
    mapped = not unmapped_bytes(model, checkpoint)
    copies = (plan.host_bytes - (8 << 30)) / (plan.dtype.itemsize * plan.memory.parameters)
    assert copies == (1 if mapped else 8) and mapped == (precision != "32-true")


@pytest.mark.linux
def test_host_ram_counts_the_stacked_experts_for_each_rank(tmp_path, only_loading):
    config = transformers.AutoConfig.for_model(**tiny("mixtral", num_hidden_layers=1))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    two, three = (hwcfg.plan(tmp_path, gpu="H100", gpu_count=n, zero=3) for n in (2, 3))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **two.model_args())
    assert three.host_bytes - two.host_bytes - (1 << 30) == unmapped_bytes(model, tmp_path) > 0


def test_an_unpadded_batch_passes_grouped_keys_to_sdpa():
    """Only SDPA's flash kernel takes grouped keys, so a T4 stores all scores, as plans assume."""
    config = tiny("llama", num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    tokens, functional = torch.ones(1, 8, dtype=torch.long), torch.nn.functional
    sdpa = functional.scaled_dot_product_attention
    with mock.patch.object(functional, "scaled_dot_product_attention", wraps=sdpa) as calls:
        model(tokens, attention_mask=tokens, use_cache=False)
    assert calls.call_args.kwargs["enable_gqa"]

    def activations(card):
        plan = hwcfg.plan(config, gpu=card, micro_batch=1, precision="16-mixed")
        return plan.memory.breakdown["activations"]

    scores = 4 * 2048**2 * 4
    assert activations("T4") > scores > activations("L4")


def losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)$", output, re.MULTILINE)]


def test_the_plain_loop_learns(run_example):
    found = losses(run_example("train_loop.py"))
    assert len(found) == 10 and found[-1] < 0.8 * found[0]


@pytest.mark.linux
def test_the_plain_loop_takes_the_same_steps_under_torchrun(run_example):
    alone = losses(run_example("train_loop.py", "--steps", "4"))
    # The ranks are forked, so that torch and transformers are imported once.
    torchrun = "from transformers import LlamaModel; from torch.distributed.run import main; main()"
    launcher = ["-c", torchrun, "--nproc-per-node", 2, "--start-method", "fork", "--run-path"]
    launcher += ["--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0"]
    example = [EXAMPLES / "train_loop.py", "--steps", 4, "--micro-batch", 2]
    env = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = run_python("-u", *launcher, *example, env=env, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "2 x 4 x 2 ranks" in done.stdout
    assert len(alone) == 4 and losses(done.stdout) == pytest.approx(alone, abs=1e-3)


def test_trainer_learns_with_the_global_batch_asked_for(run_example):
    last_line = run_example("train_trainer.py").splitlines()[-1]
    first, last = re.fullmatch(r"512 tokens a step; loss from (\S+) to (\S+)", last_line).groups()
    assert float(last) < 0.8 * float(first)


def test_the_gpu_checks_trainer_times_the_last_of_three_steps(checkpoint):
    pytest.importorskip("peft")
    plan = hwcfg.plan(checkpoint, **ON_CPU, global_batch=2, micro_batch=1, lora_rank=4)
    step = transformers.Trainer.training_step
    with mock.patch.object(
        transformers.Trainer, "training_step", autospec=True, side_effect=step
    ) as passes:
        seconds = script("gpu_checks._planned_run").train(str(checkpoint), plan, padded=True)
    assert passes.call_count == 6 and seconds > 0


def test_qlora_learns_from_a_plan_alone(run_example, checkpoint):
    pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    last_line = run_example("train_qlora.py", checkpoint, "--steps", 6).splitlines()[-1]
    pattern = r"(\S+) parameters trained; loss from (\S+) to (\S+)"
    trained, first, last = re.fullmatch(pattern, last_line).groups()
    planned = hwcfg.plan(checkpoint, lora_rank=8).memory.trainable_parameters
    assert trained == f"{planned:,}" and float(last) < 0.95 * float(first)
