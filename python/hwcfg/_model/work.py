"""The work of a forward and a backward pass: arithmetic, memory traffic and kernel launches.

The functions count the kernels that a trace only imitates. Formulas and traces both call them.
"""

import math
from typing import NamedTuple

FLOAT32 = 4  # bytes per element
# A GPU does about so many FLOPs in the time that it takes to move a byte. The figures lie between
# an A100's and an H100's.
_16_BIT_FLOPS_PER_BYTE, _FLOAT32_FLOPS_PER_BYTE = 200, 15
# bitsandbytes reads half a byte for each weight, in this many kernels.
_NF4_BYTES, _DEQUANTIZING_KERNELS = 0.5, 3
# A loss that works on chunks of logits launches about this many kernels in all.
_CHUNKED_LOSS_KERNELS = 64


class Work:
    """Running totals for some kernels. A multiplication and an addition count as two FLOPs.

    Attributes:
        model_flops: The FLOPs that MFU counts: matrix products and convolutions, with all of the
            attention scores, and with nothing that is computed a second time.
        flops_16bit, flops_tf32, flops_float32: The FLOPs that really run, by their type. Only
            convolutions use TF32, as is torch's default.
        attention_flops: The FLOPs that really run in fused 16-bit attention.
        moved_bytes: The bytes that the kernels read and write, less those that a product's
            arithmetic leaves time for.
        kernels: The number of kernels that are launched.
    """

    __slots__ = (
        "attention_flops",
        "flops_16bit",
        "flops_float32",
        "flops_tf32",
        "kernels",
        "model_flops",
        "moved_bytes",
    )

    def __init__(self, kernels: float = 0, moved_bytes: float = 0) -> None:
        self.kernels, self.moved_bytes, self.model_flops = kernels, moved_bytes, 0
        self.flops_16bit = self.flops_tf32 = self.flops_float32 = self.attention_flops = 0.0

    def add(self, other: "Work", times: int = 1, *, is_recomputed: bool = False) -> None:
        self.model_flops += 0 if is_recomputed else times * other.model_flops
        self.flops_16bit += times * other.flops_16bit
        self.flops_tf32 += times * other.flops_tf32
        self.flops_float32 += times * other.flops_float32
        self.attention_flops += times * other.attention_flops
        self.moved_bytes += times * other.moved_bytes
        self.kernels += times * other.kernels

    def add_kernels(self, count: float, moved_bytes: float) -> None:
        self.kernels += count
        self.moved_bytes += moved_bytes

    def add_product(
        self, flops: int, moved_bytes: int, itemsize: int, *, is_convolution: bool = False
    ) -> None:
        """Adds a matrix product or a convolution, which fetches its tensors while it computes."""
        self.model_flops += flops
        if itemsize < FLOAT32:
            self.flops_16bit += flops
            hidden_bytes = flops / _16_BIT_FLOPS_PER_BYTE
        elif is_convolution:
            self.flops_tf32 += flops
            hidden_bytes = 2 * flops / _16_BIT_FLOPS_PER_BYTE
        else:
            self.flops_float32 += flops
            hidden_bytes = flops / _FLOAT32_FLOPS_PER_BYTE
        self.add_kernels(1, max(moved_bytes - hidden_bytes, 0))

    def add_matmul(
        self, rows: int, inputs: int, outputs: int, itemsize: int, *, matrices: int = 1
    ) -> None:
        """Adds a linear layer's product, or that with a stack of `matrices` that share the rows.

        Each of its two gradients takes the same work.
        """
        elements = rows * (inputs + outputs) + matrices * inputs * outputs
        self.add_product(2 * rows * inputs * outputs, itemsize * elements, itemsize)


class PassWork(NamedTuple):
    """The work for one micro batch. The backward pass includes what checkpointing recomputes."""

    forward: Work
    backward: Work


def nf4_matmul(rows: int, inputs: int, outputs: int, itemsize: int) -> Work:
    """bitsandbytes dequantizes the whole matrix for each product, in forward and in backward."""
    work = Work(_DEQUANTIZING_KERNELS, (_NF4_BYTES + itemsize) * inputs * outputs)
    work.add_matmul(rows, inputs, outputs, itemsize)
    return work


def adapter_merge(shape: tuple[int, ...], rank: int, itemsize: int) -> Work:
    """peft adds the product of an adapter's matrices to a copy of a router or a stack of experts.

    `rank` is that of all the experts together.
    """
    work = Work(kernels=2)
    work.add_product(2 * rank * math.prod(shape[-2:]), 2 * itemsize * math.prod(shape), itemsize)
    return work


def computed_share(seq_len: int, *, is_causal: bool, window: int | None = None) -> float:
    """Returns the share of the scores that a fused kernel computes if it is given no mask."""
    reach = min(window or seq_len, seq_len) / seq_len
    return reach * (1 - reach / 2) if is_causal else 1.0


def fused_attention(flops: int, share: float, itemsize: int, tensor_bytes: int) -> PassWork:
    """Returns the work of a kernel that never stores the attention scores.

    Args:
        flops: The FLOPs of the two products in forward, over all of the scores.
        share: The share of the scores that the kernel computes.
        itemsize: Bytes per element of the queries.
        tensor_bytes: The size of the queries, keys, values and output together.
    """
    passes = PassWork(Work(1, tensor_bytes), Work(3, 3 * tensor_bytes))
    # Backward has four products, and also computes the scores again.
    for work, counted, computed in ((passes.forward, 1, 1), (passes.backward, 2, 2.5)):
        work.model_flops = counted * flops
        if itemsize < FLOAT32:
            work.attention_flops = computed * share * flops
        else:
            work.flops_float32 = computed * share * flops
    return passes


def chunked_head(
    rows: int, head_shape: tuple[int, ...], itemsize: int, *, trains_head: bool, is_tiled: bool
) -> PassWork:
    """Returns the work of the head and the loss, if they make the logits a part at a time.

    Liger's chunked loss keeps its gradients from the forward pass. TRL's tiled loss computes the
    logits again in backward.
    """
    vocabulary, hidden_size = head_shape
    logit_bytes = itemsize * rows * vocabulary
    forward = Work(_CHUNKED_LOSS_KERNELS / 2, logit_bytes)
    backward = Work(_CHUNKED_LOSS_KERNELS / 2, 2 * logit_bytes)
    forward.add_matmul(rows, hidden_size, vocabulary, itemsize)
    for _ in range(1 + trains_head):
        backward.add_matmul(rows, hidden_size, vocabulary, itemsize)
    if is_tiled:
        backward.add(forward, is_recomputed=True)
    return PassWork(forward, backward)
