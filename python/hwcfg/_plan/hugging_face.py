"""A plan as the keywords of transformers and peft, for the versions that are installed."""

from collections.abc import Mapping
from typing import Any

from hwcfg._base import no_fork
from hwcfg._gpu import detection
from hwcfg._machine.launcher import this_rank
from hwcfg._model.description import Model
from hwcfg._model.settings import ALL_LINEAR, Loss, Settings
from hwcfg._plan.versions import planned_for, too_old
from hwcfg._runtime.launch import device_for

# The first releases of transformers that have each of these, from reading them.
_DTYPE_KEYWORD = (4, 56)  # it was torch_dtype
_ACTIVATION_CHECKPOINTING = (5, 23)  # the old name warns, and is to go in 6.0
_NO_GRADIENT_CHECKPOINTING = (6,)

_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw-foreach": "adamw_torch",
    "adamw-8bit": "adamw_bnb_8bit",
    "adafactor": "adafactor",
}
# MODEL_TYPE_TO_APPLY_LIGER_FN of liger-kernel 0.8.7, read in December 2026. Given any other model,
# Trainer runs the plain loss and does not complain.
_LIGER_MODEL_TYPES = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v4", "exaone4", "falcon_h1", "gemma", "gemma2"),
    *("gemma3", "gemma3_text", "gemma4", "gemma4_text", "glm4", "glm4v", "glm4v_moe", "gpt_oss"),
    *("granite", "hunyuan_v1_dense", "hunyuan_v1_moe", "internvl", "llama", "llama4"),
    *("llama4_text", "llava", "ministral", "mistral", "mixtral", "mllama", "mllama_text_model"),
    *("muse_glimmer", "nemotron", "olmo2", "olmo3", "paligemma", "phi3", "pixtral", "qwen2"),
    *("qwen2_5_vl", "qwen2_5_vl_text", "qwen2_vl", "qwen2_vl_text", "qwen3", "qwen3_5"),
    *("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_vl"),
    *("qwen3_vl_moe", "qwen3_vl_moe_text", "qwen3_vl_text", "smollm3", "smolvlm"),
)

