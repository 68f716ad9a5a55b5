"""Counts what a decoder holds in a pass without gradients, and while it generates.

Autograd saves nothing in such a pass, so a tensor lives only as long as a variable of the model's
code refers to it. As in operations.py, activations are counted in bytes for each token.
"""

from collections.abc import Sequence

from hwcfg._model import tiled_loss
from hwcfg._model.decoder_stack import LayerCache
from hwcfg._model.description import (
    FLOAT32,
    TOKEN_BYTES,
    Generation,
    Moment,
    Parameter,
    PassProfile,
    PassSettings,
)
from hwcfg._model.formulas.families import ACTIVATION_FUNCTIONS
from hwcfg._model.formulas.operations import (
    itemsize_with_float32_copy,
    layer_attention_kernel,
    mask_bytes_per_token,
)
from hwcfg._model.formulas.shape import LayerParameters, Shape, head_matrix
from hwcfg._model.kernel_rules import SDPA_ALIGNMENT, AttentionKernel, mixed_sum_bytes

# transformers' RMSNorm holds two float32 tensors at once, or one and two 16-bit ones.
_RMS_NORM_BYTES = 2 * FLOAT32


class Inference:
    """Makes the profiles of a decoder's passes without gradients, for one choice of settings."""

    def __init__(
        self,
        shape: Shape,
        layer_kinds: Sequence[tuple[int, LayerParameters]],
        settings: PassSettings,
    ) -> None:
        assert settings.seq_len is not None
        self._shape, self._layer_kinds, self._settings = shape, layer_kinds, settings
        self._seq_len, self._head = settings.seq_len, head_matrix(shape)
        self._itemsize = itemsize = settings.compute_itemsize
        self._hidden_bytes = settings.weight_itemsize * shape.hidden_size
        self._q_width = shape.num_heads * shape.head_dim
        self._kv_width = shape.num_kv_heads * shape.head_dim
        # bitsandbytes returns its input's type. Rotated keys have the weights' type, except in
        # OLMo 2, which converts them back.
        self._value_itemsize = settings.weight_itemsize if settings.quantized else itemsize
        widens_keys = not shape.learned_positions and shape.family != "olmo2"
        self._key_itemsize = settings.weight_itemsize if widens_keys else self._value_itemsize
        self._cache_bytes_per_token = (self._key_itemsize + self._value_itemsize) * self._kv_width
        self._layer_casts = sum(n * self._cached_casts(layer.all) for n, layer in layer_kinds)
        # Without padding, only a window has a mask, so the other layers may run another kernel.
        self._kinds_of_attention = [self]
        if 0 < shape.sliding_window_layers < shape.num_layers and not settings.attention_mask:
            without_windows = shape._replace(sliding_window_layers=0)
            self._kinds_of_attention.append(Inference(without_windows, layer_kinds, settings))

    def scoring(self) -> PassProfile:
        """Returns the profile of a pass that computes the loss."""
        settings, seq_len, head = self._settings, self._seq_len, self._head
        moments = [self._last_layer(seq_len, cache_bytes=0)]
        per_token, chunk_rows, row_bytes = TOKEN_BYTES + self._hidden_bytes, None, 0
        if settings.loss == "tiled":
            row_bytes, _, head_bytes = tiled_loss.forward_stage(settings, head.shape)
            per_token += self._hidden_bytes  # The labelled tokens' hidden states are copied.
            logit_bytes, chunk_rows = 0, tiled_loss.tile_rows(settings)
        else:
            # These are the logits, their float32 copy, and the plain loss's log-probabilities.
            per_logit = itemsize_with_float32_copy(self._itemsize)
            per_logit += FLOAT32 if settings.loss == "plain" else 0
            logit_bytes, head_bytes = per_logit * head.shape[0], self._cast_bytes(head)
        moments.append(
            Moment(
                "forward",
                self._shape.num_layers,
                seq_len * per_token,
                seq_len * logit_bytes,
                self._layer_casts + head_bytes,
                0,
                row_bytes,
            )
        )
        return PassProfile(moments, input_bytes=TOKEN_BYTES * seq_len, chunk_rows=chunk_rows)

    def layer_cache(self, *, windowed: bool) -> LayerCache:
        window = self._shape.sliding_window if windowed else None
        return LayerCache(self._cache_bytes_per_token, self._shape.num_kv_heads, window)

    def generation(self, prompt_len: int) -> Generation:
        shape, seq_len, windowed = self._shape, self._seq_len, self._shape.window_caches.size
        full, window = self.layer_cache(windowed=False), self.layer_cache(windowed=True)
        prompt_cache = shape.num_layers * full.bytes_after_prompt(prompt_len)
        full_cache = windowed * window.bytes_at(seq_len)
        full_cache += (shape.num_layers - windowed) * full.bytes_at(seq_len)

        longest = (
            min(seq_len, window.window or seq_len) if windowed == shape.num_layers else seq_len
        )
        held = full_cache + TOKEN_BYTES * seq_len
        one_token = self._last_layer(1, cache_bytes=0)
        per_key = max(kind._decoding_bytes_per_key() for kind in self._kinds_of_attention)
        attending = held + one_token.activations + longest * per_key
        prefill = [self._last_layer(prompt_len, prompt_cache), self._next_logits(prompt_cache)]
        decoding = [one_token._replace(activations=attending), self._next_logits(held)]
        return Generation(
            PassProfile(prefill, input_bytes=TOKEN_BYTES * prompt_len),
            PassProfile(decoding, input_bytes=TOKEN_BYTES * seq_len),
        )

    def _next_logits(self, held_bytes: int) -> Moment:
        """The head runs for the last token only. accelerate converts its output to float32."""
        settings, head = self._settings, self._head
        per_logit = self._itemsize + (FLOAT32 if settings.autocast else 0)
        casts = self._layer_casts + self._cast_bytes(head)
        return Moment(
            "forward", self._shape.num_layers, held_bytes, per_logit * head.shape[0], casts, 0
        )

    def _cast_bytes(self, matrix: Parameter) -> int:
        """Returns the size of autocast's cast of a matrix."""
        settings = self._settings
        is_cast = settings.autocast and not (settings.quantized and matrix.role == "linear")
        return self._itemsize * matrix.elements if is_cast else 0

    def _cached_casts(self, parameters: Sequence[Parameter]) -> int:
        """Autocast keeps its casts of trainable weights until the pass ends."""
        lora = self._settings.lora
        if not self._settings.autocast:
            return 0
        matrices = [parameter for parameter in parameters if parameter.role == "linear"]
        if not lora:
            return sum(map(self._cast_bytes, matrices))
        adapted = (matrix for matrix in matrices if matrix.is_adapted_by(lora))
        return self._itemsize * lora.rank * sum(sum(matrix.shape) for matrix in adapted)

    def _last_layer(self, tokens: int, cache_bytes: int) -> Moment:
        """Returns the peak in the layers. It comes in the last, when the cache is fullest."""
        shape, settings = self._shape, self._settings
        # The model keeps its embeddings, the layer's input and the masks until it returns.
        per_token = TOKEN_BYTES + (3 if shape.learned_positions else 2) * self._hidden_bytes
        if cache_bytes and not shape.learned_positions:  # Each prompt has rotary tables of its own.
            per_token += 2 * settings.weight_itemsize * shape.head_dim
        per_token += mask_bytes_per_token(shape, settings, tokens, masked=self._is_masked(tokens))

        layer_bytes = weight_bytes = 0
        for _, layer in self._layer_kinds:
            attention = max(
                kind._attention(layer, tokens, is_cached=cache_bytes > 0)
                for kind in self._kinds_of_attention
            )
            layer_bytes = max(layer_bytes, attention, self._mlp(layer, tokens))
            weight_bytes = max(weight_bytes, self._temporary_weight_bytes(layer))
        activations = cache_bytes + tokens * (per_token + layer_bytes)
        return Moment(
            "forward", shape.num_layers - 1, activations, 0, self._layer_casts + weight_bytes, 0
        )

    def _temporary_weight_bytes(self, layer: LayerParameters) -> int:
        """A frozen matrix is cast for one use. Both stacks of experts are merged with adapters."""
        lora = self._settings.lora
        if not lora:
            return 0
        merged = sum(p.elements for p in layer.all if p.role == "experts" and p.is_adapted_by(lora))
        casts = (self._cast_bytes(p) for p in layer.all if p.role == "linear")
        return max(self._settings.weight_itemsize * merged, *casts)

    def _is_masked(self, tokens: int) -> bool:
        return self._settings.attention_mask or self._shape.window_needs_mask(tokens)

    def _kernel(self, tokens: int) -> tuple[AttentionKernel, bool]:
        """Returns the attention kernel, and whether keys and values are copied for each head."""
        masked = self._is_masked(tokens)
        kernel, key_width = layer_attention_kernel(self._shape, self._settings, masked=masked)
        # Repeating a single key head makes a view, and not a copy.
        return kernel, key_width > self._kv_width and self._shape.num_kv_heads > 1

    def _key_copies(self, kernel: AttentionKernel, repeats: bool, query_width: int) -> int:
        """Returns the bytes for each key of the copies that are made on the way to the kernel."""
        itemsize, width = self._itemsize, self._q_width if repeats else self._kv_width
        size = (self._key_itemsize + self._value_itemsize) * width if repeats else 0
        for stored in (self._key_itemsize, self._value_itemsize):
            size += itemsize * width if stored != itemsize else 0  # autocast's cast
        if kernel == "sdpa_math":
            # It converts both to float32, repeats them if need be, and scales the keys.
            size += 2 * FLOAT32 * width if itemsize != FLOAT32 else 0
            size += (3 if width < query_width else 1) * FLOAT32 * query_width
        elif kernel == "flash_attn" and self._settings.attention_mask:
            size += 2 * itemsize * width  # The padding is taken out.
        return size

    def _score_bytes(self, kernel: AttentionKernel, tokens: int) -> int:
        """Returns the bytes for each pair of a query and a key."""
        shape, settings = self._shape, self._settings
        dropout = FLOAT32 if shape.attention_dropout else 0
        if kernel == "eager":
            # The softmax holds its input and its output, and converts a 16-bit input first.
            masked_itemsize = settings.weight_itemsize
            if masked_itemsize == FLOAT32 or not shape.float32_softmax:
                adding_mask = mixed_sum_bytes(settings.device, self._itemsize, masked_itemsize)
                return shape.num_heads * (2 * masked_itemsize + max(dropout, adding_mask // 2))
            return shape.num_heads * (masked_itemsize + 2 * FLOAT32)
        mask = self._itemsize if kernel != "flash_attn" and self._is_masked(tokens) else 0
        if kernel == "sdpa_math":
            mask = mask or FLOAT32  # It makes a causal mask of its own.
            return mask + shape.num_heads * (2 * FLOAT32 + max(dropout, 1))
        return 2 * mask if settings.device == "cuda" and tokens % SDPA_ALIGNMENT else mask

    def _decoding_bytes_per_key(self) -> int:
        """Appending to the cache copies a layer's keys, and attention may copy them again."""
        kernel, repeats = self._kernel(self._seq_len)
        # For a single token, SDPA is given a group's query heads as the rows of one head.
        is_packed = kernel != "eager" and self._is_masked(self._seq_len)
        query_width = self._kv_width if is_packed else self._q_width
        attending = self._key_copies(kernel, repeats and not is_packed, query_width)
        appending = self._key_itemsize * self._kv_width
        if self._shape.sliding_window_layers:  # Such a layer copies both before it frees either.
            appending = self._cache_bytes_per_token
        return max(appending, attending + self._score_bytes(kernel, self._seq_len))

    def _norm(self, width: int) -> int:
        is_layer_norm = self._shape.norm == "layer"
        return width * (self._settings.weight_itemsize if is_layer_norm else _RMS_NORM_BYTES)

    def _linear(self, matrix: Parameter, input_itemsize: int) -> int:
        """Returns the most that a Linear holds beside its input, including its output."""
        settings, itemsize, (outputs, inputs) = self._settings, self._itemsize, matrix.shape
        input_cast = itemsize * inputs if input_itemsize != itemsize else 0
        if not matrix.is_adapted_by(settings.lora):
            return self._value_itemsize * outputs + input_cast
        assert settings.lora
        converted_itemsize = settings.lora_input_itemsize(
            input_itemsize, is_quantized=settings.quantized
        )
        converted = converted_itemsize * inputs if converted_itemsize != input_itemsize else 0
        lora_itemsize = settings.lora_itemsize
        # Beside the base layer's output, it holds the adapter's scaled output and their sum.
        sums = (lora_itemsize + max(lora_itemsize, self._value_itemsize)) * outputs
        sums += mixed_sum_bytes(settings.device, lora_itemsize, self._value_itemsize) * outputs
        dropped = 0
        if settings.lora.dropout:
            mask_itemsize = settings.dropout_mask_itemsize(converted_itemsize)
            dropped = (converted_itemsize + max(mask_itemsize, 2 * settings.autocast)) * inputs
        return self._value_itemsize * outputs + converted + max(sums, dropped, input_cast)

    def _attention(self, layer: LayerParameters, tokens: int, *, is_cached: bool) -> int:
        shape, itemsize, q_width = self._shape, self._value_itemsize, self._q_width
        normalized = self._hidden_bytes if shape.pre_norms else 0
        own_cache = self._cache_bytes_per_token if is_cached else 0
        projected = itemsize * (q_width + 2 * self._kv_width)
        projecting = self._linear(layer.qkv[0], self._settings.weight_itemsize)
        if shape.qk_norms:
            projecting = max(projecting, projected + self._norm(q_width))
        # The rotary embedding holds two products and their sum.
        rotating = 0 if shape.learned_positions else projected + 3 * self._key_itemsize * q_width

        held = self._key_itemsize * q_width + self._cache_bytes_per_token
        if shape.fused_qkv:  # The projection's output lives until attention returns.
            held = projected + (own_cache if shape.learned_positions else held)
        kernel, repeats = self._kernel(tokens)
        attending = self._key_copies(kernel, repeats, q_width)
        attending += tokens * self._score_bytes(kernel, tokens)
        # The kernel may be given a copy of the queries, and its output is copied once.
        attending += 2 * (FLOAT32 if kernel == "sdpa_math" else self._itemsize) * q_width
        output = self._itemsize * q_width + self._linear(layer.attention_output, self._itemsize)
        peak = max(projecting, rotating, held + max(attending, output))
        return normalized + peak - own_cache

    def _mlp(self, layer: LayerParameters, tokens: int) -> int:
        shape, settings = self._shape, self._settings
        held = self._hidden_bytes  # the residual stream after attention
        if settings.attn_implementation == "eager":  # Attention returns its weights to the layer.
            held += self._key_itemsize * shape.num_heads * tokens
        if shape.family == "gpt2":  # It keeps attention's output in a variable of its own.
            held += self._itemsize * shape.hidden_size
        inside = self._experts() if layer.has_experts else self._dense_mlp(layer)
        normalized = self._hidden_bytes if shape.pre_norms else 0
        return held + max(self._norm(shape.hidden_size) + self._hidden_bytes, normalized + inside)

    def _dense_mlp(self, layer: LayerParameters) -> int:
        shape, settings, itemsize = self._shape, self._settings, self._value_itemsize
        tensor = itemsize * shape.intermediate_size
        # A function of several operations holds its input and three temporaries.
        activating = (2 if ACTIVATION_FUNCTIONS[shape.activation].is_one_kernel else 4) * tensor
        if settings.autocast and settings.device == "cuda" and shape.activation == "gelu_new":
            activating += 2 * tensor  # CUDA's autocast runs pow() in float32.
        first = self._linear(layer.mlp_inputs[0], settings.weight_itemsize)
        last = tensor + self._linear(layer.mlp_output, itemsize)
        if shape.fused_gate_up:
            return max(first, activating + 2 * tensor, 2 * tensor + last)
        if shape.gated_mlp:
            second = tensor + self._linear(layer.mlp_inputs[1], settings.weight_itemsize)
            return max(first, activating, second, 3 * tensor, last)
        return max(first, activating, last)

    def _experts(self) -> int:
        """The tensors have one row for each of the experts that a token is sent to."""
        shape = self._shape
        rows = self._settings.weight_itemsize * shape.experts_per_token
        hidden, intermediate = rows * shape.hidden_size, rows * shape.moe_intermediate_size
        weighted = hidden
        if shape.family == "mixtral":  # It keeps the routing weights in float32.
            weighted = FLOAT32 * shape.experts_per_token * shape.hidden_size
        routing = self._itemsize * shape.num_experts
        return routing + hidden + max(4 * intermediate, hidden + weighted + self._hidden_bytes)
