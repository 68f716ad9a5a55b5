"""Counts the arithmetic, the memory traffic and the kernels of a decoder's operations.

The FLOPs are exact. The bytes and the kernels are rounded from traces of transformers' and peft's
code, which runs each elementwise operation as a kernel of its own.
"""

from hwcfg._model.description import FLOAT32, Parameter, PassSettings
from hwcfg._model.formulas.families import ACTIVATION_FUNCTIONS
from hwcfg._model.formulas.shape import Shape
from hwcfg._model.kernel_rules import LigerKernels, liger_kernels
from hwcfg._model.work import PassWork, Work, adapter_merge, nf4_matmul


class WorkCounter:
    """Follows a forward pass one operation at a time, and adds up the work of both passes.

    Attributes:
        needs_gradient: Whether anything so far is trained. Backward stops before what is not.
    """

    def __init__(
        self, shape: Shape, settings: PassSettings, batch: int, *, needs_gradient: bool
    ) -> None:
        assert settings.seq_len
        self.shape, self.settings, self.needs_gradient = shape, settings, needs_gradient
        self.seq_len, self.tokens = settings.seq_len, batch * settings.seq_len
        self.itemsize = settings.compute_itemsize
        self.liger = liger_kernels(shape.family) if settings.uses_liger else LigerKernels()
        self.forward, self.backward = Work(), Work()

    def add(self, work: PassWork) -> None:
        self.forward.add(work.forward)
        if self.needs_gradient:
            self.backward.add(work.backward)

    def add_product(self, product: Work, *, gradients: int) -> None:
        """Adds a product to the forward pass, and once for each gradient to the backward pass."""
        self.forward.add(product)
        self.backward.add(product, gradients)

    def elementwise(
        self, width: int, forward: tuple[int, float], backward: tuple[int, float]
    ) -> None:
        """Adds kernels over `width` elements of each token.

        Each pair has the number of kernels, and the bytes that they move for one element.
        """
        elements = self.tokens * width
        self.forward.add_kernels(forward[0], forward[1] * elements)
        if self.needs_gradient:
            self.backward.add_kernels(backward[0], backward[1] * elements)

    def cast(self, width: int, itemsize: int, new_itemsize: int) -> None:
        if itemsize != new_itemsize:
            moved = 1, itemsize + new_itemsize
            self.elementwise(width, moved, moved)

    def dropout(self, width: int, itemsize: int, probability: float) -> None:
        if probability:
            moved = 1, 2 * itemsize + 1
            self.elementwise(width, moved, moved)

    def norm(self, width: int, itemsize: int) -> None:
        if self.shape.norm == "layer" or self.liger.rms_norm:
            self.elementwise(width, (1, 2 * itemsize), (3, 3 * itemsize))
        else:
            forward = (6, 28) if itemsize == FLOAT32 else (8, 36)
            self.elementwise(width, forward, (14, 84) if self.settings.lora else (17, 92))

    def activation(self, width: int, itemsize: int, *, is_fused_pair: bool) -> None:
        """Adds the function and any gate. `is_fused_pair` says that one matrix made both halves."""
        function = ACTIVATION_FUNCTIONS[self.shape.activation]
        if function.saves_output or function.is_one_kernel:
            self.elementwise(width, (1, 2 * itemsize), (1, 3 * itemsize))
        else:
            # It is written as about two operations for each tensor that it saves. CUDA's autocast
            # runs most of them in float32.
            count, wide = 2 * function.saved_tensors, self.settings.weight_itemsize
            self.elementwise(width, (count, 2 * count * wide), (2 * count, 4 * count * wide))
        if self.shape.gated_mlp:
            backward = (3, 10 * itemsize) if is_fused_pair else (2, 6 * itemsize)
            self.elementwise(width, (1, 3 * itemsize), backward)

    def linears(self, matrices: list[Parameter], input_itemsize: int) -> None:
        """Adds Linear modules that all read the same input, with their adapters."""
        settings, itemsize, lora = self.settings, self.itemsize, self.settings.lora
        input_needs_gradient, output_needs_gradient = self.needs_gradient, self.needs_gradient
        for index, matrix in enumerate(matrices):
            outputs, inputs = matrix.shape
            self.needs_gradient = input_needs_gradient
            self.cast(inputs, input_itemsize, itemsize)
            if index:  # The gradients of the shared input are summed.
                self.elementwise(inputs, (0, 0), (1, 3 * input_itemsize))
            if settings.quantized and matrix.role == "linear":
                product = nf4_matmul(self.tokens, inputs, outputs, itemsize)
                self.add(PassWork(product, product))
                self.cast(outputs, itemsize, input_itemsize)
            else:
                self.matmul(inputs, outputs, itemsize, is_trained=matrix.is_trained_with(lora))
            if matrix.is_adapted_by(lora):
                self.needs_gradient = input_needs_gradient
                self._adapter(inputs, outputs, input_itemsize)
            output_needs_gradient |= self.needs_gradient
        self.needs_gradient = output_needs_gradient

    def matmul(self, inputs: int, outputs: int, itemsize: int, *, is_trained: bool) -> None:
        """Adds a product with a weight, autocast's cast of the weight, and both gradients."""
        product, elements = Work(), inputs * outputs
        product.add_matmul(self.tokens, inputs, outputs, itemsize)
        self.add_product(product, gradients=self.needs_gradient + is_trained)
        if self.settings.autocast:
            self.forward.add_kernels(1, (FLOAT32 + itemsize) * elements)
            self.backward.add_kernels(is_trained, is_trained * (FLOAT32 + itemsize) * elements)
        if is_trained:
            self.accumulate_gradient(elements)

    def accumulate_gradient(self, elements: int) -> None:
        self.needs_gradient = True
        self.backward.add_kernels(1, 3 * self.settings.trainable_itemsize * elements)

    def _adapter(self, inputs: int, outputs: int, input_itemsize: int) -> None:
        """Adds peft's `+ lora_B(lora_A(dropout(x))) * scaling`, with its casts."""
        settings, lora, itemsize = self.settings, self.settings.lora, self.settings.lora_itemsize
        assert lora
        converted = settings.lora_input_itemsize(input_itemsize, is_quantized=settings.quantized)
        self.elementwise(inputs, (0, 0), (1, 3 * input_itemsize))
        self.cast(inputs, input_itemsize, converted)
        self.dropout(inputs, converted, lora.dropout)
        self.cast(inputs, converted, itemsize)
        self.matmul(inputs, lora.rank, itemsize, is_trained=True)
        self.matmul(lora.rank, outputs, itemsize, is_trained=True)
        result = input_itemsize if settings.quantized else self.itemsize
        if settings.quantized:  # peft copies the base layer's output.
            self.elementwise(outputs, (1, 2 * result), (0, 0))
        self.elementwise(outputs, (2, 3 * itemsize + 2 * result), (1, 2 * itemsize))
        self.cast(outputs, itemsize, result)

    def routed_matmul(self, stack: Parameter, rows: int, itemsize: int) -> None:
        """Adds a product with a router's matrix or a stack of experts, which peft adapts whole."""
        lora, (outputs, inputs) = self.settings.lora, stack.shape[-2:]
        is_trained = not lora or stack.is_adapted_by(lora)
        product, experts = Work(), stack.size // (inputs * outputs)
        product.add_matmul(rows, inputs, outputs, itemsize, matrices=experts)
        self.add_product(product, gradients=self.needs_gradient + is_trained)
        if not lora:
            self.accumulate_gradient(stack.size)
        elif is_trained:
            self.needs_gradient = True
            (rank, _), _ = stack.adapter_shapes(lora.rank)
            merge = adapter_merge(stack.shape, rank, self.settings.weight_itemsize)
            self.add_product(merge, gradients=2)
            if experts > 1:  # torch merges a stack once more, to check the result's shape.
                self.forward.add(merge)
