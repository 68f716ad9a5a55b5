"""Counts the tensors that one decoder layer saves for backward: its attention, MLP and experts."""

from operator import attrgetter

from hwcfg._model.description import FLOAT32, Parameter, PassSettings
from hwcfg._model.formulas.families import ACTIVATION_FUNCTIONS
from hwcfg._model.formulas.operations import (
    Activation,
    MemoryCounter,
    OperationPeak,
    layer_attention_kernel,
)
from hwcfg._model.formulas.shape import LayerParameters, Shape

_INT64 = 8  # bytes per element


class LayerMemory(MemoryCounter):
    """The memory of one decoder layer. The constructor follows the layer's forward pass.

    The totals leave out the gradient of the residual stream, which the caller counts.

    Attributes:
        first_norm_bytes_per_token: What the norm before attention saves.
        saves_input: Whether the layer's input is itself among the saved tensors.
    """

    def __init__(
        self, shape: Shape, settings: PassSettings, parameters: LayerParameters, *, masked: bool
    ) -> None:
        """`masked` says whether the layer's attention is given an explicit mask."""
        super().__init__(shape, settings)
        assert settings.seq_len is not None
        self._seq_len, self._parameters = settings.seq_len, parameters
        self._unsaved_attention_weight_bytes_per_token = 0
        feeds_residual = not shape.post_norms
        mlp_output_is_last_to_save = parameters.mlp_output_saves_last(shape)
        if (
            settings.checkpointing
            and mlp_output_is_last_to_save
            and parameters.mlp_output.is_adapted_by(settings.lora)
        ):
            # Recomputation starts when backward first needs a saved tensor. By then, it has
            # converted the gradient of the last adapter's output to another type, and scaled it.
            itemsize = self.lora_itemsize
            if settings.autocast or self.lora_itemsize != self.compute_itemsize:
                itemsize += self.compute_itemsize
            self.early_grad_bytes_per_token = itemsize * shape.hidden_size

        residual = Activation(shape.hidden_size, settings.weight_itemsize)
        x = self._start_branch(residual)
        self.first_norm_bytes_per_token = self.saved_bytes_per_token
        x = self._attention(x, masked)
        self._end_branch(self.linear(x, parameters.attention_output, feeds_residual=feeds_residual))
        self.saves_input = residual.is_saved

        if not shape.parallel_residual:
            residual = Activation(shape.hidden_size, settings.weight_itemsize)
        x = self._start_branch(residual)
        if shape.family in ("gpt2", "gpt_neox"):
            # These layers keep attention's output in a variable of its own until they return.
            self.local_variables.append(Activation(shape.hidden_size, self.compute_itemsize))
        if parameters.has_experts:
            self._experts(x)
            return
        x = self.linear(
            self._mlp_activation(x),
            parameters.mlp_output,
            feeds_residual=feeds_residual,
            is_last_to_save=mlp_output_is_last_to_save,
        )
        self._end_branch(x)
        if attention_weights := self._unsaved_attention_weight_bytes_per_token:
            # They are still alive while forward holds two of the MLP's intermediate tensors.
            mlp_tensors = 2 * self.compute_itemsize * shape.intermediate_size
            self.record(saved=0, temporary=attention_weights + mlp_tensors)

    def possible_peaks(self) -> list[OperationPeak]:
        """Returns the operations that could be the peak at some batch size, to keep searches fast.

        An operation is dropped if another needs as much memory for one sample, and as much for each
        further sample. The operations with the fewest activations and with the fewest weight bytes
        are never dropped, because they represent the start and the end of the layer.
        """
        seq_len, gradient_itemsize = self._seq_len, self.settings.trainable_itemsize
        by_activations = sorted(self.peaks, reverse=True)
        candidates = []
        candidate_sizes: list[tuple[int, int]] = []
        for peak in by_activations:
            bytes_per_token, weight_bytes, pending_gradient_elements = peak
            # With gradient accumulation, every `.grad` exists all through the pass. Without it,
            # the pending gradients take no memory yet. Either case could decide the peak.
            accumulating = seq_len * bytes_per_token + weight_bytes
            not_accumulating = accumulating - gradient_itemsize * pending_gradient_elements
            for other_accumulating, other_not_accumulating in candidate_sizes:
                if (
                    other_accumulating >= accumulating
                    and other_not_accumulating >= not_accumulating
                ):
                    break
            else:
                candidates.append(peak)
                candidate_sizes.append((accumulating, not_accumulating))
        candidates += by_activations[-1], min(self.peaks, key=attrgetter("weight_bytes"))
        return list(dict.fromkeys(candidates))

    def _start_branch(self, residual: Activation) -> Activation:
        x = self.norm(residual) if self.shape.pre_norms else residual
        self.local_variables = [residual] if x is residual else [residual, x]
        return x

    def _end_branch(self, x: Activation) -> None:
        self.dropout(self.norm(x) if self.shape.post_norms else x, self.shape.residual_dropout)

    def _attention(self, x: Activation, masked: bool) -> Activation:
        """Adds the projections and the attention kernel, and returns the kernel's output."""
        shape, settings, itemsize = self.shape, self.settings, self.compute_itemsize
        q_width, kv_width = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        for index, matrix in enumerate(self._parameters.qkv):
            projected = self.linear(x, matrix)
            if shape.qk_norms and index < 2:  # The values have no norm.
                self.norm(projected)

        kernel, kernel_kv_width = layer_attention_kernel(shape, settings, masked=masked)
        if kernel in ("eager", "sdpa_math"):
            self._unfused_attention(q_width, is_eager=kernel == "eager")
            return Activation(q_width, itemsize)

        # A fused kernel saves the queries, keys, values and output, and a float32 log-sum-exp for
        # each head. Repeating a single key head makes a view, and not a copy.
        saved_kv_width = kernel_kv_width if shape.num_kv_heads > 1 else kv_width
        saved = 2 * itemsize * (q_width + saved_kv_width) + FLOAT32 * shape.num_heads
        if masked and kernel == "sdpa_fused":
            saved += itemsize * self._seq_len  # Each layer converts the bool mask to its own type.
        # For FlashAttention, transformers copies the inputs without their padding, and then copies
        # the output to put the padding back.
        unpads = kernel == "flash_attn" and settings.attention_mask
        # With a fused projection, the rotary embedding copies the queries and keys out of it. If
        # nothing copies the values, they are a view that keeps the whole projection alive.
        rotates_slices = shape.fused_qkv and not shape.learned_positions
        copies_values = saved_kv_width != kv_width or unpads or projected.itemsize != itemsize
        if rotates_slices and not copies_values:
            saved += itemsize * (q_width + kv_width)

        # Backward holds the gradients of the queries, keys, values and output.
        temporary = 2 * itemsize * (q_width + kernel_kv_width)
        if settings.device == "cuda":
            temporary += FLOAT32 * q_width  # The queries' gradient is accumulated in float32.
            if kernel_kv_width < q_width:
                # The gradients of grouped keys and values are first computed for each query head.
                temporary += 2 * itemsize * q_width
        elif settings.autocast and not shape.learned_positions and not self.liger.rotary:
            temporary += FLOAT32 * q_width  # Rotating by float32 tables gives float32 queries.
        self.record(saved, temporary)

        # Rotated slices have their heads first in memory, and so does SDPA's output for them. The
        # model then copies that output to put the tokens first.
        transposes = rotates_slices and kernel == "sdpa_fused" and not self.liger.rotary
        return Activation(q_width, itemsize, is_saved=not (transposes or unpads))

    def _unfused_attention(self, q_width: int, *, is_eager: bool) -> None:
        """Adds eager attention or SDPA's math backend, which both build the full score matrix."""
        shape, settings = self.shape, self.settings
        itemsize = self.compute_itemsize if is_eager else FLOAT32
        softmax_itemsize = FLOAT32 if shape.float32_softmax or settings.autocast else itemsize

        # The softmax saves its output. The matmul with the values saves the same tensor, unless
        # dropout or a cast has made another.
        saved_per_score = softmax_itemsize
        if shape.attention_dropout:
            saved_per_score += itemsize + settings.dropout_mask_itemsize(itemsize)
        elif itemsize != softmax_itemsize:
            saved_per_score += itemsize
        # When backward reaches the softmax, it has freed the rest. It holds the softmax's output
        # and two gradients. CUDA's kernel first multiplies output and gradient, making a fourth.
        softmax_tensors = 4 if settings.device == "cuda" else 3
        temporary_per_score = max(softmax_tensors * softmax_itemsize - saved_per_score, itemsize)
        if is_eager and shape.attention_softcap:
            saved_per_score += itemsize  # The tanh saves its output.

        # The matmuls also save the queries and the repeated keys and values, and backward holds
        # the output's gradient.
        scores_per_token = shape.num_heads * self._seq_len
        self.record(
            saved=saved_per_score * scores_per_token + 3 * itemsize * q_width,
            temporary=temporary_per_score * scores_per_token + itemsize * q_width,
        )
        has_float32_queries = settings.autocast and not shape.learned_positions
        if is_eager and has_float32_queries and shape.attention_dropout:
            # Attention returns its weights to the layer. Here they are dropout's float32 output,
            # whereas the matmul saves a 16-bit cast of it.
            self._unsaved_attention_weight_bytes_per_token = FLOAT32 * scores_per_token

    def _mlp_activation(self, x: Activation) -> Activation:
        """Adds the MLP up to its down projection, and returns that projection's input."""
        shape, input_matrices = self.shape, self._parameters.mlp_inputs
        itemsize = self.linear(x, input_matrices[0]).itemsize
        tensor_bytes = itemsize * shape.intermediate_size
        saved_tensors, backward_tensors, saves_output = ACTIVATION_FUNCTIONS[shape.activation]
        is_cuda_autocast = self.settings.autocast and self.settings.device == "cuda"
        if is_cuda_autocast and shape.activation == "gelu_new" and itemsize != FLOAT32:
            # CUDA's autocast runs pow() in float32, which doubles the size of every later tensor.
            saved_tensors, backward_tensors = 2 * saved_tensors - 1, 2 * backward_tensors
        if saves_output or shape.gated_mlp:
            saved_tensors += 1  # Either the function or the gate's multiplication saves the output.
        if shape.fused_gate_up:
            backward_tensors += 1  # The up half's gradient waits to be joined to the gate half's.
        self.record(saved_tensors * tensor_bytes, backward_tensors * tensor_bytes)
        if not shape.gated_mlp:
            return Activation(shape.intermediate_size, itemsize, is_saved=saves_output)

        if not shape.fused_gate_up:
            self.linear(x, input_matrices[1])
        # The multiplication saves the up projection's output. Backward holds the gradients of the
        # product and of both factors.
        self.record(saved=tensor_bytes, temporary=3 * tensor_bytes)
        return Activation(shape.intermediate_size, itemsize)

    def _experts(self, x: Activation) -> None:
        """Adds the router and transformers' grouped matmuls, which autocast does not cast."""
        shape, settings, parameters = self.shape, self.settings, self._parameters
        itemsize, top_k = settings.weight_itemsize, shape.experts_per_token
        # The experts' tensors have one row for each of the experts that a token is sent to.
        hidden_bytes = itemsize * top_k * shape.hidden_size
        intermediate_bytes = itemsize * top_k * shape.moe_intermediate_size

        # Routing saves the softmax over all experts, and two float32 weights and three indices for
        # each chosen expert. A trainable router also saves its input.
        saved = FLOAT32 * (shape.num_experts + 2 * top_k) + 3 * _INT64 * top_k
        if not settings.lora or parameters.router.is_adapted_by(settings.lora):
            is_cast = x.itemsize != self.compute_itemsize
            saved += self.compute_itemsize * shape.hidden_size if is_cast else x.save()
        self.record(saved, temporary=hidden_bytes + 2 * itemsize * shape.hidden_size)

        self._grouped_matmul(parameters.mlp_inputs[0], hidden_bytes, 2 * intermediate_bytes)
        # This is a gated MLP with a fused projection, whose multiplication saves both its factors.
        function = ACTIVATION_FUNCTIONS[shape.activation]
        self.record(
            saved=(function.saved_tensors + 2) * intermediate_bytes,
            temporary=max(function.backward_tensors + 1, 3) * intermediate_bytes,
        )
        self._grouped_matmul(parameters.mlp_output, intermediate_bytes, hidden_bytes)
        # The outputs are saved twice: sorted by expert, and again in the order of the tokens.
        self.record(saved=2 * hidden_bytes, temporary=2 * hidden_bytes)

    def _grouped_matmul(self, stack: Parameter, input_bytes: int, output_bytes: int) -> None:
        """Adds a matmul with a stack of experts. The two sizes are for each token."""
        lora, gradients = self.settings.lora, input_bytes + output_bytes
        stack_bytes = self.settings.weight_itemsize * stack.size
        if not lora:
            self.trainable_elements += stack.size
        elif stack.is_adapted_by(lora):
            # peft adds the adapters to a copy of the stack, and that whole copy gets a gradient.
            shapes = stack.adapter_shapes(lora.rank)
            self.trainable_elements += sum(rows * columns for rows, columns in shapes)
            self.weight_copy_bytes += stack_bytes
        else:
            self.record(saved=0, temporary=gradients)
            return
        self.record(saved=input_bytes, temporary=gradients, weight_grad_bytes=stack_bytes)
