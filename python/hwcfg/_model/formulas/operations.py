"""Counts the tensors that norms, linear layers, LoRA and dropout save for backward.

Each count follows the code of transformers, peft, bitsandbytes or Liger. An activation is counted
in bytes for each token, and a weight or its gradient in plain bytes.
"""

from typing import NamedTuple

from hwcfg._model.description import FLOAT32, Parameter, PassSettings
from hwcfg._model.formulas.shape import Shape
from hwcfg._model.kernel_rules import (
    AttentionKernel,
    LigerKernels,
    attention_kernel,
    liger_kernels,
    mixed_sum_bytes,
    repeats_grouped_keys,
)

_NO_LIGER = LigerKernels()


def itemsize_with_float32_copy(itemsize: int) -> int:
    """Returns the bytes per element of a tensor and its `.float()`, which may be itself."""
    return FLOAT32 if itemsize == FLOAT32 else itemsize + FLOAT32


def mask_bytes_per_token(shape: Shape, settings: PassSettings, tokens: int, *, masked: bool) -> int:
    """Returns the size of the attention masks that the model passes to its layers.

    There are two if only some layers have a sliding window. SDPA's masks are bools.
    """
    masks = 2 if 0 < shape.sliding_window_layers < shape.num_layers else 1
    if settings.attn_implementation == "eager":
        return masks * settings.weight_itemsize * tokens
    return masks * tokens if settings.attn_implementation == "sdpa" and masked else 0


def layer_attention_kernel(
    shape: Shape, settings: PassSettings, *, masked: bool
) -> tuple[AttentionKernel, int]:
    """Returns a layer's kernel, and the width of the keys that the kernel is given."""
    implementation = settings.attn_implementation
    repeats = repeats_grouped_keys(implementation, masked=masked, head_dim=shape.head_dim)
    key_heads = shape.num_heads if repeats else shape.num_kv_heads
    kernel = attention_kernel(
        implementation,
        settings.device,
        sdpa_has_flash=settings.sdpa_has_flash_kernel,
        grouped_keys=key_heads < shape.num_heads,
        dropout=shape.attention_dropout > 0,
        old_cpu_sdpa=settings.old_cpu_sdpa,
    )
    return kernel, key_heads * shape.head_dim


class Activation:
    """A tensor that has `width` elements for each token, and `itemsize` bytes in each element."""

    __slots__ = ("is_saved", "itemsize", "width")

    def __init__(self, width: int, itemsize: int, is_saved: bool = False) -> None:
        self.width = width
        self.itemsize = itemsize
        self.is_saved = is_saved

    def save(self) -> int:
        """Marks the tensor as saved for backward, and returns the bytes per token that this adds.

        It adds nothing the second time, because operations that save the same tensor share it.
        """
        if self.is_saved:
            return 0
        self.is_saved = True
        return self.width * self.itemsize


class OperationPeak(NamedTuple):
    """What is in memory while one operation runs.

    Backward visits the operations in reverse order, and frees what each has saved. So while it is
    at one of them, memory holds the tensors that were saved up to that one, and its temporaries.

    Attributes:
        bytes_per_token: Those saved tensors and temporaries.
        weight_bytes: The copies of weights that were made up to this operation, and the gradient
            of its own weight, which has not reached `.grad` yet.
        pending_gradient_elements: The trainable elements up to and including this operation.
            Backward has not put their gradients in `.grad` yet.
    """

    bytes_per_token: int
    weight_bytes: int
    pending_gradient_elements: int


