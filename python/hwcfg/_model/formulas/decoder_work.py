"""Counts the work of a decoder's forward and backward passes, layer by layer."""

from collections.abc import Iterator, Sequence

from hwcfg._model.description import FLOAT32, Parameter, PassSettings
from hwcfg._model.formulas.operation_work import WorkCounter
from hwcfg._model.formulas.operations import layer_attention_kernel
from hwcfg._model.formulas.shape import LayerParameters, Shape, head_matrix
from hwcfg._model.work import PassWork, Work, chunked_head, computed_share, fused_attention

# Making the masks and the rotary tables launches about this many small kernels.
_SETUP_KERNELS = 30


def decoder_work(
    shape: Shape,
    layer_kinds: Sequence[tuple[int, LayerParameters]],
    embedding: Parameter,
    settings: PassSettings,
    batch: int,
) -> PassWork:
    """`layer_kinds` pairs each kind of layer with the number of them."""
    total = WorkCounter(shape, settings, batch, needs_gradient=False)
    if embedding.is_trained_with(settings.lora):
        total.accumulate_gradient(embedding.elements)
    itemsize = settings.weight_itemsize
    total.elementwise(shape.hidden_size, (_SETUP_KERNELS, 2 * itemsize), (1, 2 * itemsize))
    for count, parameters, window in _layer_groups(shape, layer_kinds):
        left = count
        while left:
            # A layer whose input needs no gradient does less in backward, so it is counted alone.
            layer = _Layer(shape, settings, batch, needs_gradient=total.needs_gradient)
            layer.run(parameters, window)
            layers = left if layer.needs_gradient == total.needs_gradient else 1
            total.forward.add(layer.forward, layers)
            total.backward.add(layer.backward, layers)
            total.needs_gradient = layer.needs_gradient
            left -= layers
    total.norm(shape.hidden_size, itemsize)
    _add_head_and_loss(total, head_matrix(shape))
    return PassWork(total.forward, total.backward)


def _layer_groups(
    shape: Shape, layer_kinds: Sequence[tuple[int, LayerParameters]]
) -> Iterator[tuple[int, LayerParameters, int | None]]:
    """Splits each kind of layer into those with the sliding window and those without it."""
    windowed_left = shape.sliding_window_layers if shape.sliding_window else 0
    for count, parameters in layer_kinds:
        windowed = min(count, windowed_left)
        windowed_left -= windowed
        yield windowed, parameters, shape.sliding_window
        yield count - windowed, parameters, None


def _add_head_and_loss(counter: WorkCounter, head: Parameter) -> None:
    settings, itemsize, outputs = counter.settings, counter.itemsize, head.shape[0]
    if settings.loss in ("chunked", "tiled"):
        trains_head, is_tiled = head.is_trained_with(settings.lora), settings.loss == "tiled"
        if trains_head:
            counter.accumulate_gradient(head.elements)
        rows = counter.tokens // counter.seq_len * settings.scored_len
        counter.add(
            chunked_head(rows, head.shape, itemsize, trains_head=trains_head, is_tiled=is_tiled)
        )
        return
    counter.linears([head], settings.weight_itemsize)
    if counter.shape.logit_softcap:
        counter.elementwise(outputs, (3, 6 * itemsize), (3, 7 * itemsize))
    counter.cast(outputs, itemsize, FLOAT32)
    # The two passes of Liger's loss move 5 float32 numbers for each logit, and torch's move 7.
    forward, backward = (3, 2) if settings.loss == "fused" else (2, 5)
    counter.elementwise(outputs, (4, forward * FLOAT32), (2, backward * FLOAT32))


