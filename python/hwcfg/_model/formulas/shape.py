"""A decoder's dimensions, and the parameters that follow from them."""

from typing import Literal

from hwcfg._base import Record
from hwcfg._model.description import Parameter
from hwcfg._model.formulas.families import Names

Task = Literal["CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS"]


class Shape(Record):
    family: str
    names: Names
    task: Task
    labels: int  # of a classifier
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    mlp: int
    vocabulary: int
    positions: int  # rows of a learned position table; 0 for rotary positions
    trained_positions: int | None
    window: int | None
    window_layers: int
    windows_last: bool  # those layers are the top ones, and not spread among the rest
    tied: bool
    activation: str
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    attention_dropout: float
    residual_dropout: float
    embedding_dropout: float
    norm: Literal["layer", "rms", "rms-float32"]  # the last applies its weight in float32 too
    pre_norms: bool  # at the start of each branch
    post_norms: bool  # at its end
    query_norms: Literal["head", "projection"] | None  # of queries and keys, and how wide
    gated: bool
    fused_qkv: bool
    fused_gate: bool
    parallel_residual: bool
    float32_softmax: bool  # in eager attention
    score_cap: float | None  # tanh bounds attention's scores
    logit_cap: float | None
    experts: int
    active_experts: int  # for each token
    expert_mlp: int
    sparse_layers: int  # those with experts

    def summary(self) -> str:
        mlp = f"MLP {self.mlp}"
        if self.sparse_layers:
            mlp = f"{self.active_experts} of {self.experts} experts of {self.expert_mlp}"
        head = "" if self.task == "CAUSAL_LM" else f", classifying into {self.labels}"
        return (
            f"{self.family} with {self.layers} layers, hidden size {self.hidden}, "
            f"{mlp} and vocabulary {self.vocabulary}{head}"
        )


class Layer:
    """One layer's matrices by their place, and all its parameters in the model's order."""

    def __init__(self, shape: Shape, *, sparse: bool) -> None:
        self._prefix, self.sparse = shape.names.layer, sparse
        self.parameters: list[Parameter] = []
        names, hidden = shape.names, shape.hidden
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        widths = [queries + 2 * keys] if shape.fused_qkv else [queries, keys, keys]
        self.qkv = [
            self._linear(name, hidden, width, shape.qkv_bias)
            for name, width in zip(names.qkv, widths, strict=True)
        ]
        self.output = self._linear(names.output, queries, hidden, shape.output_bias)
        if sparse:
            experts, inner = shape.experts, shape.expert_mlp
            module = f"{self._prefix}.mlp"
            self.router = Parameter(
                f"{module}.gate", "other", (experts, hidden), lora_names=("gate",)
            )
            stack = Parameter(f"{module}.experts", "experts", ())
            self.mlp_inputs = [
                stack._replace(shape=(experts, 2 * inner, hidden), lora_names=names.experts[:2])
            ]
            self.mlp_output = stack._replace(
                shape=(experts, hidden, inner), lora_names=names.experts[2:]
            )
            self.parameters += [self.router, *self.mlp_inputs, self.mlp_output]
        else:
            width = shape.mlp * (2 if shape.fused_gate else 1)
            self.mlp_inputs = [
                self._linear(name, hidden, width, shape.mlp_bias) for name in names.mlp_inputs
            ]
            self.mlp_output = self._linear(names.mlp_output, shape.mlp, hidden, shape.mlp_bias)
        self.parameters += _norm(shape, hidden) * 2 * (shape.pre_norms + shape.post_norms)
        for width in (queries, keys) if shape.query_norms else ():
            self.parameters += _norm(
                shape, shape.head_dim if shape.query_norms == "head" else width
            )

    def _linear(self, name: str, inputs: int, outputs: int, bias: bool) -> Parameter:
        matrix = Parameter(f"{self._prefix}.{name}", "linear", (outputs, inputs))
        self.parameters += [matrix, Parameter(matrix.module, "other", (outputs,))][: 1 + bias]
        return matrix


def _norm(shape: Shape, width: int) -> list[Parameter]:
    return [Parameter("norm", "other", (width,))] * (2 if shape.norm == "layer" else 1)


def head_matrix(shape: Shape) -> Parameter:
    if shape.task == "CAUSAL_LM":
        return Parameter(
            shape.names.head, "head", (shape.vocabulary, shape.hidden), tied=shape.tied
        )
    return Parameter("score", "classifier", (shape.labels, shape.hidden))


def outer_parameters(shape: Shape) -> list[Parameter]:
    """Those outside the layers: embeddings, the last norm and the head."""
    tables = [shape.vocabulary, shape.positions] if shape.positions else [shape.vocabulary]
    bias = [Parameter("score", "classifier", (shape.labels,))] if shape.task == "TOKEN_CLS" else []
    return [
        *(Parameter("embedding", "embedding", (rows, shape.hidden)) for rows in tables),
        *_norm(shape, shape.hidden),
        head_matrix(shape),
        *bias,
    ]
