"""The description of a model: its parameters, and what its forward and backward passes keep.

Formulas and traces both produce one, and nothing above this package can tell which did. The
optimizer, gradient accumulation and sharding are added on top of it in hwcfg._cost.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from hwcfg._base.lazy import lazy_attribute
from hwcfg._model import kernel_rules
from hwcfg._model.kernel_rules import ATTENTION_IMPLEMENTATIONS, Attention, Device
from hwcfg._model.recipe import ALL_LINEAR, Lora, Loss, Quantization
from hwcfg._model.work import FLOAT32 as FLOAT32
from hwcfg._model.work import PassWork

if TYPE_CHECKING:
    from hwcfg._model.decoder_stack import DecoderStack

TOKEN_BYTES = 16  # an int64 token id and its int64 label

_Value = TypeVar("_Value")

Role = Literal[
    "linear",  # The matrix of a Linear or Conv1D. "all-linear" adapts it, and NF4 quantizes it.
    "head",  # The matrix that produces vocabulary logits. It is adapted only if it is named.
    "classifier",  # A tensor of a new head, which is trained in full beside LoRA's adapters.
    "embedding",
    "experts",  # A stack of matrices, one for each expert.
    "other",  # Norms, biases, convolutions and routers.
]


class Parameter(NamedTuple):
    """One parameter tensor.

    Attributes:
        module: The dotted name of its module. A LoRA target matches the end of this name.
        role: What the tensor is for.
        shape: Its shape, which is (outputs, inputs) for a "linear" or a "head".
        tied: Whether it shares another parameter's tensor, and so takes no memory of its own.
        frozen: Whether it gets no gradient even in full training.
        lora_names: For experts and routers, which peft adapts as bare tensors, the target names of
            the matrices in the tensor. The adapter's rank is multiplied by the number of names.
    """

    module: str
    role: Role
    shape: tuple[int, ...]
    tied: bool = False
    frozen: bool = False
    lora_names: tuple[str, ...] = ()

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """The number of elements that it adds to the model."""
        return 0 if self.tied else math.prod(self.shape)

    def is_in_module(self, name: str) -> bool:
        """Whether its module's name ends in this one, which is how peft matches names."""
        return f".{self.module}".endswith(f".{name}")

    def matches_target(self, target: str) -> bool:
        """Whether peft would match this parameter to a name in `target_modules`."""
        if self.role in ("linear", "head"):
            return self.is_in_module(target)
        return target in self.lora_names

    def is_adapted_by(self, lora: Lora | None) -> bool:
        if not lora:
            return False
        if lora.targets == ALL_LINEAR:
            return self.role == "linear" or bool(self.lora_names)
        return any(map(self.matches_target, lora.targets))

    def is_trained_with(self, lora: Lora | None) -> bool:
        """Whether the tensor, or under LoRA peft's whole copy of it, gets a gradient."""
        if not lora:
            return not self.frozen
        saved = lora.modules_to_save
        return self.role == "classifier" or bool(saved and any(map(self.is_in_module, saved)))

    def adapter_shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the shapes of LoRA's matrices A and B for this parameter."""
        *experts, outputs, inputs = self.shape
        rank *= math.prod(experts) * max(len(self.lora_names), 1)
        return (rank, inputs), (outputs, rank)


class Block(NamedTuple):
    """A run of identical layers. Each layer is one unit of sharding and of checkpointing."""

    layers: int
    parameters: tuple[Parameter, ...]  # of one layer


# "tiled" is TRL's chunked loss, and "chunked" is Liger's.
PassLoss = Loss | Literal["tiled"]
# "modules-off" is training with every nn.Dropout at zero, and "off" is evaluation mode.
Dropout = Literal["on", "modules-off", "off"]


