"""Counts a model's trained, frozen and quantized parameters, in the units that FSDP shards."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from hwcfg._model.description import Model, Parameter
from hwcfg._model.recipe import ALL_LINEAR, Lora


class Layout(NamedTuple):
    """The settings that decide which tensors a model has.

    Attributes:
        lora: The adapters, or None if every weight is trained.
        quantized: Whether the "linear" weights are NF4.
        adapter_width: How many times as wide an adapter's element is as one of the model's own.
        has_frozen_copy: Whether there is a frozen copy of every trained tensor.
    """

    lora: Lora | None = None
    quantized: bool = False
    adapter_width: int = 1
    has_frozen_copy: bool = False


class ParameterGroup:
    """Parameters that are sharded together, such as one layer's. All sizes count elements.

    Attributes:
        trained_tensors: The tensors that get gradients, including LoRA's adapters.
        trained_sizes: Their sizes, as PassSettings.gradient_elements() counts them.
        trained, frozen, quantized: The total size of each kind.
        largest_quantized: The elements in the largest quantized matrix.
    """

    def __init__(self, parameters: Iterable[Parameter], layout: Layout) -> None:
        lora, quantized, width, has_frozen_copy = layout
        whole, adapters, frozen_tensors, quantized_sizes = [], [], [], []
        for parameter in parameters:
            if quantized and parameter.role == "linear":
                quantized_sizes.append(parameter.size)
            elif lora or parameter.frozen:
                frozen_tensors.append(parameter)
            # peft trains a copy of a whole module, so under LoRA that is both frozen and trained.
            if parameter.is_trained_with(lora) and (lora or parameter.size):
                whole.append(parameter._replace(tied=False) if lora else parameter)
            if lora and parameter.is_adapted_by(lora):
                for shape in parameter.adapter_shapes(lora.rank):
                    adapters.append(Parameter(parameter.module, "other", shape))
        if has_frozen_copy:
            frozen_tensors += whole + width * adapters
        self.trained_tensors = whole + adapters
        self.trained_sizes = [t.size // width for t in whole] + [t.size for t in adapters]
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
        trained, frozen, quantized: The size of each kind in the whole model.
    """

    def __init__(self, model: Model, layout: Layout) -> None:
        if layout.lora:
            _check_lora_targets(model, layout.lora)
            _check_modules_to_save(model, layout.lora)
        self.has_tied_head = any(parameter.tied for parameter in model.outer)
        rest = list(model.outer)
        embedding = [p for p in rest if p.role == "embedding" and not self.has_tied_head][:1]
        if embedding:
            rest.remove(embedding[0])
        self.groups = [
            (repeats, ParameterGroup(parameters, layout))
            for repeats, parameters in ((1, embedding), *model.blocks, (1, rest))
        ]
        self.trained = sum(repeats * group.trained for repeats, group in self.groups)
        self.frozen = sum(repeats * group.frozen for repeats, group in self.groups)
        self.quantized = sum(repeats * group.quantized for repeats, group in self.groups)

    @property
    def trainable_parameters(self) -> int:
        """The number of elements that get gradients, whatever their type."""
        return sum(n * tensor.size for n, group in self.groups for tensor in group.trained_tensors)


def count_parameters(model: Model, layout: Layout) -> ParameterCounts:
    return model.memoized((ParameterCounts, layout), lambda: ParameterCounts(model, layout))


def _check_modules_to_save(model: Model, lora: Lora) -> None:
    """peft would silently skip a misspelt name, and so leave that module frozen."""
    savable = model.savable_parameters
    for name in lora.modules_to_save:
        matches = [parameter for parameter in savable if parameter.is_in_module(name)]
        if not matches:
            names = dict.fromkeys(parameter.module.rpartition(".")[2] for parameter in savable)
            raise ValueError(
                f"lora_modules_to_save has {name!r}, which is none of this model's embeddings and "
                f"heads: {', '.join(names)}"
            )
        if any(parameter.is_adapted_by(lora) for parameter in matches):
            raise ValueError(f"{name!r} cannot be in both lora_targets and lora_modules_to_save")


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
