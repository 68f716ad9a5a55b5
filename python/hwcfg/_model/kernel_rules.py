"""Which kernels run where: the rules of torch's SDPA, FlashAttention and Liger.

The formulas, the tracer and the planner all ask here. Nothing in this module needs torch.
"""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple, get_args

from hwcfg._model.recipe import Loss

Device = Literal["cuda", "mps", "cpu"]
Attention = Literal["sdpa", "flash_attention_2", "flash_attention_3", "eager"]

DEVICES: tuple[Device, ...] = get_args(Device)
ATTENTION_IMPLEMENTATIONS: tuple[Attention, ...] = get_args(Attention)
# transformers' name for each FlashAttention package, and the name that hwcfg's GPU rules use.
FLASH_ATTENTION_KERNELS = {"flash_attention_2": "flash_attn2", "flash_attention_3": "flash_attn3"}
# SDPA's flash kernel takes no wider head, so transformers repeats the grouped keys of wider ones.
LARGEST_FLASH_HEAD_DIM = 256
# On a GPU, SDPA pads to a multiple of this many elements: each head for the flash kernel, and each
# row of the mask for the memory-efficient kernel.
SDPA_ALIGNMENT = 8


def default_attention(supported: Iterable[Attention]) -> Attention:
    """Returns the implementation that transformers picks for a model that supports these."""
    return "sdpa" if "sdpa" in supported else "eager"


def sdpa_has_flash_kernel(device: Device, *, ampere_or_later: bool, itemsize: int) -> bool:
    """Whether SDPA can use its flash kernel for inputs with so many bytes per element.

    It is the only fused CUDA kernel that takes the grouped keys of grouped-query attention (GQA).
    Without it, SDPA runs such inputs through its math backend, which keeps the full scores.
    """
    return device == "cuda" and ampere_or_later and itemsize == 2


def sdpa_flash_kernel_takes(head_dims: set[int]) -> bool:
    """Whether SDPA's flash kernel takes queries and values whose heads have these widths."""
    return len(head_dims) == 1 and max(head_dims) <= LARGEST_FLASH_HEAD_DIM


def sdpa_efficient_kernel_takes(head_dims: set[int], itemsize: int) -> bool:
    """Whether SDPA's memory-efficient kernel takes heads of these widths and this element size."""
    return itemsize <= 4 and all(head_dim * itemsize % 16 == 0 for head_dim in head_dims)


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
    old_cpu_sdpa: bool = False,
) -> AttentionKernel:
    """Returns the kernel that runs an attention layer during training.

    Args:
        implementation: transformers' attn_implementation.
        device: Where the layer runs.
        sdpa_has_flash: The result of sdpa_has_flash_kernel() for the inputs.
        grouped_keys: Whether the kernel is given fewer key heads than query heads.
        dropout: Whether the attention weights have dropout.
        old_cpu_sdpa: Whether the CPU's fused kernel is one that does not take grouped keys.
    """
    if implementation == "eager":
        return "eager"
    if implementation in FLASH_ATTENTION_KERNELS:
        return "flash_attn"
    if device == "cuda":
        return "sdpa_math" if grouped_keys and not sdpa_has_flash else "sdpa_fused"
    if old_cpu_sdpa and grouped_keys:
        return "sdpa_math"
    # The CPU's fused kernel does not support dropout, and mps has no fused kernel for backward.
    return "sdpa_math" if device == "mps" or dropout else "sdpa_fused"


class LigerKernels(NamedTuple):
    """What Liger replaces in one type of model."""

    losses: tuple[Loss, ...] = ()
    rms_norm: bool = False
    rotary: bool = False


_BOTH_LOSSES: tuple[Loss, ...] = ("fused", "chunked")
_EVERY_KERNEL = LigerKernels(_BOTH_LOSSES, rms_norm=True, rotary=True)
# From MODEL_TYPE_TO_APPLY_LIGER_FN of liger-kernel 0.8.7 and those functions' defaults, read in
# December 2026. Its "pixtral" is a vision tower, which has no loss.
_LIGER_KERNELS = {
    **dict.fromkeys(
        """exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gpt_oss hunyuan_v1_dense
        hunyuan_v1_moe llama llama4 llama4_text ministral mistral mixtral mllama mllama_text_model
        muse_glimmer olmo2 olmo3 paligemma phi3 qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_vl
        qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_vl
        qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text smollm3""".split(),  # noqa: SIM905
        _EVERY_KERNEL,
    ),
    **dict.fromkeys(
        """deepseek_v2 deepseek_v3 deepseek_v4 gemma4 gemma4_text glm4 glm4v glm4v_moe internvl
        qwen3_next smolvlm""".split(),  # noqa: SIM905
        LigerKernels(_BOTH_LOSSES, rms_norm=True),
    ),
    "granite": LigerKernels(("fused",), rms_norm=True, rotary=True),
    "llava": LigerKernels(_BOTH_LOSSES),
    "nemotron": LigerKernels(_BOTH_LOSSES),
}


def liger_kernels(model_type: str | None) -> LigerKernels:
    """Returns what Liger replaces in this type of model.

    For a type that Liger does not know, Trainer runs the plain loss and does not complain. A model
    that is given only as a size has no type, and is assumed to have every kernel.
    """
    return _EVERY_KERNEL if model_type is None else _LIGER_KERNELS.get(model_type, LigerKernels())


def liger_chunk_rows(tokens: int, vocabulary: int, hidden_size: int) -> int:
    """Returns the number of tokens whose logits Liger's chunked loss builds at a time.

    Liger makes a chunk about as large as the hidden states, rounded up to a power of two of rows.
    """
    chunks = -(-vocabulary // hidden_size)
    rows = -(-tokens // chunks)
    return min(1 << (rows - 1).bit_length(), tokens)


def liger_accumulates_in_place(device: Device, *, ampere_or_later: bool, itemsize: int) -> bool:
    """Whether the chunked loss adds each chunk's gradient to the head's without a temporary."""
    return device == "cuda" and ampere_or_later and itemsize == 2


def mixed_sum_bytes(device: Device, itemsize: int, other_itemsize: int) -> int:
    """Returns the temporary bytes per element that adding two tensors takes beside the result.

    If their types differ, the CPU converts the narrower one first. A GPU does so as it reads.
    """
    return max(itemsize, other_itemsize) if device == "cpu" and itemsize != other_itemsize else 0


def cpu_widens_bfloat16_products(features: Collection[str]) -> bool:
    """Whether oneDNN makes the whole result of a bfloat16 matmul in float32 first.

    It does so on a CPU that has AVX-512 but no bfloat16 instructions, such as Ice Lake.
    """
    return "avx512f" in features and "avx512_bf16" not in features
