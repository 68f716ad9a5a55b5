"""The state that each optimizer keeps, and the temporaries of its step."""

import itertools
import math
from typing import NamedTuple

from hwcfg._cost.parameters import ParameterCounts, ParameterGroup
from hwcfg._model.description import FLOAT32, Parameter
from hwcfg._model.recipe import Optimizer

# bitsandbytes keeps one scale for so many elements of 8-bit state, and leaves small tensors alone.
_ELEMENTS_PER_SCALE = 256
_SMALLEST_8BIT_TENSOR = 4096


class OptimizerBytes(NamedTuple):
    """For the whole model, before any sharding."""

    state: int
    temporaries: int


def optimizer_bytes(optimizer: Optimizer, counts: ParameterCounts, itemsize: int) -> OptimizerBytes:
    """`itemsize` is the bytes per element of the parameters that the optimizer updates."""
    state = sum(n * _state_bytes(optimizer, group, itemsize) for n, group in counts.groups)
    if optimizer == "adamw-foreach":  # It takes the square root of every second moment at once.
        return OptimizerBytes(state, itemsize * counts.trained)
    temporaries = max(_temporary_bytes(optimizer, group, itemsize) for _, group in counts.groups)
    return OptimizerBytes(state, temporaries)


def _state_bytes(optimizer: Optimizer, group: ParameterGroup, itemsize: int) -> int:
    if optimizer == "adamw-8bit":
        return sum(map(_8bit_state_bytes, group.trained_tensors))
    if optimizer == "adafactor":
        return sum(map(_adafactor_state_bytes, group.trained_tensors))
    return 2 * itemsize * group.trained


def _8bit_state_bytes(tensor: Parameter) -> int:
    # Trainer keeps the state of embeddings in float32.
    if tensor.size < _SMALLEST_8BIT_TENSOR or tensor.role == "embedding":
        return 2 * FLOAT32 * tensor.size
    return 2 * (tensor.size + FLOAT32 * -(-tensor.size // _ELEMENTS_PER_SCALE))


def _adafactor_state_bytes(tensor: Parameter) -> int:
    """Adafactor keeps one mean for each row of a matrix, and one for each column."""
    shape = tensor.shape
    return FLOAT32 * (math.prod(shape[:-2]) * sum(shape[-2:]) if shape else 1)


def _temporary_bytes(optimizer: Optimizer, group: ParameterGroup, itemsize: int) -> int:
    """These optimizers update one tensor at a time.

    Each update makes two temporaries of the tensor's size while one from the previous tensor is
    still alive. Adafactor works in float32, so it also copies a 16-bit weight and its gradient.
    """
    if optimizer == "adamw-8bit":
        return 0
    temporaries = []  # For each tensor: the bytes of one temporary, and of all of them.
    for tensor, size in zip(group.trained_tensors, group.trained_sizes, strict=True):
        own_bytes = itemsize * size
        one = FLOAT32 * tensor.size if optimizer == "adafactor" else own_bytes
        temporaries.append((one, (2 if one == own_bytes else 4) * one))
    neighbours = itertools.pairwise([(0, 0), *temporaries])
    return max((previous + own for (previous, _), (_, own) in neighbours), default=0)
