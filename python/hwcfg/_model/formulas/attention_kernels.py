"""Which attention kernel runs for a layer."""

from typing import Literal

from hwcfg._model.kernel_rules import (
    FLASH_ATTENTION_KERNELS,
    LARGEST_FLASH_HEAD_DIM,
    Attention,
    Device,
)

AttentionKernel = Literal[
    "eager",  # The model's own matmuls and softmax, which save the full attention scores.
    "sdpa_math",  # SDPA's math backend, which saves them too, in float32.
    "sdpa_fused",  # Any other backend of SDPA. None of them saves the scores.
    "flash_attn",  # The FlashAttention package, which does not save them either.
]


def repeats_grouped_keys(implementation: Attention, *, masked: bool, head_dim: int) -> bool:
    """Whether transformers repeats grouped keys and values to give each query head its own."""
    if implementation == "sdpa":
        return masked or head_dim > LARGEST_FLASH_HEAD_DIM
    return implementation == "eager"


def attention_kernel(
    implementation: Attention,
    device: Device,
    *,
    sdpa_has_flash: bool,
    grouped_keys: bool,
    dropout: bool,
) -> AttentionKernel:
    """Returns the kernel that runs an attention layer during training.

    Args:
        implementation: transformers' attn_implementation.
        device: Where the layer runs.
        sdpa_has_flash: The result of sdpa_has_flash_kernel() for the inputs.
        grouped_keys: Whether the kernel is given fewer key heads than query heads.
        dropout: Whether the attention weights have dropout.
    """
    if implementation == "eager":
        return "eager"
    if implementation in FLASH_ATTENTION_KERNELS:
        return "flash_attn"
    if device == "cuda":
        return "sdpa_math" if grouped_keys and not sdpa_has_flash else "sdpa_fused"
    # The CPU's fused kernel does not support dropout, and mps has no fused kernel for backward.
    return "sdpa_math" if device == "mps" or dropout else "sdpa_fused"
