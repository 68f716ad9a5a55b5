"""What each operation of a decoder keeps for backward, as transformers and peft write it."""

from hwcfg._base import Record
from hwcfg._training.planning.families import ACTIVATIONS
from hwcfg._training.planning.shape import Shape

FLOAT32 = 4


class Layout(Record):
    """Bytes per element, and how the step is run."""

    weight: int  # also of the residual stream
    trained: int  # of a trained parameter and of its gradient
    compute: int  # of a matrix product's result
    autocast: bool
    checkpointing: bool
    lora_rank: int  # 0 for full training
    # "math" and "eager" keep whole score matrices, and "fused" does not. "ungrouped" is CUDA
    # without its flash kernel: fused, but math when it is given grouped keys.
    attention: str
    fused_dropout: bool  # keeps a mask of bytes, where the CPU keeps scaled noise


class Stage:
    """Operations in forward order. Sizes are bytes per token, but for those of weights.

    Backward undoes the operations last first. So while it is at one of them, memory holds what
    was kept up to there and that operation's own temporaries: one entry of `moments`.
    """

    def __init__(self, shape: Shape, layout: Layout, seq_len: int) -> None:
        self.shape, self.layout, self.seq_len = shape, layout, seq_len
        self.kept = 0
        self.cast_weights = 0
        self.largest_temporary = 0
        self.moments: list[tuple[int, int]] = []  # (bytes per token, bytes of weights)

    def _add(self, kept: int, temporary: int, weight_gradient: int = 0) -> None:
        self.kept += kept
        self.largest_temporary = max(self.largest_temporary, temporary)
        self.moments.append((self.kept + temporary, self.cast_weights + weight_gradient))

    def norm(self, width: int, element: int, *, input_kept: bool = False) -> None:
        if not self.shape.rms_norm:
            self._add(0 if input_kept else element * width, 2 * element * width)
            return
        # RMSNorm is written out in float32. Its backward has five such tensors alive, of which
        # one is the residual's gradient where that is float32 too.
        self._add(FLOAT32 * width, (4 if element == FLOAT32 else 5) * FLOAT32 * width)
        if not self.layout.lora_rank:
            self._add(element * width, 3 * self.layout.weight * width)

    def linear(
        self,
        inputs: int,
        outputs: int,
        *,
        input_kept: bool = False,  # by an earlier operation
        normed: bool = False,  # the input comes from a norm
        last: bool = False,  # nothing later in the layer keeps a tensor
    ) -> None:
        layout, element = self.layout, self.layout.compute
        if layout.autocast:
            self.cast_weights += element * inputs * outputs
        if layout.lora_rank:
            adapter = element if layout.autocast else layout.trained
            # peft converts the input to the adapter's type, and each conversion is a new copy.
            copied = layout.autocast or adapter != element
            kept = adapter * (layout.lora_rank + (inputs if copied or not input_kept else 0))
            # Forward holds the frozen result, the adapter's and its scaled copy.
            # A checkpointed layer is rerun only as far as its last kept tensor.
            results = element if last and layout.checkpointing else element + 2 * adapter
            forward = results * outputs + (layout.weight * inputs if copied else 0)
            forward += layout.weight * self.shape.hidden  # the residual
            if layout.checkpointing:
                # The last adapter's gradient is scaled and converted before the layer is rerun.
                forward += (adapter + element * copied) * self.shape.hidden
            self._add(kept, max(forward, element * (2 * inputs + outputs)))
            return
        copied = layout.autocast and normed
        gradient = (layout.trained + (element if layout.autocast else 0)) * inputs * outputs
        kept = element * inputs if copied or not input_kept else 0
        # At the end of a branch, the output's gradient is the residual's, counted apart.
        self._add(kept, element * (inputs + (outputs if normed else 0)), gradient)

    def dropout(self, probability: float, element: int) -> None:
        if probability:
            hidden = self.shape.hidden
            self._add(hidden * (1 if self.layout.fused_dropout else element), element * hidden)

    def attention(self, *, masked: bool) -> None:
        shape, element = self.shape, self.layout.compute
        queries, keys = shape.heads * shape.head_dim, shape.key_heads * shape.head_dim
        if shape.fused_qkv:
            self.linear(shape.hidden, queries + 2 * keys, normed=True)
        else:
            for index, width in enumerate((queries, keys, keys)):
                self.linear(shape.hidden, width, input_kept=index > 0, normed=True)
                if shape.head_norms and index < 2:
                    self.norm(width, element)
        kernel = self.layout.attention
        if kernel in ("math", "eager") or (kernel == "ungrouped" and keys < queries and not masked):
            self._whole_scores(queries)
            self.linear(queries, shape.hidden)
            return
        # With a mask, transformers repeats grouped keys and values. One head repeats as a view.
        repeated = queries if masked else keys
        if shape.key_heads > 1:
            keys = repeated
        kept = element * 2 * (queries + keys) + FLOAT32 * shape.heads
        if masked:
            kept += element * self.seq_len  # each layer converts the mask to its own type
        # Rotating slices of one projection copies them, heads first. The values still pin the
        # whole projection, and the output has to be copied back to tokens first.
        rearranged = shape.fused_qkv and not shape.positions
        if rearranged:
            kept += element * (queries + keys)
        temporary = element * 2 * (queries + repeated)
        if self.layout.autocast and not shape.positions:
            temporary += FLOAT32 * queries  # rotation by float32 tables gives float32
        self._add(kept, temporary)
        self.linear(queries, shape.hidden, input_kept=not rearranged)

    def _whole_scores(self, queries: int) -> None:
        layout = self.layout
        element = layout.compute if layout.attention == "eager" else FLOAT32
        kept = FLOAT32  # the softmax
        if self.shape.attention_dropout:
            kept += element + (1 if layout.fused_dropout else element)
        elif element != FLOAT32:
            kept += element
        scores = self.shape.heads * self.seq_len
        # Backward frees the rest before it holds the softmax and two gradients of its size.
        temporary = max(3 * FLOAT32 - kept, element)
        self._add(3 * element * queries + kept * scores, temporary * scores + element * queries)

    def mlp(self) -> None:
        shape, layout = self.shape, self.layout
        wide = layout.compute * shape.mlp
        inner, alive, output_kept = ACTIVATIONS[shape.activation]
        if layout.autocast and shape.activation == "gelu_new":
            # CUDA's autocast runs pow in float32, which doubles all that comes after it.
            inner, alive = 2 * inner - 1, 2 * alive + 1
        self.linear(shape.hidden, shape.mlp, normed=True)
        self._add((inner + (output_kept or shape.gated)) * wide, alive * wide)
        if shape.gated:
            self.linear(shape.hidden, shape.mlp, input_kept=True, normed=True)
            self._add(wide, 3 * wide)
        input_kept = output_kept and not shape.gated
        self.linear(shape.mlp, shape.hidden, input_kept=input_kept, last=not shape.residual_dropout)


def decoder_layer(shape: Shape, layout: Layout, seq_len: int, *, masked: bool) -> Stage:
    layer = Stage(shape, layout, seq_len)
    layer.norm(shape.hidden, layout.weight)
    layer.attention(masked=masked)
    layer.dropout(shape.residual_dropout, layout.compute)
    layer.norm(shape.hidden, layout.weight, input_kept=shape.parallel_residual)
    layer.mlp()
    layer.dropout(shape.residual_dropout, layout.compute)
    return layer