class PassSettings(NamedTuple):
    """Everything that decides which tensors a forward and a backward pass allocate.

    Attributes:
        seq_len: Tokens in a sequence, or None if the inputs have no length to set.
        weight_itemsize: Bytes per element of the model's own weights, as the passes see them.
        trainable_itemsize: Bytes per element of a trained parameter and of its gradient. Under
            LoRA, those are the adapters.
        autocast: Whether the passes run under 16-bit autocast.
        checkpointing: Whether each layer's forward pass is run again during backward.
        lora: The adapters, or None if every weight is trained.
        quantized: Whether the "linear" weights are NF4, which is dequantized for each matmul.
        loss: How the loss is computed.
        keep_logits, attention_mask, attn_implementation, device: As in plan().
        ampere_or_later: Whether the GPU has the kernels that NVIDIA's have had since Ampere.
        old_cpu_sdpa: Whether this is the CPU, under a torch whose fused SDPA takes no grouped keys.
        has_triton: Whether the tiled loss runs as Triton's kernels.
        labelled_len: The most tokens of a sequence that have a label, if that is not all of them.
        dropout: Which of the model's own dropout is on.
    """

    seq_len: int | None = None
    weight_itemsize: int = FLOAT32
    trainable_itemsize: int = FLOAT32
    autocast: bool = False
    checkpointing: bool = False
    lora: Lora | None = None
    quantized: bool = False
    loss: PassLoss = "plain"
    keep_logits: bool = False
    attention_mask: bool = True
    attn_implementation: Attention = "sdpa"
    device: Device = "cuda"
    ampere_or_later: bool = True
    old_cpu_sdpa: bool = False
    has_triton: bool = True
    labelled_len: int | None = None
    dropout: Dropout = "on"

    @property
    def scored_len(self) -> int:
        """The tokens of a sequence for which the tiled loss computes logits.

        Only its path with Triton leaves out the tokens that have no label.
        """
        assert self.seq_len
        return (self.has_triton and self.labelled_len) or self.seq_len

    def with_dropout(self, dropout: Dropout) -> "PassSettings":
        """Returns the settings with less dropout, in the model and in LoRA's adapters."""
        lora = self.lora
        if lora and lora.dropout and dropout != "on":
            lora = lora._replace(dropout=0.0)
        return self._replace(dropout=dropout, lora=lora)

    def gradient_elements(self, parameter: Parameter) -> int:
        """Returns the size of a parameter's own gradient, in elements of `trainable_itemsize`.

        peft leaves its whole copy of a module in the weights' type. So beside float32 adapters, a
        16-bit copy counts as half as many elements.
        """
        if not parameter.is_trained_with(self.lora):
            return 0
        return parameter.elements * self.weight_itemsize // self.trainable_itemsize

    @property
    def uses_liger(self) -> bool:
        return self.loss in ("fused", "chunked")

    @property
    def compute_itemsize(self) -> int:
        """Bytes per element of a matmul's output."""
        return 2 if self.autocast else self.weight_itemsize

    @property
    def lora_itemsize(self) -> int:
        """Bytes per element of an adapter's two matmuls."""
        return self.compute_itemsize if self.autocast else self.trainable_itemsize

    def lora_input_itemsize(self, itemsize: int, *, is_quantized: bool) -> int:
        """peft converts an input to the adapter's type, except for NF4 under autocast."""
        return itemsize if is_quantized and self.autocast else self.trainable_itemsize

    def dropout_mask_itemsize(self, input_itemsize: int) -> int:
        """CUDA's dropout makes a mask of bools. The CPU's makes noise in the input's type."""
        return 1 if self.device == "cuda" else input_itemsize

    @property
    def sdpa_has_flash_kernel(self) -> bool:
        return kernel_rules.sdpa_has_flash_kernel(
            self.device, ampere_or_later=self.ampere_or_later, itemsize=self.compute_itemsize
        )

    @property
    def liger_accumulates_in_place(self) -> bool:
        return kernel_rules.liger_accumulates_in_place(
            self.device, ampere_or_later=self.ampere_or_later, itemsize=self.compute_itemsize
        )


MomentName = Literal["forward", "loss", "backward", "embedding"]


class Moment(NamedTuple):
    """A point in the passes over one micro batch that could be the peak, and what is alive then.

    The parameters are left out, and so are the gradients that have reached `.grad`.

    Attributes:
        name: The part of the passes. Backward starts at "loss" and ends at "embedding".
        layer: The layer that is running, counted through all blocks. It is -1 before the first
            layer, and the number of layers after the last.
        activations: Bytes of activations for each sample.
        logits: Bytes of logits for each sample.
        buffers: Bytes that do not depend on the batch, such as autocast's copies of the weights,
            or a new gradient that is on its way to `.grad`.
        gradient_elements: The elements that this backward pass has put in `.grad` so far, as
            PassSettings.gradient_elements() counts them.
        chunk_row_bytes: Bytes for each row in the chunk of logits that a chunked loss holds.
    """

    name: MomentName
    layer: int
    activations: int
    logits: int
    buffers: int
    gradient_elements: int
    chunk_row_bytes: int = 0


