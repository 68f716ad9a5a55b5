"""A decoder's passes: its runs of like layers, between the embedding and the loss."""

from collections.abc import Iterator

from hwcfg._model.description import (
    FLOAT32,
    TOKEN_BYTES,
    Block,
    Model,
    Moment,
    PassProfile,
    PassSettings,
)
from hwcfg._model.formulas.operations import DecoderLayer, Stage, Value
from hwcfg._model.formulas.shape import Layer, Shape, head_matrix, outer_parameters
from hwcfg._model.kernel_rules import liger_chunk_rows


class Decoder(Model):
    training_bounds_evaluation = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        # Layers of a kind are taken together, the costlier last, where backward starts.
        kinds = ((shape.layers - shape.sparse_layers, False), (shape.sparse_layers, True))
        self.layers = [(n, Layer(shape, sparse=sparse)) for n, sparse in kinds if n]
        self.blocks = tuple(Block(n, tuple(layer.parameters)) for n, layer in self.layers)
        self.outer = tuple(outer_parameters(shape))
        self.method, self.summary = "formula", shape.summary()
        self.task, self.grouped_keys = shape.task, shape.key_heads < shape.heads
        self.max_positions, self.trained_positions = (
            shape.positions or None,
            shape.trained_positions,
        )
        if shape.family == "gemma2":  # SDPA cannot cap the scores
            self.attn_implementations = tuple(a for a in self.attn_implementations if a != "sdpa")
        if shape.sparse_layers:
            self.assumptions = (
                "experts run as transformers 5's grouped products, whose memory does not depend "
                "on how evenly tokens are routed",
            )

    def profile(self, run: PassSettings, micro_batch: int) -> PassProfile:
        """A formula's profile is exact at every micro batch."""
        return self.memoized(run, lambda: _Passes(self, run).profile())

    def evaluation_bytes(self, run: PassSettings, batch: int) -> int:
        assert run.seq_len is not None
        shape, (outputs, inputs) = self.shape, head_matrix(self.shape).shape
        layers = [
            (count, DecoderLayer(shape, run, run.seq_len, layer, masked=run.attention_mask))
            for count, layer in self.layers
        ]
        # Without gradients a layer keeps nothing, so this bounds what it holds at once.
        in_layer = max(layer.kept + layer.largest_temporary for _, layer in layers)
        # The logits and their float32 copy. The plain loss adds the log-probabilities.
        copies = (run.compute_itemsize != FLOAT32) + (run.loss == "plain")
        at_loss = outputs * (run.compute_itemsize + FLOAT32 * copies)
        casts = sum(count * layer.cached_weights for count, layer in layers)
        casts += run.compute_itemsize * outputs * inputs * run.autocast
        each_token = TOKEN_BYTES + run.weight_itemsize * shape.hidden + max(in_layer, at_loss)
        return batch * run.seq_len * each_token + casts


