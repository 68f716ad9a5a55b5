"""Turns a plan into keywords for the installed versions of transformers, TRL and peft."""

from typing import TYPE_CHECKING, Any

from hwcfg._base import no_fork
from hwcfg._cost.host_ram import loads_in_stored_dtype
from hwcfg._cost.library_versions import installed_version
from hwcfg._gpu import detection
from hwcfg._machine.launcher import this_rank
from hwcfg._model.recipe import ALL_LINEAR
from hwcfg._runtime.launch import device_for

if TYPE_CHECKING:
    from hwcfg._plan.result import Plan

# These are the first releases of transformers with each change, found by reading their source.
_DTYPE_KEYWORD = (4, 56)  # Before it, the keyword was torch_dtype.
_ACTIVATION_CHECKPOINTING = (5, 23)  # The old name, gradient_checkpointing, warns from then on.
_NO_GRADIENT_CHECKPOINTING = (6,)  # The old name is announced to be removed then.

_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw-foreach": "adamw_torch",
    "adamw-8bit": "adamw_bnb_8bit",
    "adafactor": "adafactor",
}
# peft 0.22 trains these heads in full, and fails if "all-linear" has adapted them first.
_HEADS_IN_ALL_LINEAR = {"TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}
# With "auto", TRL pads to a multiple of this on the GPUs whose SDPA runs through cuDNN.
_TRL_PADDING = 128

Keywords = dict[str, Any]


def training_arguments(plan: "Plan") -> Keywords:
    keywords: Keywords = {
        "per_device_train_batch_size": plan.micro_batch,
        "gradient_accumulation_steps": plan.grad_accum,
        "per_device_eval_batch_size": plan.eval_batch,
        "eval_accumulation_steps": 1,  # Otherwise all the predictions stay on the GPU.
        "bf16": plan.precision == "bf16-mixed",
        "fp16": plan.precision == "16-mixed",
        **_checkpointing(plan.checkpointing),
        "optim": _OPTIMIZERS[plan.optimizer],
        "dataloader_num_workers": plan.dataloader_workers,
        "dataloader_pin_memory": plan.device == "cuda",
        "use_cpu": plan.device == "cpu",
    }
    if plan.trainer != "trainer":
        keywords |= _trl_arguments(plan)
    elif plan.loss != "plain":
        chunked = plan.loss == "chunked"
        kernels = {"cross_entropy": not chunked, "fused_linear_cross_entropy": chunked}
        keywords |= {"use_liger_kernel": True, "liger_kernel_config": kernels}
    if plan.eval_loss_only:
        keywords["prediction_loss_only"] = True
    if plan.zero:
        keywords |= _fsdp(plan.zero, quantized=bool(plan.quantization))
    elif plan.world_size > 1 and plan.trainer == "trainer":
        # This is left to TRL, which knows that a vision tower goes unused if the data is only text.
        keywords["ddp_find_unused_parameters"] = False
    if plan.device == "cpu" and plan.world_size > 1 and this_rank().world_size != 1:
        # accelerate prefers MPI where torch has it, whose ranks do not meet under most launchers.
        keywords["ddp_backend"] = "gloo"
    return keywords


def _trl_arguments(plan: "Plan") -> Keywords:
    assert plan.seq_len
    # TRL loads the reference with these, and the model too if it is given a name. It dequantizes
    # an MXFP4 checkpoint by itself.
    keywords: Keywords = {"model_init_kwargs": model_arguments(plan._replace(dequantize=False))}
    if plan.completion_len:
        keywords["max_completion_length"] = plan.completion_len
        keywords["num_generations"] = plan.num_generations
        keywords["generation_batch_size"] = plan.generation_batch_size
    else:
        keywords["max_length"] = plan.seq_len
    # Padding must not take a sequence, or GRPO's prompt or completion, past its planned length.
    would_exceed = plan.seq_len % _TRL_PADDING or (plan.completion_len or 0) % _TRL_PADDING
    keywords["pad_to_multiple_of"] = None if would_exceed else "auto"
    if plan.trainer == "dpo":
        keywords["precompute_ref_log_probs"] = plan.precompute_ref_log_probs
        keywords["disable_dropout"] = True
    if plan.beta is not None:
        keywords["beta"] = plan.beta
    return keywords


def _checkpointing(on: bool) -> Keywords:
    version = installed_version("transformers")

    def turned_on_or_off(name: str) -> Keywords:
        return {name: True, f"{name}_kwargs": {"use_reentrant": False}} if on else {name: False}

    # Other libraries still read the old name, and it does not warn if the new one is given too.
    old = turned_on_or_off("gradient_checkpointing") if version < _NO_GRADIENT_CHECKPOINTING else {}
    return old | (
        turned_on_or_off("activation_checkpointing") if version >= _ACTIVATION_CHECKPOINTING else {}
    )


def _fsdp(zero: int, *, quantized: bool) -> Keywords:
    return {
        "fsdp": True,
        "fsdp_config": {
            "version": 2,
            "reshard_after_forward": zero == 3,
            "cpu_ram_efficient_loading": not quantized,  # Each rank quantizes its own weights.
        },
        # Otherwise FSDP keeps full gradients until a step's last micro batch.
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
    }


def model_arguments(plan: "Plan") -> Keywords:
    precision, quantization, zero = plan.precision, plan.quantization, plan.zero
    dtype = plan.dtype_name
    dtype_keyword = (
        "dtype" if installed_version("transformers") >= _DTYPE_KEYWORD else "torch_dtype"
    )
    keywords: Keywords = {
        dtype_keyword: "auto" if loads_in_stored_dtype(zero, precision, quantization) else dtype,
        "attn_implementation": plan.attn_implementation,
    }
    if quantization or (plan.device == "cuda" and not zero):
        keywords["device_map"] = {"": _own_device(plan.device)}
    # from_pretrained refuses a quantization_config for a checkpoint that is already quantized.
    if quantization and not plan.prequantized:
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
    if plan.dequantize:
        with no_fork:  # from_pretrained takes no dict in place of a checkpoint's own settings
            from transformers import Mxfp4Config

        keywords["quantization_config"] = Mxfp4Config(dequantize=True)
    return keywords


def _own_device(kind: str) -> str:
    """Returns this rank's device. It never raises, since the plan may be for another machine."""
    survey = detection.detect() if kind == "cuda" else None
    device = device_for(this_rank(len(survey.gpus)), survey) if survey else kind
    return device if device.startswith(kind) else kind


def lora_arguments(plan: "Plan") -> Keywords:
    if not plan.lora_rank:
        raise ValueError("this plan trains every weight; give plan() a lora_rank to plan for LoRA")
    targets = plan.lora_targets
    keywords = {
        "r": plan.lora_rank,
        "target_modules": targets if isinstance(targets, str) else list(targets),
        "lora_dropout": plan.lora_dropout,
        "task_type": plan.task_type,
    }
    if plan.lora_modules_to_save:
        keywords["modules_to_save"] = list(plan.lora_modules_to_save)
    if targets == ALL_LINEAR and plan.task_type in _HEADS_IN_ALL_LINEAR:
        keywords["exclude_modules"] = [*_HEADS_IN_ALL_LINEAR[plan.task_type]]
    return keywords