class MemoryCounter:
    """Follows a forward pass one operation at a time, and adds up the memory that each needs.

    Each operation is a method that takes an Activation and returns the Activation of its output.

    Attributes:
        saved_bytes_per_token: The activations that autograd has saved so far.
        largest_temporary_per_token: The most bytes of temporaries that one operation needs.
        weight_copy_bytes: The copies of weights that autograd has saved so far. These are
            autocast's 16-bit casts, and stacks of experts that peft has merged with adapters.
        autocast_cache_bytes: The casts of trainable weights. Autocast caches them until the
            forward pass ends, even under checkpointing.
        trainable_elements: The elements of the trainable matrices so far.
        peaks: One entry for each operation, in forward order.
        local_variables: The activations that the calling layer's own variables keep alive during
            forward, whether or not they are saved.
        early_grad_bytes_per_token: The gradients that backward has already computed when it starts
            to recompute a checkpointed layer.
    """

    def __init__(self, shape: Shape, settings: PassSettings) -> None:
        self.shape = shape
        self.settings = settings
        self.compute_itemsize = settings.compute_itemsize
        self.lora_itemsize = settings.lora_itemsize
        # Asking for one of Liger's losses turns on its other kernels too.
        self.liger = liger_kernels(shape.family) if settings.uses_liger else _NO_LIGER
        self.saved_bytes_per_token = 0
        self.largest_temporary_per_token = 0
        self.weight_copy_bytes = 0
        self.autocast_cache_bytes = 0
        self.trainable_elements = 0
        self.peaks: list[OperationPeak] = []
        self.local_variables: list[Activation] = []
        self.early_grad_bytes_per_token = 0

    def record(self, saved: int, temporary: int, weight_grad_bytes: int = 0) -> None:
        """Adds one operation.

        Args:
            saved: The bytes per token that it saves for backward, and that were not saved already.
            temporary: The most bytes per token that it needs beside those, in either pass.
            weight_grad_bytes: The bytes that it needs to compute the gradient of its weight.
        """
        self.saved_bytes_per_token += saved
        if temporary > self.largest_temporary_per_token:
            self.largest_temporary_per_token = temporary
        self.peaks.append(
            OperationPeak(
                self.saved_bytes_per_token + temporary,
                self.weight_copy_bytes + weight_grad_bytes,
                self.trainable_elements,
            )
        )

    def norm(self, x: Activation) -> Activation:
        shape, settings, width = self.shape, self.settings, x.width
        if shape.norm == "layer" or self.liger.rms_norm:
            # A single kernel saves its input. Backward holds the output's and input's gradients.
            self.record(saved=x.save(), temporary=2 * x.itemsize * width)
            return Activation(width, x.itemsize)

        # transformers writes RMSNorm as elementwise operations on a float32 copy of the input.
        # Their backward pass holds five float32 tensors at once. If the input is float32 already,
        # one of the five is the residual's gradient, which the caller counts.
        if x.itemsize == FLOAT32:
            self.record(saved=x.save(), temporary=4 * FLOAT32 * width)
        else:
            self.record(saved=FLOAT32 * width, temporary=5 * FLOAT32 * width)

        if shape.norm == "rms-float32":
            normalized_itemsize = product_itemsize = FLOAT32
            output_itemsize = x.itemsize
        else:
            normalized_itemsize = x.itemsize
            product_itemsize = output_itemsize = settings.weight_itemsize
        if not settings.lora:
            # Multiplying by a trainable weight saves the normalized input. Backward holds the
            # output's gradient, and its product with each of the two factors.
            self.record(saved=normalized_itemsize * width, temporary=3 * product_itemsize * width)
        return Activation(width, output_itemsize)

    def linear(
        self,
        x: Activation,
        matrix: Parameter,
        *,
        feeds_residual: bool = False,
        is_last_to_save: bool = False,
    ) -> Activation:
        """Adds a Linear, with its LoRA adapter if it has one.

        Args:
            x: The input.
            matrix: The weight.
            feeds_residual: Whether the output is added to the residual stream. Its gradient is then
                the residual's gradient, which the caller counts.
            is_last_to_save: Whether no later operation in the layer saves a tensor.
        """
        settings, itemsize = self.settings, self.compute_itemsize
        outputs, inputs = matrix.shape
        is_quantized = settings.quantized and matrix.role == "linear"
        # bitsandbytes returns its input's type, even under autocast.
        output = Activation(outputs, x.itemsize if is_quantized else itemsize)
        cast_bytes = itemsize * inputs * outputs if settings.autocast and not is_quantized else 0
        self.weight_copy_bytes += cast_bytes
        # Backward holds the gradients of the input and of the output.
        gradients = itemsize * inputs + (0 if feeds_residual else output.itemsize * outputs)

        if matrix.is_trained_with(settings.lora):
            elements = settings.gradient_elements(matrix)
            self.trainable_elements += elements
            self.autocast_cache_bytes += cast_bytes
            # An input of another type is cast by autocast, and each matmul saves its own cast.
            saved = x.save() if x.itemsize == itemsize else itemsize * inputs
            # Under autocast, the weight's gradient is computed in 16 bits and then upcast.
            weight_grad_bytes = settings.trainable_itemsize * elements + cast_bytes
            self.record(saved, gradients, weight_grad_bytes)
        elif matrix.is_adapted_by(settings.lora):
            self._lora_linear(x, output, is_quantized, is_last_to_save)
        else:
            # A frozen matrix saves nothing, so its input is alive only while the matmul runs.
            unsaved_input = 0 if x.is_saved else x.itemsize * inputs
            self.record(saved=0, temporary=gradients + unsaved_input)
        return output

    def _lora_linear(
        self, x: Activation, output: Activation, is_quantized: bool, is_last_to_save: bool
    ) -> None:
        """Adds peft's `base_layer(x) + lora_B(lora_A(dropout(x))) * scaling`."""
        settings, lora, lora_itemsize = self.settings, self.settings.lora, self.lora_itemsize
        assert lora
        inputs, outputs = x.width, output.width
        adapter_elements = lora.rank * (inputs + outputs)
        self.trainable_elements += adapter_elements
        if settings.autocast:
            self.weight_copy_bytes += lora_itemsize * adapter_elements
            self.autocast_cache_bytes += lora_itemsize * adapter_elements

        # The input can be copied three times on its way to lora_A. peft converts it, dropout copies
        # it, and then autocast casts it. lora_A saves the last copy, and the others are temporary.
        converted_itemsize = settings.lora_input_itemsize(x.itemsize, is_quantized=is_quantized)
        copies = []
        if converted_itemsize != x.itemsize:
            copies.append(converted_itemsize * inputs)
        if lora.dropout:
            copies.append(converted_itemsize * inputs)
        if lora_itemsize != converted_itemsize:
            copies.append(lora_itemsize * inputs)
        saved = copies.pop() if copies else x.save()
        saved += lora_itemsize * lora.rank  # lora_B saves its input too.
        if lora.dropout:
            saved += self.settings.dropout_mask_itemsize(converted_itemsize) * inputs

        # Forward also holds the base layer's output, lora_B's output and its scaled copy. The
        # recomputation of a checkpointed layer stops at its last saved tensor, before those two.
        forward = sum(copies) + output.itemsize * outputs + self.early_grad_bytes_per_token
        if not (is_last_to_save and settings.checkpointing):
            conversion = mixed_sum_bytes(settings.device, lora_itemsize, output.itemsize)
            forward += (2 * lora_itemsize + conversion) * outputs
        if not x.is_saved:
            forward += x.itemsize * inputs
        for variable in self.local_variables:
            if not variable.is_saved and variable is not x:
                forward += variable.itemsize * variable.width
        # Backward holds the output's gradient, and the input's gradient from each of the two paths.
        backward = self.compute_itemsize * (outputs + 2 * inputs)
        self.record(saved, max(forward, backward))

    def dropout(self, x: Activation, probability: float) -> Activation:
        if not probability:
            return x
        mask = self.settings.dropout_mask_itemsize(x.itemsize) * x.width
        self.record(saved=mask, temporary=x.itemsize * x.width)
        return Activation(x.width, x.itemsize)