class _Passes:
    """Goes forward through the model, noting what backward will find at each place."""

    def __init__(self, decoder: Decoder, run: PassSettings) -> None:
        assert run.seq_len is not None
        self.shape = shape = decoder.shape
        self.run, self.seq_len, self.head = run, run.seq_len, head_matrix(shape)
        self.stream = run.weight_itemsize * shape.hidden
        self.moments: list[Moment] = []
        self.kept = TOKEN_BYTES
        self.copied_weights = self.cached_weights = 0
        # accelerate hands back an autocast model's logits in float32.
        self.held_logits = run.keep_logits * run.weight_itemsize * self.head.shape[0]

        runs = list(self._runs(decoder))
        outputs, inputs = self.head.shape
        self.head_trained = not run.lora or self.head.role == "classifier"
        self.head_gradient = run.trainable_itemsize * outputs * inputs * self.head_trained
        # A shared head's gradient waits for the embedding's.
        self.waiting = self.head_gradient * shape.tied
        self.after_head = outputs * inputs * (self.head_trained and not shape.tied)
        self.above = self.after_head + sum(length * layer.trained for length, layer in runs)

        self._embedding()
        start = 0
        for length, layer in runs:
            self._layers(start, length, layer)
            start += length
        self._head()

    def profile(self) -> PassProfile:
        seq_len, (vocabulary, hidden) = self.seq_len, self.head.shape

        def chunk_rows(micro_batch: int) -> int:
            return liger_chunk_rows(seq_len * micro_batch, vocabulary, hidden)

        return PassProfile(
            self.moments,
            input_bytes=TOKEN_BYTES * seq_len,
            chunk_rows=chunk_rows if self.run.loss == "chunked" else None,
        )

    def _note(self, name: str, layer: int, kept: int, logits: int, buffers: int, done: int) -> None:
        moment = Moment(name, layer, self.seq_len * kept, self.seq_len * logits, buffers, done)  # type: ignore[arg-type]
        self.moments.append(moment)

    def _windowed(self) -> int:
        shape = self.shape
        return shape.window_layers if shape.window and self.seq_len >= shape.window else 0

    def _runs(self, decoder: Decoder) -> Iterator[tuple[int, DecoderLayer]]:
        """Runs of like layers, with their lengths. Those with a mask are apart from the rest."""
        shape = self.shape
        unmasked = 0 if self.run.attention_mask else shape.layers - self._windowed()
        for length, layer in decoder.layers:
            plain = min(length, unmasked)
            unmasked -= plain
            runs = [
                (count, DecoderLayer(shape, self.run, self.seq_len, layer, masked=masked))
                for count, masked in ((plain, False), (length - plain, True))
                if count
            ]
            yield from runs if shape.windows_last else sorted(runs, key=lambda run: run[1].kept)

    def _embedding(self) -> None:
        shape, run = self.shape, self.run
        entry = Stage(shape, run, self.seq_len)
        # Checkpointing makes a frozen embedding's output need a gradient.
        if not run.lora or run.checkpointing:
            entry.dropout(Value(shape.hidden, run.weight_itemsize), shape.embedding_dropout)
        self.kept += entry.kept
        gradient = 0 if run.lora else run.trainable_itemsize * shape.vocabulary * shape.hidden
        # Shared, the head's gradient and the embedding's are summed into a third.
        tables = gradient * (3 if shape.tied else 1)
        self._note("embedding", -1, self.kept + self.stream, self.held_logits, tables, self.above)
        if run.checkpointing:  # the layers keep the masks that they were called with
            masks = 2 if 0 < shape.window_layers < shape.layers else 1
            if run.attn_implementation == "eager":
                self.kept += masks * run.weight_itemsize * self.seq_len
            elif run.attn_implementation == "sdpa" and run.attention_mask:
                self.kept += masks * self.seq_len

    def _layers(self, start: int, length: int, layer: DecoderLayer) -> None:
        run, stream, seq_len = self.run, self.stream, self.seq_len
        each, copies = (stream, 0) if run.checkpointing else (layer.kept, layer.copied_weights)
        # A checkpointed layer's input is kept anyway, and is not counted again with its tensors.
        own_input = stream if run.checkpointing and not layer.keeps_input else 0
        if run.lora and not run.checkpointing and not start:
            self.kept -= layer.first_norm  # nothing before it needs a gradient
        logits = seq_len * self.held_logits
        moments = layer.possible_peaks()
        for index in {0, length - 1}:
            # Backward reaches a layer with all the lower ones' tensors still kept.
            kept = self.kept + index * each + own_input + stream
            buffers = self.waiting + self.copied_weights + index * copies
            done = self.above - index * layer.trained
            self.moments += [
                Moment(
                    "backward", start + index, seq_len * (kept + t), logits, buffers + w, done - n
                )
                for t, w, n in moments
            ]
        self.kept += length * each
        self.copied_weights += length * copies
        self.above -= length * layer.trained
        self.cached_weights += length * layer.cached_weights
        if self.cached_weights and run.checkpointing:  # autocast caches their casts too
            kept = self.kept + layer.largest_temporary
            self._note("forward", start + length - 1, kept, 0, self.cached_weights, 0)

    def _head(self) -> None:
        shape, run, top = self.shape, self.run, self.shape.layers
        stage = Stage(shape, run, self.seq_len)
        hidden = stage.norm(Value(shape.hidden, run.weight_itemsize))
        buffers = self.waiting + self.copied_weights
        for size, _, _ in stage.moments:
            self._note("backward", top, self.kept + size, self.held_logits, buffers, self.above)
        if shape.task == "TOKEN_CLS":
            hidden = stage.dropout(hidden, 0.1)
        if run.loss == "chunked":
            self._chunked_loss(self.kept + stage.kept)
            return
        stage.linear(hidden, self.head)
        kept, buffers = self.kept + stage.kept, self.copied_weights + stage.copied_weights
        width, held = self.head.shape[0], self.held_logits
        logits, floats = run.compute_itemsize * width, FLOAT32 * width
        capped = logits if shape.logit_cap and shape.task == "CAUSAL_LM" else 0
        self._note(
            "backward", top, kept + self.stream, held + logits, buffers + self.head_gradient, 0
        )
        # Plain: the log-probabilities, their gradient and the logits' gradient, all in float32.
        # Fused: the kernel works in place on a float32 copy, and older transformers shifts another.
        copies = 3 if run.loss == "plain" else 2
        self._note("loss", top, kept, held + capped + copies * floats, buffers, 0)
        # The logits, their float32 copy and the log-probabilities; or accelerate's copy of them.
        copies = (run.compute_itemsize != FLOAT32) + (run.loss == "plain" or run.autocast)
        cached = max(self.cached_weights, self.copied_weights) + stage.copied_weights
        self._note("forward", top, kept + self.stream, capped + logits + copies * floats, cached, 0)

    def _chunked_loss(self, kept: int) -> None:
        """Liger makes both gradients during forward, from one chunk of logits at a time."""
        run, (vocabulary, hidden) = self.run, self.head.shape
        table = vocabulary * hidden
        buffers = max(self.cached_weights, self.copied_weights) + self.head_gradient
        if run.autocast:
            buffers += run.compute_itemsize * table
        in_place = run.liger_accumulates_in_place
        if self.head_trained and not in_place:  # a chunk's gradient, and that in float32
            buffers += table * (
                FLOAT32 + (run.compute_itemsize if run.compute_itemsize != FLOAT32 else 0)
            )
        row = vocabulary * run.compute_itemsize
        activations = self.seq_len * (kept + 2 * self.stream)
        self.moments.append(Moment("forward", self.shape.layers, activations, 0, buffers, 0, row))