_WITHOUT_CHUNKED_LOSS = ("granite",)
# peft 0.22 trains these heads whole, and fails if "all-linear" has adapted them first.
_HEADS_IN_ALL_LINEAR = {"TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}

Keywords = dict[str, Any]
Fields = Mapping[str, Any]  # a Plan's


def dtype_name(precision: str) -> str:
    """Of the weights that are not packed."""
    return {"bf16-true": "bfloat16", "16-true": "float16"}.get(precision, "float32")


def has_liger_loss(model: Model, loss: Loss) -> bool:
    """A bare size or a module names no type, and is taken at the caller's word."""
    if loss == "chunked" and model.model_type in _WITHOUT_CHUNKED_LOSS:
        return False
    return model.model_type in (None, *_LIGER_MODEL_TYPES)


def keeps_from_sharding(model: Model, settings: Settings) -> tuple[str, ...]:
    """The keywords whose values Trainer's FSDP cannot run."""
    if settings.optimizer in ("adamw-8bit", "adafactor"):  # neither can update sharded tensors
        return ("optimizer",)
    # FSDP would convert the float32 words that hold the packed weights.
    if settings.quantization and settings.precision.endswith("mixed"):
        return ("quantization", "precision")
    # A checkpoint that is packed already keeps its own type, and accelerate leaves bytes whole.
    if model.packed_dtype not in (None, dtype_name(settings.precision)):
        return ("quantization",)
    return ()


def unsupported_versions(zero: int, *, eval_loss_only: bool) -> str | None:
    """Why the installed libraries would not run a plan as it was planned, if they would not."""
    if zero and (needs := too_old("transformers", "accelerate")):
        return f"a sharded plan (zero={zero}) {needs}"
    if eval_loss_only and (needs := too_old("transformers")):
        return f"an evaluation without whole logits {needs}"
    return None


def training_arguments(plan: Fields) -> Keywords:
    if cause := unsupported_versions(plan["zero"], eval_loss_only=plan["eval_loss_only"]):
        raise RuntimeError(cause)
    keywords: Keywords = {
        "per_device_train_batch_size": plan["micro_batch"],
        "gradient_accumulation_steps": plan["grad_accum"],
        "per_device_eval_batch_size": plan["eval_batch"],
        "eval_accumulation_steps": 1,  # or the predictions of every batch stay on the GPU
        "bf16": plan["precision"] == "bf16-mixed",
        "fp16": plan["precision"] == "16-mixed",
        **_checkpointing(plan["checkpointing"]),
        "optim": _OPTIMIZERS[plan["optimizer"]],
        "dataloader_num_workers": plan["dataloader_workers"],
        "dataloader_pin_memory": plan["device"] == "cuda",
        "use_cpu": plan["device"] == "cpu",
    }
    if plan["loss"] != "plain":
        chunked = plan["loss"] == "chunked"
        kernels = {"cross_entropy": not chunked, "fused_linear_cross_entropy": chunked}
        keywords |= {"use_liger_kernel": True, "liger_kernel_config": kernels}
    if plan["eval_loss_only"]:
        keywords["prediction_loss_only"] = True
    if plan["zero"]:
        keywords |= _fsdp(plan["zero"], packed=bool(plan["quantization"]))
    elif plan["world_size"] > 1:
        keywords["ddp_find_unused_parameters"] = False
    if plan["device"] == "cpu" and plan["world_size"] > 1 and this_rank().world_size != 1:
        # accelerate prefers MPI where torch has it, whose ranks do not meet under most launchers.
        keywords["ddp_backend"] = "gloo"
    return keywords


def _checkpointing(on: bool) -> Keywords:
    version = planned_for("transformers")

    def named(name: str) -> Keywords:
        return {name: True, f"{name}_kwargs": {"use_reentrant": False}} if on else {name: False}

    # Programs read the old name, which does not warn beside the new one.
    old = named("gradient_checkpointing") if version < _NO_GRADIENT_CHECKPOINTING else {}
    return old | (named("activation_checkpointing") if version >= _ACTIVATION_CHECKPOINTING else {})


def _fsdp(zero: int, *, packed: bool) -> Keywords:
    return {
        "fsdp": True,
        "fsdp_config": {
            "version": 2,
            "reshard_after_forward": zero == 3,
            "cpu_ram_efficient_loading": not packed,  # every rank packs its own weights
        },
        # Otherwise FSDP keeps whole gradients until a step's last micro batch.
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
    }


def loads_as_stored(zero: int, precision: str, quantization: str | None) -> bool:
    """from_pretrained maps a checkpoint that it need not convert, so a node's ranks share it.

    In mixed precision FSDP makes the float32 weights itself, from the first rank's.
    """
    return bool(zero) and precision.endswith("mixed") and not quantization


def model_arguments(plan: Fields) -> Keywords:
    precision, quantization, zero = plan["precision"], plan["quantization"], plan["zero"]
    dtype = dtype_name(precision)
    dtype_keyword = "dtype" if planned_for("transformers") >= _DTYPE_KEYWORD else "torch_dtype"
    keywords: Keywords = {
        dtype_keyword: "auto" if loads_as_stored(zero, precision, quantization) else dtype,
        "attn_implementation": plan["attn_implementation"],
    }
    if quantization or (plan["device"] == "cuda" and not zero):
        keywords["device_map"] = {"": _own_device(plan["device"])}
    if quantization and not plan["prequantized"]:  # which from_pretrained would refuse
        compute = {"bf16-mixed": "bfloat16", "16-mixed": "float16"}.get(precision, dtype)
        keywords["quantization_config"] = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": quantization == "nf4-double",
            "bnb_4bit_compute_dtype": compute,
            # FSDP shards only floating-point tensors.
            "bnb_4bit_quant_storage": dtype if zero else "uint8",
        }
    if plan["dequantize"]:
        with no_fork:  # from_pretrained takes no dict in place of a checkpoint's own settings
            from transformers import Mxfp4Config

        keywords["quantization_config"] = Mxfp4Config(dequantize=True)
    return keywords


def _own_device(kind: str) -> str:
    """A plan for a described machine needs none of this one's GPUs, so nothing is raised here."""
    survey = detection.detect() if kind == "cuda" else None
    device = device_for(this_rank(len(survey.gpus)), survey) if survey else kind
    return device if device.startswith(kind) else kind


def lora_arguments(plan: Fields) -> Keywords:
    if not plan["lora_rank"]:
        raise ValueError("this plan trains every weight; give plan() a lora_rank to plan for LoRA")
    targets = plan["lora_targets"]
    keywords = {
        "r": plan["lora_rank"],
        "target_modules": targets if isinstance(targets, str) else list(targets),
        "lora_dropout": plan["lora_dropout"],
        "task_type": plan["task_type"],
    }
    if targets == ALL_LINEAR and plan["task_type"] in _HEADS_IN_ALL_LINEAR:
        keywords["exclude_modules"] = [*_HEADS_IN_ALL_LINEAR[plan["task_type"]]]
    return keywords
