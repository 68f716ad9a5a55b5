"""estimate_memory(): the most that tensors hold on one device during a training step."""

from collections.abc import Iterable, Mapping
from typing import Literal

from hwcfg._cost.step import MemoryEstimate, Step
from hwcfg._model.checks import count
from hwcfg._model.settings import (
    Attention,
    Loss,
    Method,
    Optimizer,
    Precision,
    Quantization,
    read_settings,
)
from hwcfg._model.sources import describe, with_model_defaults


def estimate_memory(
    model: object,
    *,
    seq_len: int | None = None,
    micro_batch: int,
    precision: Precision = "bf16-mixed",
    checkpointing: bool = False,
    zero: int = 0,
    world_size: int = 1,
    fsdp_version: Literal[1, 2] | None = None,
    grad_accum: int | None = None,
    optimizer: Optimizer = "adamw",
    loss: Loss = "plain",
    keep_logits: bool = False,
    lora_rank: int | None = None,
    lora_targets: str | Iterable[str] | None = None,
    lora_dropout: float | None = None,
    quantization: Quantization | None = None,
    attention_mask: bool = True,
    attn_implementation: Attention | None = None,
    method: Method = "auto",
    example: Mapping[str, object] | None = None,
) -> MemoryEstimate:
    """The most that tensors hold on one GPU during a training step with these settings.

    Args:
        model: A Hugging Face config (a dict, a config.json, its folder, a name on the hub or an
            object with `to_dict()`), a `torch.nn.Module`, or a size: 7 and "7B" are the same.
        seq_len: Tokens in a sequence. Not needed with `example`, or for images and audio.
        micro_batch: Samples in one forward pass on one GPU.
        precision: "32-true", "bf16-true" or "16-true" for weights of that type; "bf16-mixed" or
            "16-mixed" for float32 weights and 16-bit arithmetic. With `quantization`, it
            describes all that is not packed.
        checkpointing: Whether each layer's forward pass is run again during backward.
        zero: The ZeRO stage: 1 shards the optimizer's state, 2 the gradients too, and 3 the
            weights too. Stages 2 and 3 have FSDP's buffers.
        world_size: The number of GPUs that train together.
        fsdp_version: 2 for FSDP2, which plans use. Otherwise sharded LoRA with checkpointing is
            also charged for the hidden states that FSDP1 can keep.
        grad_accum: Micro batches in a step. 1 means no accumulation, so that gradients appear
            only as backward goes. None stands for any number above 1.
        optimizer: "adamw" (fused or `foreach=False`), "adamw-foreach" (torch's default on a
            GPU), "adamw-8bit" (bitsandbytes') or "adafactor" (transformers').
        loss: "plain"; "fused" for one kernel over whole logits; "chunked" for no whole logits.
            The last two as Liger runs them, with fused norms and rotations.
        keep_logits: Whether the loop holds the model's output during backward.
        lora_rank: The rank of LoRA's adapters, or None to train every weight. Where `model` is
            a saved adapter, its own rank, targets and dropout are the defaults.
        lora_targets: "all-linear", the default, or module names such as `["q_proj", "v_proj"]`.
        lora_dropout: The adapters' dropout probability. The default is 0.
        quantization: "nf4" or "nf4-double" for QLoRA. None takes the config's own, if any.
        attention_mask: False promises that batches are neither padded nor packed, so that
            transformers builds no mask.
        attn_implementation: "sdpa", "flash_attention_2", "flash_attention_3" or "eager". None
            is transformers' choice: "sdpa" where the model has it, and otherwise "eager".
        method: "formula", "trace", or "auto" for a formula where there is one.
        example: One sample's inputs, as keywords of the model's `forward`, to trace with.

    Returns:
        The peak, the moment at which it comes, and what it is made of.

    Raises:
        TypeError: An argument has the wrong type, or `seq_len` is needed.
        ValueError: A value is out of range, two settings contradict each other, or the model
            cannot be described.
        OSError: The config cannot be read or fetched.

    Example:
        >>> import hwcfg
        >>> estimate = hwcfg.estimate_memory(
        ...     "8B", seq_len=2048, micro_batch=1, precision="bf16-true", checkpointing=True,
        ...     lora_rank=16, quantization="nf4-double", loss="chunked",
        ... )
        >>> estimate.peak_bytes < 10 * 2**30
        True
    """
    description = describe(model, method, example)
    usual = "sdpa" if "sdpa" in description.attn_implementations else "eager"
    recipe = {
        "lora_rank": lora_rank,
        "lora_targets": lora_targets,
        "lora_dropout": lora_dropout,
        "quantization": quantization,
    }
    settings = read_settings(
        seq_len=seq_len,
        precision=precision,
        checkpointing=checkpointing,
        zero=zero,
        world_size=world_size,
        fsdp_version=fsdp_version,
        grad_accum=grad_accum,
        optimizer=optimizer,
        loss=loss,
        keep_logits=keep_logits,
        **with_model_defaults(description, recipe),
        attention_mask=attention_mask,
        attn_implementation=usual if attn_implementation is None else attn_implementation,
    )
    return Step(description, settings).estimate(count("micro_batch", micro_batch))
