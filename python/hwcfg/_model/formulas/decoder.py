"""Describes a whole decoder: the embedding, the layers, the head and the loss."""

from collections.abc import Iterator
from typing import NamedTuple

from hwcfg._model import tiled_loss
from hwcfg._model.decoder_stack import DecoderLayer, DecoderStack
from hwcfg._model.description import (
    FLOAT32,
    TOKEN_BYTES,
    Block,
    Generation,
    Model,
    Moment,
    MomentName,
    PassProfile,
    PassSettings,
)
from hwcfg._model.formulas.decoder_work import decoder_work
from hwcfg._model.formulas.inference import Inference
from hwcfg._model.formulas.layer import LayerMemory
from hwcfg._model.formulas.operations import (
    Activation,
    MemoryCounter,
    itemsize_with_float32_copy,
    mask_bytes_per_token,
)
from hwcfg._model.formulas.shape import LayerParameters, Shape, head_matrix, outer_parameters
from hwcfg._model.kernel_rules import liger_chunk_rows
from hwcfg._model.work import PassWork

_TOKEN_CLASSIFIER_DROPOUT = 0.1  # transformers' default


class Decoder(Model):
    """A decoder-only transformer whose memory and work are computed by formulas.

    Attributes:
        layer_kinds: The number of dense layers with the parameters of one, and then the same for
            the layers with experts. The order of the real layers may differ. This one errs high,
            because it puts the costlier layers last, where backward has freed nothing yet.
        has_module_names: Whether the real model's modules have the names of this family's. Those
            of a language model within a multimodal one do not.
    """

    method = "formula"
    has_module_names = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.head = head_matrix(shape)
        self.layer_kinds: list[tuple[int, LayerParameters]] = []
        if dense_layers := shape.num_layers - shape.moe_layers:
            self.layer_kinds.append((dense_layers, LayerParameters(shape, has_experts=False)))
        if shape.moe_layers:
            self.layer_kinds.append((shape.moe_layers, LayerParameters(shape, has_experts=True)))
            self.assumptions = (
                "the experts run as transformers 5's grouped matmuls, whose memory does not depend "
                "on how evenly tokens are routed",
            )
        self.blocks = tuple(Block(count, tuple(layer.all)) for count, layer in self.layer_kinds)
        self.outer = tuple(outer_parameters(shape))
        self.summary = shape.summary()
        self.task = shape.task
        self.grouped_keys = shape.num_kv_heads < shape.num_heads
        self.experts_per_token = shape.experts_per_token or None
        self.max_positions = shape.learned_positions or None
        self.trained_positions = shape.trained_positions
        if shape.family == "gemma2":  # SDPA cannot soft-cap the attention scores.
            supported = self.attn_implementations
            self.attn_implementations = tuple(name for name in supported if name != "sdpa")

    def profile(self, settings: PassSettings, micro_batch: int) -> PassProfile:
        """Returns a profile that is exact at every micro batch."""
        return self.memoized(settings, lambda: _ProfileBuilder(self, settings).build())

    def inference_profile(self, settings: PassSettings, batch: int) -> PassProfile:
        return self.memoized(("inference", settings), lambda: self._inference(settings).scoring())

    def generation(self, settings: PassSettings, prompt_len: int, batch: int) -> Generation:
        key = "generation", settings, prompt_len
        return self.memoized(key, lambda: self._inference(settings).generation(prompt_len))

    def decoder_stack(self, itemsize: int) -> DecoderStack:
        return self.memoized(("stack", itemsize), lambda: self._decoder_stack(itemsize))

    def _decoder_stack(self, itemsize: int) -> DecoderStack:
        shape, names = self.shape, self.shape.module_names
        inference = self._inference(PassSettings(seq_len=1, weight_itemsize=itemsize))
        caches = [inference.layer_cache(windowed=windowed) for windowed in (False, True)]
        parameters = {
            layer.has_experts: tuple(
                p._replace(module=p.module.removeprefix(f"{names.layer}.")) for p in layer.all
            )
            for _, layer in self.layer_kinds
        }
        layers = tuple(
            DecoderLayer(
                names.layer.replace("*", str(index)),
                parameters[shape.expert_layers.has(index)],
                caches[shape.window_caches.has(index)],
            )
            for index in range(shape.num_layers)
        )
        modules = (names.embedding, *names.after_embedding) if self.has_module_names else None
        return DecoderStack(layers, 0, self.outer, (), modules, shape.num_heads)

    def work(self, settings: PassSettings, micro_batch: int) -> PassWork:
        shape = self.shape.with_dropout(settings.dropout)
        arguments = shape, self.layer_kinds, self.outer[0], settings, micro_batch
        return self.memoized(("work", settings, micro_batch), lambda: decoder_work(*arguments))

    def _inference(self, settings: PassSettings) -> Inference:
        return Inference(self.shape.with_dropout(settings.dropout), self.layer_kinds, settings)


