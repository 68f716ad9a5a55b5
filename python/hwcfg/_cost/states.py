"""What the parameters cost: weights, NF4's constants, LoRA's adapters and the optimizer's state."""

import itertools
import math
from collections.abc import Iterable, Sequence

from hwcfg._model.description import FLOAT32, Model, Parameter, Pass
from hwcfg._model.settings import ALL_LINEAR, Optimizer

# bitsandbytes: the elements that share a scale, and the least that gets 8-bit state.
_NF4_BLOCK, _SCALES_BLOCK = 64, 256
_STATE_BLOCK, _LEAST_8BIT_SIZE = 256, 4096


class Group:
    """Parameters that are sharded together, such as a layer's. Sizes are counts of elements."""

    def __init__(self, parameters: Iterable[Parameter], run: Pass) -> None:
        self.frozen = self.packed = self.largest_packed = 0
        self.tensors: list[Parameter] = []  # the trained ones
        frozen = []
        for parameter in parameters:
            size = parameter.size
            if run.packed and parameter.role == "linear":
                self.packed += size
                self.largest_packed = max(self.largest_packed, size)
            elif run.lora_rank or parameter.frozen:
                self.frozen += size
                frozen.append(parameter)
            # peft trains a copy of a classifier.
            if size and (parameter.role == "classifier" if run.lora_rank else not parameter.frozen):
                self.tensors.append(parameter)
            if run.adapts(parameter):
                shapes = parameter.adapter_shapes(run.lora_rank)
                self.tensors += [Parameter(parameter.module, "other", shape) for shape in shapes]
        self.sizes = [tensor.size for tensor in self.tensors]
        self.trained = sum(self.sizes)
        self._frozen_rows, self._trained_rows = _rows(frozen), _rows(self.tensors)

    def padding(self, ranks: int) -> tuple[int, int]:
        """The frozen and the trained elements that FSDP2 adds.

        It splits each tensor along its first dimension, padded to a multiple of the ranks. So
        eight experts on 32 GPUs are shared among eight, and gathered at four times their size.
        """
        frozen = trained = 0
        for rows, width in self._frozen_rows.items():
            frozen += -rows % ranks * width
        for rows, width in self._trained_rows.items():
            trained += -rows % ranks * width
        return frozen, trained

    def whole_bytes(self, run: Pass) -> int:
        """Of the weights as the passes see them, without NF4's scales."""
        return run.weight * self.frozen + run.trained * self.trained + self.packed // 2

    def optimizer_bytes(self, optimizer: Optimizer, element: int) -> int:
        """The state for trained tensors of `element` bytes."""
        if optimizer == "adamw-8bit":
            return sum(map(_8bit_state, self.tensors))
        if optimizer == "adafactor":
            return FLOAT32 * sum(_factored_size(tensor.shape) for tensor in self.tensors)
        return 2 * element * self.trained

    def update_bytes(self, optimizer: Optimizer, element: int) -> int:
        """Temporaries of an optimizer that updates one tensor at a time."""
        pairs = list(itertools.pairwise([0, *self.sizes]))
        if optimizer == "adamw":  # unfused, two of a tensor's size, and one of the previous
            return element * max((previous + 2 * size for previous, size in pairs), default=0)
        # The same in float32, and copies of a 16-bit weight and gradient.
        if optimizer == "adafactor":
            copies = 2 if element == FLOAT32 else 4
            return FLOAT32 * max((previous + copies * size for previous, size in pairs), default=0)
        return 0


def _rows(tensors: Iterable[Parameter]) -> dict[int, int]:
    """For each length of a first dimension, the elements in one row of all such tensors."""
    widths: dict[int, int] = {}
    for tensor in tensors:
        if tensor.shape and not tensor.tied:
            rows = tensor.shape[0]
            widths[rows] = widths.get(rows, 0) + math.prod(tensor.shape[1:])
    return widths


def _8bit_state(tensor: Parameter) -> int:
    # Trainer keeps embeddings' state in float32.
    if tensor.size < _LEAST_8BIT_SIZE or tensor.role == "embedding":
        return 2 * FLOAT32 * tensor.size
    return 2 * (tensor.size + FLOAT32 * -(-tensor.size // _STATE_BLOCK))


def _factored_size(shape: Sequence[int]) -> int:
    """Adafactor keeps a matrix's means by row and by column."""
    return math.prod(shape[:-2]) * sum(shape[-2:]) if shape else 1


def nf4_scale_bytes(packed: int, *, double: bool) -> int:
    """A float32 for each block; quantized again, a byte, and a float32 for each block of those."""
    scales = -(-packed // _NF4_BLOCK)
    return scales + FLOAT32 * -(-scales // _SCALES_BLOCK) if double else FLOAT32 * scales


def check_lora_targets(model: Model, run: Pass) -> None:
    """peft passes over a misspelt target in silence, provided that another matches."""
    parameters = model.distinct_parameters
    for target in () if run.lora_targets == ALL_LINEAR else run.lora_targets:
        if not any(parameter.answers_to(target) for parameter in parameters):
            linears = [p.module for p in parameters if p.role in ("linear", "head")]
            names = [name.rpartition(".")[2] for name in linears]
            names += [name for parameter in parameters for name in parameter.lora_names]
            raise ValueError(
                f"lora_targets has {target!r}, which is none of this model's linear layers: "
                + ", ".join(dict.fromkeys(names))
            )
    adapted = list(filter(run.adapts, parameters))
    if not adapted:
        raise ValueError("lora_rank needs a linear layer to adapt, and this model has none")
    for parts in (parameter.lora_names for parameter in adapted if parameter.lora_names):
        if run.lora_dropout:
            raise ValueError(
                f"lora_dropout must be 0 where lora_targets takes in {parts[0]!r}: "
                "peft has no dropout for experts and routers"
            )
        if run.lora_targets != ALL_LINEAR and not set(parts) <= set(run.lora_targets):
            raise ValueError(f"lora_targets must have all or none of {parts}, which are one tensor")