class PassProfile:
    """What a model keeps in memory during its passes, for one choice of PassSettings.

    Attributes:
        moments: The possible peaks in the embedding, the head, and the first and last layer of
            each block.
        input_bytes: The bytes of one sample's inputs, which outlive the passes.
        buffer_bytes: The bytes of the modules' own buffers, which outlive them too.
        chunk_rows: For a micro batch, the rows in a chunked loss's chunk of logits. They never
            shrink as the batch grows.
        kept: With the tiled loss, what is in memory between the forward and the backward pass.
    """

    def __init__(
        self,
        moments: Sequence[Moment],
        *,
        input_bytes: int,
        buffer_bytes: int = 0,
        chunk_rows: Callable[[int], int] | None = None,
        kept: Moment | None = None,
    ) -> None:
        self.moments, self.chunk_rows, self.kept = moments, chunk_rows, kept
        self.input_bytes, self.buffer_bytes = input_bytes, buffer_bytes

    def peak_bytes(self, batch: int) -> int:
        """Returns the most that the moments hold, without the parameters and their gradients."""
        rows = self.chunk_rows(batch) if self.chunk_rows else 0
        return max(
            batch * (m.activations + m.logits) + m.buffers + rows * m.chunk_row_bytes
            for m in self.moments
        )


class Generation(NamedTuple):
    """The two passes of generate() that can hold the most. Their activations include the KV cache.

    Attributes:
        prefill: The pass over the whole prompt.
        decoding: The pass for the last token.
    """

    prefill: PassProfile
    decoding: PassProfile


