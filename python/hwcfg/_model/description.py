"""One description of a model, which formulas and traces both give.

It holds the parameters by role, and what the forward and backward passes keep. Optimizers,
accumulation, sharding and the states of LoRA and NF4 are added on top of it, in memory/.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from hwcfg._base.lazy import lazy_attribute
from hwcfg._model.settings import (
    ALL_LINEAR,
    ATTENTION_IMPLEMENTATIONS,
    Attention,
    Device,
    LoraTargets,
    Loss,
    Quantization,
)

FLOAT32 = 4

Role = Literal[
    "linear",  # a Linear's or Conv1D's matrix: adapted by "all-linear", and packed by NF4
    "head",  # the matrix that gives vocabulary logits: adapted only by name, and never packed
    "classifier",  # a new head's tensor, which is trained whole beside LoRA's adapters
    "embedding",
    "experts",  # a stack of matrices, one for each expert
    "other",  # norms, biases, convolutions, routers
]


class Parameter(NamedTuple):
    module: str  # the dotted name of its module, which lora_targets matches by its end
    role: Role
    shape: tuple[int, ...]  # (outputs, inputs) for "linear" and "head"
    tied: bool = False  # it is another parameter's tensor, and so adds nothing to the count
    frozen: bool = False  # it takes no gradient even in full training
    # peft adapts experts and routers as bare tensors, under the names of the matrices in them.
    # "all-linear" takes them in, and the rank is multiplied by the number of names.
    lora_names: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return 0 if self.tied else math.prod(self.shape)

    def answers_to(self, target: str) -> bool:
        """peft's rule for a name in a list of targets."""
        if self.role in ("linear", "head"):
            return f".{self.module}".endswith(f".{target}")
        return target in self.lora_names

    def adapter_shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        *experts, outputs, inputs = self.shape
        rank *= math.prod(experts) * max(len(self.lora_names), 1)
        return (rank, inputs), (outputs, rank)


class Block(NamedTuple):
    """A run of like layers. Each layer is one unit of sharding and of checkpointing."""

    layers: int
    parameters: tuple[Parameter, ...]  # of one layer


class Pass(NamedTuple):
    """How forward and backward are run. Sizes are bytes per element."""

    seq_len: int | None
    weight: int  # of the model's own weights as the passes see them: 2 or 4
    trained: int  # of a trained parameter and of its gradient: the weights, or LoRA's adapters
    autocast: bool
    checkpointing: bool
    lora_rank: int  # 0 for full training
    lora_targets: LoraTargets
    lora_dropout: float
    packed: bool  # "linear" weights are NF4: unpacked for each product, and never kept
    loss: Loss
    keep_logits: bool
    attention_mask: bool
    attn_implementation: Attention
    device: Device
    flash_sdpa: bool

    @property
    def compute(self) -> int:
        """Of a matrix product's result."""
        return 2 if self.autocast else self.weight

    def adapts(self, parameter: Parameter) -> bool:
        """Whether LoRA puts an adapter on it."""
        if not self.lora_rank:
            return False
        if self.lora_targets == ALL_LINEAR:
            return parameter.role == "linear" or bool(parameter.lora_names)
        return any(map(parameter.answers_to, self.lora_targets))


class Moment(NamedTuple):
    """A point of one micro batch's passes that can be the peak, and the bytes alive there.

    They leave out the parameters and the gradients that are in `.grad`. A new gradient that has
    not got there yet is among the `buffers`.
    """

    # "loss" and "embedding" are the two ends of the backward pass. A Step adds the last two.
    name: Literal["forward", "loss", "backward", "embedding", "optimizer", "loading"]
    layer: int  # counted through all blocks; -1 before the first, and their number after the last
    activations: int  # for each sample
    logits: int  # for each sample
    buffers: int  # whatever the batch
    gradients: int  # elements that this backward pass has put in `.grad` so far
    chunk: Callable[[int], int] | None = None  # more logits, from the micro batch; never falling


class Model:
    """A subclass sets the attributes and gives the moments."""

    summary: str  # such as "llama with 32 layers, hidden size 4096, ..."
    method: Literal["formula", "trace"]
    assumptions: tuple[str, ...] = ()  # such as "tokens are routed evenly"
    blocks: tuple[Block, ...]  # in forward order
    outer: tuple[Parameter, ...]  # those in no block: embeddings, the last norm, the head
    positions: int | None = None  # the longest sequence that runs, if a table of positions ends
    trained_positions: int | None = None  # the config's max_position_embeddings: no hard limit
    model_type: str | None = None  # transformers' name for its family
    stored_dtype: str | None = None  # of its checkpoint, such as "bfloat16", if the config says
    loaded_dtype: str | None = None  # of most of its weights, if it is a module that holds them
    task: str | None = None  # peft's task_type, such as "CAUSAL_LM" or "SEQ_CLS"
    attn_implementations: tuple[Attention, ...] = ATTENTION_IMPLEMENTATIONS  # those it has
    can_checkpoint: bool = True
    grouped_keys: bool = False  # attention has fewer heads of keys than of queries
    needs_seq_len: bool = True  # False where an example, an image or a clip fixes the inputs
    quantization: Quantization | None = None  # what its config asks for
    packed_dtype: str | None = None  # the type of the words that hold its packed weights, if any
    dequantize: bool = False  # its checkpoint is MXFP4, which is trained only once it is unpacked
    overflows_float16: str | None = None  # its family's name, if that cannot run in float16
    lora_defaults: Mapping[str, Any] | None = None  # the keywords that a saved adapter gives

    @lazy_attribute
    def parameters(self) -> int:
        in_blocks = sum(block.layers * p.size for block in self.blocks for p in block.parameters)
        return in_blocks + sum(parameter.size for parameter in self.outer)

    @property
    def distinct_parameters(self) -> tuple[Parameter, ...]:
        """Those of one layer of each block, and then those outside the layers."""
        return (*(p for block in self.blocks for p in block.parameters), *self.outer)

    @lazy_attribute
    def largest_tensor(self) -> int:
        """In elements."""
        return max(parameter.size for parameter in self.distinct_parameters)

    @property
    def vocabulary(self) -> int:
        """The logits for each token; 0 for a model that predicts no tokens."""
        return next((p.shape[0] for p in self.outer if p.role == "head"), 0)

    @lazy_attribute
    def expert_stacks(self) -> list[tuple[int, Parameter]]:
        """Each with the number of layers that have it."""
        return [(b.layers, p) for b in self.blocks for p in b.parameters if p.role == "experts"]

    @property
    def experts(self) -> int:
        """In a layer that has them; 0 for a dense model."""
        return min((stack.shape[0] for _, stack in self.expert_stacks), default=0)

    @lazy_attribute
    def cache(self) -> dict[object, Any]:
        """What a Step has worked out already, as a search asks for much the same many times."""
        return {}

    def moments(self, run: Pass, micro_batch: int) -> Sequence[Moment]:
        """Those outside the layers, and those of the first and the last layer of each block.

        A formula's hold for any micro batch. A trace's are exact at `micro_batch`, and a good
        guess at others. Raises ValueError for a pass that the model cannot run.
        """
        raise NotImplementedError

    def evaluation_bytes(self, run: Pass, batch: int) -> int:
        """The most that Trainer's evaluation of one batch holds, beside the parameters.

        Raises ValueError for a pass that the model cannot run.
        """
        raise NotImplementedError