class _LayerGroup(NamedTuple):
    """Consecutive layers that all need the same memory."""

    layers: int
    memory: LayerMemory  # of one layer


class _ProfileBuilder:
    """Walks through the model in forward order, and records what is in memory at each place.

    These attributes are running totals, up to the place that the walk has reached:
        saved_bytes_per_token: The inputs, and the activations that autograd has saved.
        weight_copy_bytes, autocast_cache_bytes: As in MemoryCounter.
        trainable_params_above: The trainable elements that come later in the model. When backward
            reaches this place, their gradients are in `.grad`.

    These are constant:
        hidden_bytes_per_token: One tensor of hidden states, or its gradient.
        returned_logit_bytes_per_token: The logits that the training loop keeps during backward.
        head_grad_bytes: The gradient of the head's weight, or 0 if the head is frozen.
        embedding_elements: The elements in the embedding's gradient, or 0 if it is frozen.
        shares_gradient: Whether the head and the embedding are one trained tensor.
        tied_head_grad_bytes: That same gradient, if the head is tied to the embedding. Autograd
            then holds it all through backward, until it can add the embedding's gradient to it.
    """

    def __init__(self, decoder: Decoder, settings: PassSettings) -> None:
        assert settings.seq_len is not None
        self.shape = shape = decoder.shape.with_dropout(settings.dropout)
        self.settings, self.seq_len, self.head = settings, settings.seq_len, decoder.head
        self.groups = list(self._layer_groups(decoder))
        self.moments: list[Moment] = []
        self.kept: Moment | None = None

        outputs, head_elements = self.head.shape[0], settings.gradient_elements(self.head)
        self.embedding_elements = settings.gradient_elements(decoder.outer[0])
        # peft trains separate copies of a tied embedding and head.
        self.shares_gradient = shape.tied_head and not settings.lora
        self.hidden_bytes_per_token = settings.weight_itemsize * shape.hidden_size
        # The logits have the weights' type, because accelerate upcasts an autocast model's outputs.
        self.returned_logit_bytes_per_token = (
            settings.weight_itemsize * outputs if settings.keep_logits else 0
        )
        self.head_grad_bytes = settings.trainable_itemsize * head_elements
        self.tied_head_grad_bytes = self.head_grad_bytes if self.shares_gradient else 0

        self.saved_bytes_per_token = TOKEN_BYTES
        self.weight_copy_bytes = 0
        self.autocast_cache_bytes = 0
        self.trainable_params_above = 0 if self.shares_gradient else head_elements
        for layers, memory in self.groups:
            self.trainable_params_above += layers * memory.trainable_elements

    def build(self) -> PassProfile:
        self._add_embedding()
        first_layer = 0
        for layers, memory in self.groups:
            self._add_layers(first_layer, layers, memory)
            first_layer += layers
        self._add_head()

        seq_len, (vocab_size, hidden_size) = self.seq_len, self.head.shape

        def chunk_rows(micro_batch: int) -> int:
            return liger_chunk_rows(seq_len * micro_batch, vocab_size, hidden_size)

        rows_by_loss = {"chunked": chunk_rows, "tiled": tiled_loss.tile_rows(self.settings)}
        return PassProfile(
            self.moments,
            input_bytes=TOKEN_BYTES * seq_len,
            chunk_rows=rows_by_loss.get(self.settings.loss),
            kept=self.kept,
        )

    def _layer_groups(self, decoder: Decoder) -> Iterator[_LayerGroup]:
        """Splits each kind of layer into those with and those without an attention mask."""
        shape, settings = self.shape, self.settings
        if settings.attention_mask:
            unmasked_left = 0
        elif shape.window_needs_mask(self.seq_len):
            unmasked_left = shape.num_layers - shape.sliding_window_layers
        else:
            unmasked_left = shape.num_layers
        for count, parameters in decoder.layer_kinds:
            unmasked = min(count, unmasked_left)
            unmasked_left -= unmasked
            groups = [
                _LayerGroup(layers, LayerMemory(shape, settings, parameters, masked=masked))
                for layers, masked in ((unmasked, False), (count - unmasked, True))
                if layers
            ]
            if not shape.sliding_window_layers_last:
                # The real layers alternate. Putting the costlier ones last errs high.
                groups.sort(key=lambda group: group.memory.saved_bytes_per_token)
            yield from groups

    def _add_moment(
        self,
        name: MomentName,
        layer: int,
        *,
        extra_bytes_per_token: int = 0,
        logit_bytes_per_token: int = 0,
        buffer_bytes: int,
        gradient_elements: int = 0,
        chunk_row_bytes: int = 0,
    ) -> None:
        """Records a moment whose activations are those saved so far, and the extra ones."""
        activations = self.seq_len * (self.saved_bytes_per_token + extra_bytes_per_token)
        logits = self.seq_len * logit_bytes_per_token
        self.moments.append(
            Moment(
                name, layer, activations, logits, buffer_bytes, gradient_elements, chunk_row_bytes
            )
        )

    def _add_embedding(self) -> None:
        shape, settings = self.shape, self.settings
        # Dropout saves its mask only if the embedding's output needs a gradient. With
        # checkpointing, transformers makes it need one even if the embedding is frozen.
        if shape.embedding_dropout and (self.embedding_elements or settings.checkpointing):
            counter = MemoryCounter(shape, settings)
            embedded = Activation(shape.hidden_size, settings.weight_itemsize)
            counter.dropout(embedded, shape.embedding_dropout)
            self.saved_bytes_per_token += counter.saved_bytes_per_token

        # If the head is tied, its gradient and the embedding's are summed into a third tensor.
        gradient_tensors = 3 if self.shares_gradient else 1
        self._add_moment(
            "embedding",
            -1,
            extra_bytes_per_token=self.hidden_bytes_per_token,
            logit_bytes_per_token=self.returned_logit_bytes_per_token,
            buffer_bytes=gradient_tensors * settings.trainable_itemsize * self.embedding_elements,
            gradient_elements=self.trainable_params_above,
        )

        if settings.checkpointing:
            # A checkpointed layer keeps its arguments, which include the attention mask.
            self.saved_bytes_per_token += mask_bytes_per_token(
                shape, settings, self.seq_len, masked=settings.attention_mask
            )

    def _add_layers(self, first_layer: int, layers: int, memory: LayerMemory) -> None:
        """Records the possible peaks of backward in the first and the last layer of a group."""
        settings, seq_len, hidden_bytes = self.settings, self.seq_len, self.hidden_bytes_per_token
        # This is what the running layer needs beside its own operations. It is the gradient of the
        # residual stream and, under checkpointing, the input, unless the layer counts that itself.
        running_layer_bytes = hidden_bytes
        if settings.checkpointing:
            saved_per_layer, weight_copies_per_layer = hidden_bytes, 0
            if not memory.saves_input:
                running_layer_bytes += hidden_bytes
        else:
            saved_per_layer = memory.saved_bytes_per_token
            weight_copies_per_layer = memory.weight_copy_bytes
            if not self.embedding_elements and first_layer == 0:
                # The model's first norm saves nothing, as nothing before it needs a gradient.
                self.saved_bytes_per_token -= memory.first_norm_bytes_per_token

        logits = seq_len * self.returned_logit_bytes_per_token
        peaks = memory.possible_peaks()
        for index in (0, layers - 1) if layers > 1 else (0,):
            # When backward reaches a layer, all the earlier layers still have their saved tensors.
            saved = self.saved_bytes_per_token + index * saved_per_layer + running_layer_bytes
            weight_copies = self.weight_copy_bytes + index * weight_copies_per_layer
            buffers = self.tied_head_grad_bytes + weight_copies
            gradient_elements = self.trainable_params_above - index * memory.trainable_elements
            self.moments += [
                Moment(
                    "backward",
                    first_layer + index,
                    seq_len * (saved + bytes_per_token),
                    logits,
                    buffers + weight_bytes,
                    gradient_elements - pending_gradient_elements,
                )
                for bytes_per_token, weight_bytes, pending_gradient_elements in peaks
            ]

        self.saved_bytes_per_token += layers * saved_per_layer
        self.weight_copy_bytes += layers * weight_copies_per_layer
        self.autocast_cache_bytes += layers * memory.autocast_cache_bytes
        self.trainable_params_above -= layers * memory.trainable_elements
        if settings.checkpointing and self.autocast_cache_bytes:
            # Checkpointing does not free autocast's cache, so the peak can be in the forward pass.
            self._add_moment(
                "forward",
                first_layer + layers - 1,
                extra_bytes_per_token=memory.largest_temporary_per_token,
                buffer_bytes=self.autocast_cache_bytes,
            )

    def _add_head(self) -> None:
        """Records the last norm, the head and the loss."""
        shape, settings = self.shape, self.settings
        counter = MemoryCounter(shape, settings)
        hidden = counter.norm(Activation(shape.hidden_size, settings.weight_itemsize))
        for peak in counter.peaks:
            self._add_moment(
                "backward",
                shape.num_layers,
                extra_bytes_per_token=peak.bytes_per_token,
                logit_bytes_per_token=self.returned_logit_bytes_per_token,
                buffer_bytes=self.tied_head_grad_bytes + self.weight_copy_bytes,
                gradient_elements=self.trainable_params_above,
            )
        if shape.task == "TOKEN_CLS":
            hidden = counter.dropout(hidden, _TOKEN_CLASSIFIER_DROPOUT)
        if settings.loss == "chunked":
            self.saved_bytes_per_token += counter.saved_bytes_per_token
            self._add_chunked_loss()
        elif settings.loss == "tiled":
            self.saved_bytes_per_token += counter.saved_bytes_per_token
            self._add_tiled_loss()
        else:
            counter.linear(hidden, self.head)
            self.saved_bytes_per_token += counter.saved_bytes_per_token
            self._add_loss_over_full_logits(head_copy_bytes=counter.weight_copy_bytes)

    def _add_loss_over_full_logits(self, head_copy_bytes: int) -> None:
        """`head_copy_bytes` is the size of autocast's casts of the head and of its adapter."""
        shape, settings = self.shape, self.settings
        outputs, itemsize = self.head.shape[0], settings.compute_itemsize
        returned_logits = self.returned_logit_bytes_per_token
        weight_copy_bytes = self.weight_copy_bytes + head_copy_bytes
        # The tanh that soft-caps the logits saves its output.
        is_softcapped = shape.logit_softcap and shape.task == "CAUSAL_LM"
        tanh_output = itemsize * outputs if is_softcapped else 0

        # The head's backward pass holds the gradients of the logits, its input and its weight.
        self._add_moment(
            "backward",
            shape.num_layers,
            extra_bytes_per_token=self.hidden_bytes_per_token,
            logit_bytes_per_token=returned_logits + itemsize * outputs,
            buffer_bytes=weight_copy_bytes + self.head_grad_bytes,
        )

        # The plain loss's backward pass holds the log-probabilities, their gradient and the logits'
        # gradient. The fused kernel works in place on a float32 copy of the logits, and older
        # versions of transformers make a second copy to shift them by one token.
        float32_tensors = 3 if settings.loss == "plain" else 2
        self._add_moment(
            "loss",
            shape.num_layers,
            logit_bytes_per_token=(
                returned_logits + tanh_output + float32_tensors * FLOAT32 * outputs
            ),
            buffer_bytes=weight_copy_bytes,
        )

        # Forward ends with the logits, their float32 copy, and either the plain loss's
        # log-probabilities or the float32 copy that accelerate returns from an autocast model.
        bytes_per_logit = itemsize_with_float32_copy(itemsize)
        if settings.loss == "plain" or settings.autocast:
            bytes_per_logit += FLOAT32
        self._add_moment(
            "forward",
            shape.num_layers,
            extra_bytes_per_token=self.hidden_bytes_per_token,
            logit_bytes_per_token=tanh_output + bytes_per_logit * outputs,
            buffer_bytes=max(self.autocast_cache_bytes, self.weight_copy_bytes) + head_copy_bytes,
        )

    def _add_chunked_loss(self) -> None:
        """Records Liger's fused linear cross entropy.

        It builds one chunk of logits at a time, and computes the gradients of the head's weight and
        of the hidden states during the forward pass.
        """
        settings, (vocab_size, hidden_size) = self.settings, self.head.shape
        itemsize, head_elements = settings.compute_itemsize, vocab_size * hidden_size
        buffer_bytes = max(self.autocast_cache_bytes, self.weight_copy_bytes) + self.head_grad_bytes
        if settings.autocast:
            buffer_bytes += itemsize * head_elements  # autocast's cast of the head
        if self.head_grad_bytes and not settings.liger_accumulates_in_place:
            # Each chunk gives a temporary gradient of the head's weight, which is then upcast.
            buffer_bytes += itemsize_with_float32_copy(itemsize) * head_elements
        self._add_moment(
            "forward",
            self.shape.num_layers,
            # These are the hidden states and their gradient.
            extra_bytes_per_token=2 * self.hidden_bytes_per_token,
            buffer_bytes=buffer_bytes,
            chunk_row_bytes=itemsize * vocab_size,
        )

    def _add_tiled_loss(self) -> None:
        """Records TRL's loss, which saves a copy of the hidden states and makes no full logits."""
        shape, settings, hidden_bytes = self.shape, self.settings, self.hidden_bytes_per_token
        self.saved_bytes_per_token += hidden_bytes
        saved = self.seq_len * self.saved_bytes_per_token
        self.kept = Moment("forward", shape.num_layers, saved, 0, self.weight_copy_bytes, 0)

        forward = tiled_loss.forward_stage(settings, self.head.shape)
        casts = max(self.autocast_cache_bytes, self.weight_copy_bytes)
        self._add_moment(
            "forward",
            shape.num_layers,
            extra_bytes_per_token=hidden_bytes,
            buffer_bytes=casts + forward.weight_bytes,
            chunk_row_bytes=forward.row_bytes,
        )
        for stage in tiled_loss.backward_stages(
            settings,
            self.head.shape,
            trains_head=self.head_grad_bytes > 0,
            softcap=bool(shape.logit_softcap),
        ):
            self._add_moment(
                "loss",
                shape.num_layers,
                extra_bytes_per_token=stage.token_bytes,
                buffer_bytes=self.weight_copy_bytes + stage.weight_bytes,
                chunk_row_bytes=stage.row_bytes,
            )