class _Layer(WorkCounter):
    def run(self, parameters: LayerParameters, window: int | None) -> None:
        shape, settings, residual = self.shape, self.settings, self.settings.weight_itemsize
        # bitsandbytes returns its input's type, even under autocast.
        projected = residual if settings.quantized else self.itemsize
        input_needs_gradient = self.needs_gradient
        self._start_branch()
        self.linears(parameters.qkv, residual)
        self._attention(window)
        self.linears([parameters.attention_output], self.itemsize)
        self._end_branch()

        attention_needs_gradient = self.needs_gradient
        if shape.parallel_residual:
            self.needs_gradient = input_needs_gradient
        self._start_branch()
        if parameters.has_experts:
            self._experts(parameters)
        else:
            self.linears(parameters.mlp_inputs, residual)
            self.activation(shape.intermediate_size, projected, is_fused_pair=shape.fused_gate_up)

        # Checkpointing recomputes a layer only as far as the last tensor that it saves.
        recomputed = self.forward
        if not parameters.has_experts:
            if parameters.mlp_output_saves_last(shape) and not parameters.mlp_output.is_adapted_by(
                settings.lora
            ):
                recomputed = Work()
                recomputed.add(self.forward)
            self.linears([parameters.mlp_output], projected)
        self._end_branch()
        self.needs_gradient |= attention_needs_gradient
        self._biases(parameters)
        if settings.checkpointing:
            self.backward.add(recomputed, is_recomputed=True)

    def _biases(self, parameters: LayerParameters) -> None:
        """They add no work to a matrix product, but their casts and gradients are kernels."""
        shape, casts = self.shape, self.settings.autocast
        biases = shape.qkv_bias * len(parameters.qkv) + shape.attention_output_bias
        biases += shape.mlp_bias * (len(parameters.mlp_inputs) + 1)
        self.forward.add_kernels(biases * casts, 0)
        self.backward.add_kernels(0 if self.settings.lora else biases * (2 + casts), 0)

    def _start_branch(self) -> None:
        if self.shape.pre_norms:
            self.norm(self.shape.hidden_size, self.settings.weight_itemsize)

    def _end_branch(self) -> None:
        shape, residual = self.shape, self.settings.weight_itemsize
        if shape.post_norms:
            self.norm(shape.hidden_size, self.itemsize)
        self.dropout(shape.hidden_size, self.itemsize, shape.residual_dropout)
        self.elementwise(shape.hidden_size, (1, 3 * residual), (1, 3 * residual))

    def _attention(self, window: int | None) -> None:
        shape, settings, itemsize, seq_len = self.shape, self.settings, self.itemsize, self.seq_len
        q_width, kv_width = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        if shape.qk_norms:
            self.norm(q_width, itemsize)
            self.norm(kv_width, itemsize)
        if not (shape.learned_positions or self.liger.rotary):
            wide = settings.weight_itemsize  # Under autocast, the rotary tables are float32.
            self.elementwise(q_width + kv_width, (10, 10 * wide), (16, 16 * wide))

        masked = settings.attention_mask or bool(window and shape.window_needs_mask(seq_len))
        kernel, kernel_kv_width = layer_attention_kernel(shape, settings, masked=masked)
        if kernel_kv_width > kv_width:
            repeated = 2, 2 * itemsize
            self.elementwise(q_width + kv_width, repeated, repeated)
        flops = 4 * self.tokens * seq_len * q_width
        if kernel in ("eager", "sdpa_math"):
            products, scores = Work(kernels=1), shape.num_heads * seq_len
            width = itemsize if kernel == "eager" else FLOAT32
            products.add_product(flops, 2 * width * self.tokens * (scores + 2 * q_width), width)
            self.add_product(products, gradients=2 * self.needs_gradient)
            self.elementwise(scores, (7, 32 - 2 * width), (6, 36 - 4 * width))
            self.dropout(scores, itemsize, shape.attention_dropout)
            if shape.attention_softcap and kernel == "eager":
                self.elementwise(scores, (3, 6 * itemsize), (3, 7 * itemsize))
            return
        if kernel == "flash_attn" and settings.attention_mask:  # It drops and restores the padding.
            self.elementwise(q_width + kv_width, (4, 4 * itemsize), (0, 0))
        skips_scores = kernel == "flash_attn" or not masked
        share = computed_share(seq_len, is_causal=skips_scores, window=window)
        tensor_bytes = 2 * itemsize * self.tokens * (q_width + kernel_kv_width)
        self.add(fused_attention(flops, share, itemsize, tensor_bytes))

    def _experts(self, parameters: LayerParameters) -> None:
        """Autocast does not cast the experts, so they run in the weights' type."""
        shape, itemsize = self.shape, self.settings.weight_itemsize
        top_k, input_needs_gradient = shape.experts_per_token, self.needs_gradient
        self.routed_matmul(parameters.router, self.tokens, self.itemsize)
        routing_needs_gradient, self.needs_gradient = self.needs_gradient, input_needs_gradient
        self.routed_matmul(parameters.mlp_inputs[0], top_k * self.tokens, itemsize)
        self.activation(top_k * shape.moe_intermediate_size, itemsize, is_fused_pair=True)
        self.routed_matmul(parameters.mlp_output, top_k * self.tokens, itemsize)
        self.needs_gradient |= routing_needs_gradient
        # The tokens are sorted by expert, and the outputs are weighted, put back and summed.
        self.elementwise(top_k * shape.hidden_size, (16, 12 * itemsize), (20, 18 * itemsize))
