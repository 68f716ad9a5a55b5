"""What each operation of a decoder keeps for backward, as transformers, peft and Liger write it."""

import operator

from hwcfg._model.description import FLOAT32, Parameter, PassSettings
from hwcfg._model.formulas.families import ACTIVATIONS
from hwcfg._model.formulas.shape import Layer, Shape
from hwcfg._model.kernel_rules import LARGEST_FLASH_HEAD_DIM

_INDEX = 8  # an int64


class Value:
    """A tensor with `width` elements for each token. Operations that keep it share it."""

    __slots__ = ("element", "kept", "width")

    def __init__(self, width: int, element: int, *, kept: bool = False) -> None:
        self.width, self.element, self.kept = width, element, kept

    def keep(self) -> int:
        """The bytes that keeping it adds."""
        was_kept, self.kept = self.kept, True
        return 0 if was_kept else self.width * self.element


class Stage:
    """Operations in forward order. Sizes are bytes per token, but for those of weights.

    Backward undoes the operations last first. So while it is at one of them, memory holds what
    was kept up to there and that operation's own temporaries: one entry of `moments`.
    """

    def __init__(self, shape: Shape, run: PassSettings, seq_len: int) -> None:
        self.shape, self.run, self.seq_len, self.compute = shape, run, seq_len, run.compute_itemsize
        self.fused = run.loss != "plain" and shape.norm != "layer"  # Liger's norms and rotations
        self.kept = 0
        self.copied_weights = 0  # autocast's casts, and experts merged with their adapters
        self.cached_weights = 0  # the casts that autocast holds until forward ends
        self.trained = 0  # elements of the matrices so far
        self.largest_temporary = 0
        self.returned = 0  # attention's weights, where the layer holds a copy that is not kept
        self.early_gradients = 0  # made before a checkpointed layer is rerun
        self.held: list[Value] = []  # by the layer's own variables, while forward is in a branch
        # Bytes per token, bytes of weights, and the elements that still lack their gradient.
        self.moments: list[tuple[int, int, int]] = []

    def add(self, kept: int, temporary: int, weight_gradient: int = 0) -> None:
        self.kept += kept
        if temporary > self.largest_temporary:
            self.largest_temporary = temporary
        weights = self.copied_weights + weight_gradient
        self.moments.append((self.kept + temporary, weights, self.trained))

    def norm(self, x: Value) -> Value:
        run, kind, width = self.run, self.shape.norm, x.width
        if kind == "layer" or self.fused:
            self.add(x.keep(), 2 * x.element * width)
            return Value(width, x.element)
        # RMSNorm is written out in float32. Its backward has five such tensors alive, of which
        # one is the residual's gradient where that is float32 too.
        alive = 4 if x.element == FLOAT32 else 5
        self.add(x.keep() if x.element == FLOAT32 else FLOAT32 * width, alive * FLOAT32 * width)
        product = FLOAT32 if kind == "rms-float32" else run.weight_itemsize
        if not run.lora:
            normalized = FLOAT32 if kind == "rms-float32" else x.element
            self.add(normalized * width, 3 * product * width)
        return Value(width, x.element if kind == "rms-float32" else run.weight_itemsize)

    def linear(
        self, x: Value, matrix: Parameter, *, ends_branch: bool = False, last: bool = False
    ) -> Value:
        """At the end of a branch, the output's gradient is the residual's, counted apart.

        `last` says that nothing later in the layer keeps a tensor.
        """
        run, element = self.run, self.compute
        outputs, inputs = matrix.shape
        packed = run.quantized and matrix.role == "linear"
        # bitsandbytes returns its input's type, under autocast too.
        result = Value(outputs, x.element if packed else element)
        cast = element * inputs * outputs if run.autocast and not packed else 0
        self.copied_weights += cast
        gradients = element * inputs + (0 if ends_branch else result.element * outputs)
        if matrix.is_adapted_by(run.lora):
            self._adapter(x, result, matrix, packed=packed, last=last)
        elif run.lora and matrix.role != "classifier":
            self.add(0, gradients + (0 if x.kept else x.element * inputs))
        else:
            self.trained += inputs * outputs
            self.cached_weights += cast
            kept = x.keep() if x.element == element else element * inputs
            self.add(kept, gradients, run.trainable_itemsize * inputs * outputs + cast)
        return result

    def _adapter(
        self, x: Value, result: Value, matrix: Parameter, *, packed: bool, last: bool
    ) -> None:
        run, inputs, outputs = self.run, x.width, result.width
        assert run.lora
        size = run.lora.rank * (inputs + outputs)
        self.trained += size
        if run.autocast:
            self.copied_weights += self.compute * size
            self.cached_weights += self.compute * size
        adapter = self.compute if run.autocast else run.trainable_itemsize
        # peft converts the input to the adapter's type, and each conversion is a new copy.
        converted = x.element if packed and run.autocast else run.trainable_itemsize
        copied = not x.element == converted == adapter or run.lora.dropout > 0
        kept = adapter * run.lora.rank + (adapter * inputs if copied else x.keep())
        # Forward holds the frozen result, the adapter's and its scaled copy.
        # A checkpointed layer is rerun only as far as its last kept tensor.
        results = result.element + (0 if last and run.checkpointing else 2 * adapter)
        forward = results * outputs + (x.element * inputs if copied and not x.kept else 0)
        if run.lora.dropout:
            kept += inputs * (1 if run.device == "cuda" else converted)
            forward += converted * inputs if converted != adapter else 0
        if converted != x.element and (run.lora.dropout or converted != adapter):
            forward += converted * inputs
        for value in self.held:
            forward += 0 if value.kept or value is x else value.width * value.element
        self.add(kept, max(forward + self.early_gradients, self.compute * (2 * inputs + outputs)))

    def dropout(self, x: Value, probability: float) -> Value:
        if not probability:
            return x
        # CUDA keeps a mask of bytes, and the CPU scaled noise.
        self.add(x.width * (1 if self.run.device == "cuda" else x.element), x.element * x.width)
        return Value(x.width, x.element)

    def attention(self, x: Value, layer: Layer, *, masked: bool) -> Value:
        shape, element = self.shape, self.compute
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        for index, matrix in enumerate(layer.qkv):
            projected = self.linear(x, matrix)
            if shape.query_norms and index < 2:
                self.norm(projected)
        kernel = attention_kernel(shape, self.run)
        # With a mask, transformers repeats grouped keys and values for SDPA.
        repeats = kernel != "flash" and (masked or shape.head_dim > LARGEST_FLASH_HEAD_DIM)
        if kernel in ("math", "eager") or (
            kernel == "ungrouped" and keys < queries and not repeats
        ):
            self._whole_scores(queries, eager=kernel == "eager")
            return Value(queries, element)
        repeated = queries if repeats else keys
        stored = repeated if shape.key_heads > 1 else keys  # one head repeats as a view
        kept = element * 2 * (queries + stored) + FLOAT32 * shape.heads
        if masked and kernel != "flash":
            kept += element * self.seq_len  # each layer converts the mask to its own type
        unpadded = kernel == "flash" and self.run.attention_mask  # into copies, and back
        # Rotating slices of one projection copies them, heads first. The values still pin the
        # whole projection, and SDPA's output has to be copied back to tokens first.
        sliced = shape.fused_qkv and not shape.positions
        if sliced and stored == keys and not unpadded and projected.element == element:
            kept += element * (queries + keys)
        temporary = element * 2 * (queries + repeated)
        if self.run.device == "cuda":
            # The kernels sum the queries' gradient in float32, and give each head its own keys'.
            temporary += FLOAT32 * queries + (2 * element * queries if repeated < queries else 0)
        elif self.run.autocast and not shape.positions and not self.fused:
            temporary += FLOAT32 * queries  # rotation by float32 tables gives float32
        self.add(kept, temporary)
        rearranged = sliced and kernel != "flash" and not self.fused
        return Value(queries, element, kept=not (rearranged or unpadded))

    def _whole_scores(self, queries: int, *, eager: bool) -> None:
        shape, run = self.shape, self.run
        element = self.compute if eager else FLOAT32
        kept = softmax = FLOAT32 if shape.float32_softmax or run.autocast else element
        if shape.attention_dropout:
            kept += element + (1 if run.device == "cuda" else element)
        elif element != softmax:
            kept += element
        scores = shape.heads * self.seq_len
        # Backward frees the rest before it holds the softmax and two gradients of its size.
        # CUDA's kernel first multiplies the softmax by its gradient, which makes a fourth.
        alive = 4 if run.device == "cuda" else 3
        temporary = max(alive * softmax - kept, element)
        if eager and shape.score_cap:
            kept += element
        self.add(3 * element * queries + kept * scores, temporary * scores + element * queries)
        if eager and run.autocast and shape.attention_dropout and not shape.positions:
            self.returned = FLOAT32 * scores

    def mlp(self, x: Value, layer: Layer) -> Value:
        """Up to the input of its last matrix."""
        shape = self.shape
        element = self.linear(x, layer.mlp_inputs[0]).element
        wide = element * shape.mlp
        inner, alive, output_kept = ACTIVATIONS[shape.activation]
        if self.run.autocast and shape.activation == "gelu_new" and element != FLOAT32:
            # CUDA's autocast runs pow in float32, which doubles all that comes after it.
            inner, alive = 2 * inner - 1, 2 * alive
        self.add((inner + (output_kept or shape.gated)) * wide, (alive + shape.fused_gate) * wide)
        if shape.gated:
            if not shape.fused_gate:
                self.linear(x, layer.mlp_inputs[1])
            self.add(wide, 3 * wide)
        return Value(shape.mlp, element, kept=output_kept and not shape.gated)

    def experts(self, x: Value, layer: Layer) -> Value:
        """transformers' grouped products, which autocast leaves in the weights' type."""
        shape, element, active = self.shape, self.run.weight_itemsize, self.shape.active_experts
        rows, wide = element * active * shape.hidden, element * active * shape.expert_mlp
        inner, alive, _ = ACTIVATIONS[shape.activation]
        routing = FLOAT32 * (shape.experts + 2 * active) + 3 * _INDEX * active
        if not self.run.lora or layer.router.is_adapted_by(self.run.lora):
            routing += x.keep() if x.element == self.compute else self.compute * shape.hidden
        self.add(routing, rows + 2 * element * shape.hidden)
        self._grouped_product(layer.mlp_inputs[0], rows, 2 * wide)
        self.add((inner + 2) * wide, max(alive + 1, 3) * wide)
        self._grouped_product(layer.mlp_output, wide, rows)
        # The results are kept twice: as they were sorted, and back in the tokens' order.
        self.add(2 * rows, 2 * rows)
        return Value(shape.hidden, x.element)

    def _grouped_product(self, stack: Parameter, inputs: int, outputs: int) -> None:
        run, size = self.run, stack.size
        if not run.lora:
            self.trained += size
        elif stack.is_adapted_by(run.lora):  # peft adds the adapters to a copy of the stack
            self.trained += sum(a * b for a, b in stack.adapter_shapes(run.lora.rank))
            self.copied_weights += run.weight_itemsize * size
        else:
            self.add(0, inputs + outputs)
            return
        self.add(inputs, inputs + outputs, run.weight_itemsize * size)


