"""The most memory that tensors hold on one device during a training step."""

import itertools

from hwcfg._training.planning.operations import FLOAT32, Layout, Stage, decoder_layer
from hwcfg._training.planning.shape import Shape
from hwcfg._training.planning.step import MemoryEstimate

_TOKEN_BYTES = 16  # an int64 token and its label

Moment = tuple[str, int, int, int]  # name, activations and logits per token, buffers


class Step:
    """A training step's moments, each linear in the number of tokens, for any micro batch."""

    def __init__(
        self,
        shape: Shape,
        *,
        seq_len: int,
        precision: str,
        checkpointing: bool,
        zero: int,
        world_size: int,
        lora_rank: int | None,
        attention_mask: bool,
        attention: str,
        fused_dropout: bool = True,
    ) -> None:
        self._shape, self._seq_len = shape, seq_len
        self._zero, self._world_size = zero, world_size
        self._sharded = world_size > 1 and zero >= 2  # gradients are, at least
        self._master_copy = precision.endswith("mixed") and zero > 0
        autocast = precision.endswith("mixed") and zero == 0
        weight = FLOAT32 if autocast or precision == "32-true" else 2
        self._layout = Layout(
            weight=weight,
            trained=FLOAT32 if lora_rank and not self._master_copy else weight,
            compute=FLOAT32 if precision == "32-true" else 2,
            autocast=autocast,
            checkpointing=checkpointing,
            lora_rank=lora_rank or 0,
            attention=attention,
            fused_dropout=fused_dropout,
        )
        if lora_rank:
            self._tensors = [lora_rank * side for linear in shape.linears() for side in linear[:2]]
            self._trained_in_layer = sum(self._tensors)
            self._trainable = shape.layers * self._trained_in_layer
        else:
            self._tensors = [
                size
                for inputs, outputs, bias in shape.linears()
                for size in ([inputs * outputs, outputs] if bias else [inputs * outputs])
            ]
            self._tensors += [shape.hidden, shape.vocabulary * shape.hidden, shape.hidden]
            self._trained_in_layer = shape.layer_parameters()
            self._trainable = shape.parameters
        self.states = self._model_states()
        self._moments = [*self._passes(attention_mask), self._optimizer_step()]

    def _share(self, size: int, from_stage: int) -> int:
        return -(-size // self._world_size) if self._zero >= from_stage else size

    def _model_states(self) -> dict[str, int]:
        layout = self._layout
        trained = layout.trained * self._trainable
        frozen = layout.weight * self._shape.parameters if layout.lora_rank else 0
        optimizer = 3 * FLOAT32 * self._trainable if self._master_copy else 2 * trained
        return {
            "weights": self._share(trained + frozen, 3),
            "gradients": self._share(trained, 2),
            "optimizer": self._share(optimizer, 1),
        }

    def _buckets(self) -> int:
        """DistributedDataParallel keeps a second copy of the gradients, to reduce."""
        return self.states["gradients"] if self._world_size > 1 and not self._zero else 0

    def _layer_runs(self, attention_mask: bool) -> list[tuple[Stage, int]]:
        """Runs of like layers, with their lengths: those without a mask, then those with one."""
        shape = self._shape
        windowed = shape.window_layers if shape.window and self._seq_len >= shape.window else 0
        masked = shape.layers if attention_mask else windowed
        return [
            (decoder_layer(shape, self._layout, self._seq_len, masked=has_mask), length)
            for has_mask, length in ((False, shape.layers - masked), (True, masked))
            if length
        ]

    def _distributed_buffers(self, head_gradient: int) -> tuple[int, int]:
        """Those held throughout both passes, and those added while backward is in the layers."""
        shape, layout = self._shape, self._layout
        held, in_layers = self._buckets(), 0
        if self._sharded:  # a layer's whole gradient, and the previous one's on its way out
            in_layers += 2 * layout.trained * self._trained_in_layer
        if self._sharded and self._zero == 3:  # embeddings and head, this layer and the next
            held += layout.weight * (shape.outer_parameters() + 2 * shape.layer_parameters())
        if shape.tied or self._sharded:  # the head's gradient waits for the embedding's
            in_layers += head_gradient
        return held, in_layers

    def _passes(self, attention_mask: bool) -> list[Moment]:
        shape, layout, seq_len = self._shape, self._layout, self._seq_len
        stream, table = layout.weight * shape.hidden, shape.vocabulary * shape.hidden
        # A new gradient is whole before it is added to the one that accumulation keeps.
        head_gradient = 0 if layout.lora_rank else layout.trained * table
        held, in_layers = self._distributed_buffers(head_gradient)

        entry = Stage(shape, layout, seq_len)
        entry.dropout(0 if layout.lora_rank else shape.embedding_dropout, layout.weight)
        kept = _TOKEN_BYTES + entry.kept
        # Tied, the head's gradient and the embedding's are summed into a third.
        tables = 3 if shape.tied else 1 + self._sharded
        moments = [("embedding", kept + stream, 0, held + tables * head_gradient)]

        if layout.checkpointing and attention_mask:
            # The layers keep the boolean masks that they were called with.
            kept += seq_len * (2 if 0 < shape.window_layers < shape.layers else 1)
        norm_keeps_input = layout.weight == FLOAT32 or not shape.rms_norm
        casts = 0
        for layer, length in self._layer_runs(attention_mask):
            # Backward reaches the last layer of a run with all the others' tensors still kept.
            if layout.checkpointing:
                kept += length * stream
                below, casts_below = kept - stream * norm_keeps_input, 0
            else:
                kept += length * layer.kept
                casts += length * layer.cast_weights
                below, casts_below = kept - layer.kept, casts - layer.cast_weights
            buffers = held + in_layers + casts_below
            moments += [("backward", below + stream + t, 0, buffers + w) for t, w in layer.moments]

        last_norm = Stage(shape, layout, seq_len)
        last_norm.norm(shape.hidden, layout.weight)
        moments += [
            ("backward", kept + t, 0, held + in_layers + casts) for t, _ in last_norm.moments
        ]

        at_head = kept + last_norm.kept + (0 if layout.lora_rank else layout.compute * shape.hidden)
        head_cast = layout.compute * table if layout.autocast else 0
        logits, floats = layout.compute * shape.vocabulary, FLOAT32 * shape.vocabulary
        moments += [
            ("backward", at_head + stream, logits, held + casts + head_cast + head_gradient),
            # The log-probabilities, their gradient and the logits' gradient, all in float32.
            ("loss", at_head, 3 * floats, held + casts + head_cast),
        ]
        if layout.autocast and not layout.lora_rank:
            # Autocast caches its casts until forward ends, checkpointed layers' too.
            cached = held + shape.layers * layer.cast_weights
            moments += [
                ("forward", kept + layer.largest_temporary * layout.checkpointing, 0, cached),
                ("forward", at_head + stream, logits + 2 * floats, cached + head_cast),
            ]
        return moments

    def _optimizer_step(self) -> Moment:
        """Unfused AdamW holds two temporaries of a parameter's size, and one of the previous."""
        element = FLOAT32 if self._master_copy else self._layout.trained
        elements = max(previous + 2 * size for previous, size in itertools.pairwise(self._tensors))
        buffers = self._share(element * elements, 1) + self._buckets()
        return ("optimizer", _TOKEN_BYTES, 0, buffers)

    def peak_bytes(self, micro_batch: int) -> int:
        tokens = micro_batch * self._seq_len
        moving = max(tokens * (kept + logits) + fixed for _, kept, logits, fixed in self._moments)
        return sum(self.states.values()) + moving

    def largest_micro_batch(self, budget_bytes: int) -> int:
        """0 where not even one sequence fits."""
        room = budget_bytes - sum(self.states.values())
        tokens = min((room - fixed) // (kept + logits) for _, kept, logits, fixed in self._moments)
        return max(tokens // self._seq_len, 0)

    def estimate(self, micro_batch: int) -> MemoryEstimate:
        tokens = micro_batch * self._seq_len
        name, kept, logits, fixed = max(self._moments, key=lambda m: tokens * (m[1] + m[2]) + m[3])
        moving = {"activations": tokens * kept, "logits": tokens * logits, "buffers": fixed}
        breakdown = self.states | moving
        return MemoryEstimate(
            model=self._shape.description,
            parameters=self._shape.parameters,
            trainable_parameters=self._trainable,
            peak_bytes=sum(breakdown.values()),
            peak_moment=name,
            breakdown=breakdown,
        )
