"""A decoder's dimensions, and the parameters that follow from them."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from hwcfg._model.description import Dropout, Parameter
from hwcfg._model.formulas.families import ModuleNames

Task = Literal["CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS"]

Norm = Literal[
    "layer",  # LayerNorm.
    "rms",  # RMSNorm that casts back to the input's type before it multiplies by its weight.
    "rms-float32",  # RMSNorm that multiplies by its weight in float32, and casts back last.
]


class LayerSet(NamedTuple):
    """The indexes of some of the layers: those `among` a set, `without` some that are in it."""

    among: Collection[int] = ()
    without: Collection[int] = ()

    @property
    def size(self) -> int:
        return len(self.among) - len(self.without)

    def has(self, layer: int) -> bool:
        return layer in self.among and layer not in self.without


class Shape(NamedTuple):
    """Everything about a decoder's architecture that its memory depends on.

    A layer has two residual branches: attention, and then the MLP. The fields that are not
    explained here mean what they do in transformers' configs.

    Attributes:
        family: transformers' model_type.
        num_labels: The outputs of a classifier, or 0 for a language model.
        learned_positions: The rows of the position embedding, or 0 for rotary embeddings.
        trained_positions: The config's max_position_embeddings.
        sliding_window_layers: The number of layers whose attention has the sliding window.
        sliding_window_layers_last: Whether those are the last layers, rather than spread evenly.
        window_caches: The layers whose cache keeps only the sliding window.
        tied_head: Whether the head shares its weight with the token embedding.
        pre_norms: Whether each branch starts with a norm.
        post_norms: Whether each branch ends with a norm.
        qk_norms: Whether queries and keys have norms, over each head or the whole projection.
        gated_mlp: Whether the MLP multiplies its activation by a second projection, as SwiGLU does.
        fused_qkv: Whether one matrix projects the queries, the keys and the values.
        fused_gate_up: Whether one matrix holds both input projections of a gated MLP.
        parallel_residual: Whether both branches read the layer's input, as in GPT-NeoX.
        float32_softmax: Whether eager attention always computes its softmax in float32.
        attention_softcap: The limit that a tanh puts on the attention scores, if any.
        logit_softcap: The limit that a tanh puts on the logits, if any.
        expert_layers: The layers that have a mixture of experts in place of the MLP.
    """

    family: str
    module_names: ModuleNames
    task: Task
    num_labels: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    learned_positions: int
    trained_positions: int | None
    sliding_window: int | None
    sliding_window_layers: int
    sliding_window_layers_last: bool
    window_caches: LayerSet
    tied_head: bool
    activation: str
    qkv_bias: bool
    attention_output_bias: bool
    mlp_bias: bool
    attention_dropout: float
    residual_dropout: float
    embedding_dropout: float
    norm: Norm
    pre_norms: bool
    post_norms: bool
    qk_norms: Literal["head", "projection"] | None
    gated_mlp: bool
    fused_qkv: bool
    fused_gate_up: bool
    parallel_residual: bool
    float32_softmax: bool
    attention_softcap: float | None
    logit_softcap: float | None
    num_experts: int
    experts_per_token: int
    moe_intermediate_size: int
    expert_layers: LayerSet

    @property
    def moe_layers(self) -> int:
        return self.expert_layers.size

    def with_dropout(self, dropout: Dropout) -> "Shape":
        """Returns the shape without the dropout that is turned off."""
        if dropout == "on":
            return self
        # Only GPT-2 has a module for the attention's dropout. The others pass a number to a kernel.
        keeps_attention_dropout = dropout == "modules-off" and self.family != "gpt2"
        return self._replace(
            attention_dropout=self.attention_dropout if keeps_attention_dropout else 0.0,
            residual_dropout=0.0,
            embedding_dropout=0.0,
        )

    def window_needs_mask(self, tokens: int) -> bool:
        """transformers builds a mask for a sliding window even if the batch has no padding."""
        return bool(self.sliding_window_layers and tokens >= (self.sliding_window or 0))

    def summary(self) -> str:
        mlp = f"MLP {self.intermediate_size}"
        if self.moe_layers:
            experts = f"{self.experts_per_token} of {self.num_experts} experts"
            mlp = f"{experts} of size {self.moe_intermediate_size}"
        head = "" if self.task == "CAUSAL_LM" else f", with a {self.num_labels}-label classifier"
        return (
            f"{self.family} with {self.num_layers} layers, hidden size {self.hidden_size}, "
            f"{mlp} and vocabulary {self.vocab_size}{head}"
        )


class LayerParameters:
    """The parameters of one decoder layer.

    Attributes:
        all: Every parameter, with the matrices in the order in which the model defines them.
        qkv: The query, key and value projections, or the one matrix that fuses them.
        attention_output: The projection after attention.
        mlp_inputs: The gate and up projections, or the one matrix or stack of experts before the
            activation function.
        mlp_output: The down projection, or the experts' stack of them.
        router: The matrix that picks each token's experts. A dense layer does not have it.
    """

    def __init__(self, shape: Shape, *, has_experts: bool) -> None:
        self.has_experts = has_experts
        self.all: list[Parameter] = []
        self._prefix = shape.module_names.layer
        self._add_attention(shape)
        if has_experts:
            self._add_experts(shape)
        else:
            self._add_mlp(shape)
        for has_norms in (shape.pre_norms, shape.post_norms):
            if has_norms:
                self.all += 2 * _norm_parameters(shape, shape.hidden_size)  # one for each branch
        if shape.qk_norms:
            for heads in (shape.num_heads, shape.num_kv_heads):
                width = shape.head_dim if shape.qk_norms == "head" else heads * shape.head_dim
                self.all += _norm_parameters(shape, width)

    def mlp_output_saves_last(self, shape: Shape) -> bool:
        """Whether no operation after the down projection saves a tensor for backward."""
        return not (shape.post_norms or shape.residual_dropout or self.has_experts)

    def _add_attention(self, shape: Shape) -> None:
        names, hidden_size = shape.module_names, shape.hidden_size
        q_width, kv_width = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        widths = [q_width + 2 * kv_width] if shape.fused_qkv else [q_width, kv_width, kv_width]
        self.qkv = [
            self._add_linear(name, hidden_size, width, shape.qkv_bias)
            for name, width in zip(names.qkv, widths, strict=True)
        ]
        self.attention_output = self._add_linear(
            names.attention_output, q_width, hidden_size, shape.attention_output_bias
        )

    def _add_mlp(self, shape: Shape) -> None:
        names, hidden_size = shape.module_names, shape.hidden_size
        width = shape.intermediate_size * (2 if shape.fused_gate_up else 1)
        self.mlp_inputs = [
            self._add_linear(name, hidden_size, width, shape.mlp_bias) for name in names.mlp_inputs
        ]
        self.mlp_output = self._add_linear(
            names.mlp_output, shape.intermediate_size, hidden_size, shape.mlp_bias
        )

    def _add_experts(self, shape: Shape) -> None:
        names, hidden_size = shape.module_names, shape.hidden_size
        experts, width = shape.num_experts, shape.moe_intermediate_size
        self.router = Parameter(
            f"{self._prefix}.mlp.gate", "other", (experts, hidden_size), lora_names=("gate",)
        )
        module = f"{self._prefix}.mlp.experts"
        gate_up = Parameter(
            module, "experts", (experts, 2 * width, hidden_size), lora_names=names.expert_inputs
        )
        down = Parameter(
            module, "experts", (experts, hidden_size, width), lora_names=(names.expert_output,)
        )
        self.mlp_inputs, self.mlp_output = [gate_up], down
        self.all += [self.router, gate_up, down]

    def _add_linear(self, name: str, inputs: int, outputs: int, has_bias: bool) -> Parameter:
        matrix = Parameter(f"{self._prefix}.{name}", "linear", (outputs, inputs))
        self.all.append(matrix)
        if has_bias:
            self.all.append(Parameter(matrix.module, "other", (outputs,)))
        return matrix


def _norm_parameters(shape: Shape, width: int) -> list[Parameter]:
    """Returns a norm's weight and, for LayerNorm, its bias."""
    vector = Parameter("norm", "other", (width,))
    return [vector, vector] if shape.norm == "layer" else [vector]


def head_matrix(shape: Shape) -> Parameter:
    if shape.task != "CAUSAL_LM":
        return Parameter("score", "classifier", (shape.num_labels, shape.hidden_size))
    return Parameter("lm_head", "head", (shape.vocab_size, shape.hidden_size), tied=shape.tied_head)


def outer_parameters(shape: Shape) -> list[Parameter]:
    """Returns the parameters that are in no layer: the embeddings, the last norm and the head."""
    hidden_size = shape.hidden_size
    name = shape.module_names.embedding
    parameters = [Parameter(name, "embedding", (shape.vocab_size, hidden_size))]
    if shape.learned_positions:
        positions = Parameter(
            "transformer.wpe", "embedding", (shape.learned_positions, hidden_size)
        )
        parameters.append(positions)
    parameters += [*_norm_parameters(shape, hidden_size), head_matrix(shape)]
    if shape.task == "TOKEN_CLS":  # Only this kind of head has a bias.
        parameters.append(Parameter("score", "classifier", (shape.num_labels,)))
    return parameters
