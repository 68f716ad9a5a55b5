"""Counts a model's trained, frozen and quantized parameters, in the units that FSDP shards."""

import math
from collections.abc import Iterable

from hwcfg._model.description import Model, Parameter
from hwcfg._model.recipe import ALL_LINEAR, Lora


class ParameterGroup:
    """Parameters that are sharded together, such as one layer's. All sizes count elements.

    Attributes:
        trained_tensors: The tensors that get gradients, including LoRA's adapters.
        trained, frozen, quantized: The elements of each kind.
        largest_quantized: The elements in the largest quantized matrix.
    """

    def __init__(self, parameters: Iterable[Parameter], lora: Lora | None, quantized: bool) -> None:
        self.trained_tensors: list[Parameter] = []
        frozen_tensors, quantized_sizes = [], []
        for parameter in parameters:
            if quantized and parameter.role == "linear":
                quantized_sizes.append(parameter.size)
            elif lora or parameter.frozen:
                frozen_tensors.append(parameter)
            # peft trains a copy of a classifier, so under LoRA that is both frozen and trained.
            if parameter.is_trained_with(lora) and parameter.size:
                self.trained_tensors.append(parameter)
            if lora and parameter.is_adapted_by(lora):
                for shape in parameter.adapter_shapes(lora.rank):
                    self.trained_tensors.append(Parameter(parameter.module, "other", shape))
        self.trained_sizes = [tensor.size for tensor in self.trained_tensors]
        self.trained = sum(self.trained_sizes)
        self.frozen = sum(tensor.size for tensor in frozen_tensors)
        self.quantized = sum(quantized_sizes)
        self.largest_quantized = max(quantized_sizes, default=0)
        self._frozen_rows = _row_widths(frozen_tensors)
        self._trained_rows = _row_widths(self.trained_tensors)

    def padding(self, ranks: int) -> tuple[int, int]:
        """Returns the frozen and the trained elements that FSDP2 adds as padding.

        FSDP2 splits each tensor along its first dimension, which it pads to a multiple of the
        ranks. So eight experts on 32 GPUs are stored on eight, and gathered at four times their
        size.
        """
        frozen = trained = 0
        for rows, width in self._frozen_rows.items():
            frozen += -rows % ranks * width
        for rows, width in self._trained_rows.items():
            trained += -rows % ranks * width
        return frozen, trained


def _row_widths(tensors: Iterable[Parameter]) -> dict[int, int]:
    """Maps each number of rows to the total width of the tensors that have so many."""
    widths: dict[int, int] = {}
    for tensor in tensors:
        if tensor.shape and not tensor.tied:
            rows = tensor.shape[0]
            widths[rows] = widths.get(rows, 0) + math.prod(tensor.shape[1:])
    return widths


class ParameterCounts:
    """All of a model's parameters, for one choice of adapters and quantization.

    Attributes:
        groups: The input embedding, each block of layers, and then all that remains. Each group
            is paired with the number of times that it occurs. An embedding that the head shares
            belongs to the last group.
        has_tied_head: Whether the head shares the embedding's weights.
        trained, frozen, quantized: The elements of each kind in the whole model.
    """

    def __init__(self, model: Model, lora: Lora | None, quantized: bool) -> None:
        if lora:
            _check_lora_targets(model, lora)
        self.has_tied_head = any(parameter.tied for parameter in model.outer)
        rest = list(model.outer)
        embedding = [p for p in rest if p.role == "embedding" and not self.has_tied_head][:1]
        if embedding:
            rest.remove(embedding[0])
        self.groups = [
            (repeats, ParameterGroup(parameters, lora, quantized))
            for repeats, parameters in ((1, embedding), *model.blocks, (1, rest))
        ]
        self.trained = sum(repeats * group.trained for repeats, group in self.groups)
        self.frozen = sum(repeats * group.frozen for repeats, group in self.groups)
        self.quantized = sum(repeats * group.quantized for repeats, group in self.groups)


def count_parameters(model: Model, lora: Lora | None, quantized: bool) -> ParameterCounts:
    key = (ParameterCounts, lora, quantized)
    return model.memoized(key, lambda: ParameterCounts(model, lora, quantized))


def _check_lora_targets(model: Model, lora: Lora) -> None:
    """Refuses what peft would refuse, and a misspelt target, which peft would silently skip."""
    parameters = model.distinct_parameters
    for target in () if lora.targets == ALL_LINEAR else lora.targets:
        if not any(parameter.matches_target(target) for parameter in parameters):
            linears = [p.module for p in parameters if p.role in ("linear", "head")]
            names = [name.rpartition(".")[2] for name in linears]
            names += [name for parameter in parameters for name in parameter.lora_names]
            raise ValueError(
                f"lora_targets has {target!r}, which is none of this model's linear layers: "
                + ", ".join(dict.fromkeys(names))
            )
    adapted = [parameter for parameter in parameters if parameter.is_adapted_by(lora)]
    if not adapted:
        raise ValueError("lora_rank needs a linear layer to adapt, and this model has none")
    for parts in (parameter.lora_names for parameter in adapted if parameter.lora_names):
        if lora.dropout:
            raise ValueError(
                f"lora_dropout must be 0 when lora_targets includes {parts[0]!r}, because peft "
                "has no dropout for experts and routers"
            )
        if lora.targets != ALL_LINEAR and not set(parts) <= set(lora.targets):
            raise ValueError(f"lora_targets must have all or none of {parts}, which are one tensor")