class Model:
    """A subclass sets the attributes, and implements the methods that give profiles and work.

    Attributes:
        summary: The model in words, such as "llama with 32 layers, hidden size 4096, ...".
        method: How the description was made. It is only for showing to the user.
        assumptions: What the description takes for granted.
        blocks: The layers, in forward order.
        outer: The parameters that are in no layer: the embeddings, the last norm and the head.
        max_positions: The longest sequence that runs at all, if the model has a position table.
        trained_positions: The config's max_position_embeddings, which is not a hard limit.
        config: The config that it is from. It is empty for a size, and for a plain module.
        model_type: transformers' name for the model's family.
        stored_dtype: The checkpoint's type, such as "bfloat16", if the config gives it.
        loaded_dtype: The type of most of the weights, if the model is a loaded module.
        task: peft's task_type, such as "CAUSAL_LM" or "SEQ_CLS".
        attn_implementations: The attention implementations that the model supports.
        can_checkpoint: Whether it supports gradient checkpointing.
        grouped_keys: Whether it uses grouped-query attention (fewer key heads than query heads).
        experts_per_token: How many experts a router chooses, if it has any and that is known.
        needs_seq_len: False if an example, an image or an audio clip fixes the size of the inputs.
        has_torch_rnn: Whether it has one of torch's own recurrent layers, such as an LSTM.
        has_adapters: Whether it comes with LoRA's adapters, saved or already put on a module.
        quantization: The 4-bit format that the checkpoint is already in, if any.
        quant_storage_dtype: The type of the tensors that hold those 4-bit weights.
        dequantize: Whether the checkpoint is MXFP4, which has to be dequantized to be trained.
        overflows_float16: The name of the model's family, if that cannot run in float16.
        recipe_defaults: The recipe's keywords that the config or a saved adapter gives.
    """

    summary: str
    method: Literal["formula", "trace"]
    assumptions: tuple[str, ...] = ()
    blocks: tuple[Block, ...]
    outer: tuple[Parameter, ...]
    max_positions: int | None = None
    trained_positions: int | None = None
    config: Mapping[str, Any] = {}
    model_type: str | None = None
    stored_dtype: str | None = None
    loaded_dtype: str | None = None
    task: str | None = None
    attn_implementations: tuple[Attention, ...] = ATTENTION_IMPLEMENTATIONS
    can_checkpoint: bool = True
    grouped_keys: bool = False
    experts_per_token: int | None = None
    needs_seq_len: bool = True
    has_torch_rnn: bool = False
    has_adapters: bool = False
    quantization: Quantization | None = None
    quant_storage_dtype: str | None = None
    dequantize: bool = False
    overflows_float16: str | None = None
    recipe_defaults: Mapping[str, Any] = {}

    def profile(self, settings: PassSettings, micro_batch: int) -> PassProfile:
        """Returns a profile that is exact at this micro batch, and scales linearly to any other.

        Raises ValueError if the model cannot run with these settings.
        """
        raise NotImplementedError

    def is_profile_cheap(self, settings: PassSettings, micro_batch: int) -> bool:
        """Whether profile() would return at once, rather than in seconds."""
        return True

    def inference_profile(self, settings: PassSettings, batch: int) -> PassProfile:
        """Like profile(), for a forward pass that computes the loss without gradients."""
        raise NotImplementedError

    def generation(self, settings: PassSettings, prompt_len: int, batch: int) -> Generation:
        """Like profile(), for extending prompts of this length to `settings.seq_len` tokens."""
        raise NotImplementedError

    def decoder_stack(self, itemsize: int) -> "DecoderStack":
        """Returns the layers of a causal language model whose weights have so many bytes each.

        Raises ValueError if their caches cannot be sized.
        """
        raise NotImplementedError

    def work(self, settings: PassSettings, micro_batch: int) -> PassWork:
        """Returns the work of the passes that profile() describes. It must not be changed."""
        raise NotImplementedError

    def describable_length(self, seq_len: int) -> int:
        """Returns the longest sequence, up to `seq_len`, that profile() accepts."""
        return seq_len

    @property
    def headline(self) -> str:
        """The model in words, with its size."""
        return f"{self.parameters:,} parameters, {self.summary}"

    @lazy_attribute
    def parameters(self) -> int:
        """The number of elements in all parameters."""
        in_blocks = sum(block.layers * p.size for block in self.blocks for p in block.parameters)
        return in_blocks + sum(parameter.size for parameter in self.outer)

    @lazy_attribute
    def layer_count(self) -> int:
        return sum(block.layers for block in self.blocks)

    @property
    def distinct_parameters(self) -> tuple[Parameter, ...]:
        """The parameters of one layer of each block, and then those outside the layers."""
        return (*(p for block in self.blocks for p in block.parameters), *self.outer)

    @property
    def savable_parameters(self) -> list[Parameter]:
        """The parameters that lora_modules_to_save may name: the embeddings and the head."""
        return [p for p in self.outer if p.role in ("embedding", "head", "classifier")]

    @lazy_attribute
    def largest_tensor(self) -> int:
        """The number of elements in the largest parameter."""
        return max(parameter.size for parameter in self.distinct_parameters)

    @property
    def vocabulary(self) -> int:
        """The number of logits for each token, or 0 for a model that predicts no tokens."""
        return next((p.shape[0] for p in self.outer if p.role == "head"), 0)

    @lazy_attribute
    def expert_stacks(self) -> list[tuple[int, Parameter]]:
        """Each stack of experts, paired with the number of layers that have one."""
        return [(b.layers, p) for b in self.blocks for p in b.parameters if p.role == "experts"]

    @property
    def expert_parameters(self) -> int:
        """The number of elements in all the stacks of experts."""
        return sum(layers * stack.size for layers, stack in self.expert_stacks)

    @lazy_attribute
    def largest_expert_stack(self) -> int:
        """The number of elements in it, or 0 for a dense model."""
        return max((stack.size for _, stack in self.expert_stacks), default=0)

    @property
    def experts(self) -> int:
        """The number of experts in a layer, or 0 for a dense model."""
        return min((stack.shape[0] for _, stack in self.expert_stacks), default=0)

    @lazy_attribute
    def _memo(self) -> dict[object, Any]:
        return {}

    def memoized(self, key: object, compute: Callable[[], _Value]) -> _Value:
        """Computes a value once for this model, since a plan's search asks for it many times."""
        if key not in self._memo:
            self._memo[key] = compute()
        value: _Value = self._memo[key]
        return value