def attention_kernel(shape: Shape, run: PassSettings) -> str:
    """ "math" and "eager" keep whole score matrices, and "flash" and SDPA's "fused" do not.

    "ungrouped" is CUDA's SDPA without its flash kernel: fused, but math for grouped keys.
    """
    if run.attn_implementation != "sdpa":
        return "eager" if run.attn_implementation == "eager" else "flash"
    if run.device == "cuda":
        return "fused" if run.sdpa_has_flash_kernel else "ungrouped"
    # The CPU's fused kernel takes no dropout, and mps has none for backward.
    return "math" if run.device == "mps" or shape.attention_dropout else "fused"


class DecoderLayer(Stage):
    def __init__(
        self, shape: Shape, run: PassSettings, seq_len: int, layer: Layer, *, masked: bool
    ) -> None:
        super().__init__(shape, run, seq_len)
        last = not (shape.post_norms or shape.residual_dropout or layer.sparse)
        if run.checkpointing and last and layer.mlp_output.is_adapted_by(run.lora):
            # The last adapter's gradient is converted and scaled before it needs a kept tensor.
            adapter = self.compute if run.autocast else run.trainable_itemsize
            converted = self.compute if run.autocast or adapter != self.compute else 0
            self.early_gradients = (adapter + converted) * shape.hidden
        stream = Value(shape.hidden, run.weight_itemsize)
        x = self._start_branch(stream)
        self.first_norm = self.kept
        x = self.attention(x, layer, masked=masked)
        self._end_branch(self.linear(x, layer.output, ends_branch=not shape.post_norms))
        self.keeps_input = stream.kept

        x = self._start_branch(
            stream if shape.parallel_residual else Value(shape.hidden, run.weight_itemsize)
        )
        if shape.family in ("gpt2", "gpt_neox"):  # attention's result has a variable of its own
            self.held.append(Value(shape.hidden, self.compute))
        if layer.sparse:
            self.experts(x, layer)
            return
        x = self.linear(
            self.mlp(x, layer), layer.mlp_output, ends_branch=not shape.post_norms, last=last
        )
        self._end_branch(x)
        if self.returned:  # beside an operation of the MLP's forward pass
            self.add(0, self.returned + 2 * self.compute * shape.mlp)

    def possible_peaks(self) -> list[tuple[int, int, int]]:
        """The moments that no other exceeds at every batch, which are all that a search needs.

        The leanest two stay as well, for what the layer holds before and after its operations.
        """
        peaks, sizes = [], list[tuple[int, int]]()
        for moment in sorted(self.moments, reverse=True):
            per_token, weights, without_gradient = moment
            # For one sample: where gradients are there all along, and where they come as it goes.
            size = self.seq_len * per_token + weights
            growing = size - self.run.trainable_itemsize * without_gradient
            for other, other_growing in sizes:
                if other >= size and other_growing >= growing:
                    break
            else:
                peaks.append(moment)
                sizes.append((size, growing))
        leanest = min(self.moments), min(self.moments, key=operator.itemgetter(1))
        return [*dict.fromkeys((*peaks, *leanest))]

    def _start_branch(self, stream: Value) -> Value:
        self.held = [stream, self.norm(stream)] if self.shape.pre_norms else [stream]
        return self.held[-1]

    def _end_branch(self, x: Value) -> None:
        self.dropout(self.norm(x) if self.shape.post_norms else x, self.shape.residual_dropout)
