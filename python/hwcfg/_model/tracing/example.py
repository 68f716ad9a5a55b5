"""Reads the sample that a user gives, and holds it to the rest of the request."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from hwcfg._model.tracing.inputs import Sample
from hwcfg._model.tracing.weightless import Refused, mapped


def read_example(example: object) -> dict[str, Any]:
    """A copy with tensors for arrays and lists of numbers, and with no floating values."""
    if not isinstance(example, Mapping) or not all(isinstance(name, str) for name in example):
        raise TypeError(
            "example must be a dict of one sample's inputs by the names of forward's arguments, "
            f"not {type(example).__name__}"
        )

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() or tensor.is_meta:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return tensor.detach().to("cpu", copy=True)

    inputs = {}
    for name, value in example.items():
        first = value
        while isinstance(first, list) and first:
            first = first[0]
        is_label = name.startswith("label") and type(value) in (int, float)
        is_array = hasattr(value, "__array__") and not torch.is_tensor(value)
        if is_label or is_array or (isinstance(value, list) and isinstance(first, int | float)):
            try:
                value = torch.tensor(value, device="cpu")
            except (TypeError, ValueError) as error:
                raise ValueError(f"example's {name!r} does not make a tensor: {error}") from None
        inputs[name] = mapped(copied, value)
    if not _tensors(inputs):
        raise ValueError("example must hold at least one tensor")
    return inputs


def _tensors(inputs: dict[str, Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    mapped(found.append, inputs)
    return found


def readings_of(example: dict[str, Any]) -> list[Sample]:
    """With or without a batch's dimension, the likelier first: both are called "one sample"."""

    def sample(inputs: dict[str, Any]) -> Sample:
        shapes = (f"{name} {list(t.shape)}" for name, t in inputs.items() if torch.is_tensor(t))
        return Sample(inputs, (f"every sample is like the example: {', '.join(shapes)}",))

    as_given = sample(mapped(torch.atleast_1d, example))
    stacked = sample(mapped(lambda tensor: tensor.unsqueeze(0), example))
    ids = example.get("input_ids")
    tensors: list[Any] = [ids] if torch.is_tensor(ids) else _tensors(example)
    if all(tensor.shape[:1] == (1,) for tensor in tensors):
        return [as_given, stacked]
    return [stacked]


def with_padding(sample: Sample, model: Any) -> Sample:
    """One sample alone is never padded, and transformers drops a mask that hides nothing."""
    mask: Any = sample.inputs.get("attention_mask")
    ids = sample.inputs.get("input_ids")
    takes = inspect.signature(model.forward).parameters if model is not None else ()
    if mask is None and torch.is_tensor(ids) and "attention_mask" in takes:
        mask = ids
    elif not torch.is_tensor(mask) or not (mask.is_meta or mask.all()):
        return sample
    if mask.dim() != 2 or mask.shape[1] < 2:
        return sample
    dtype = torch.long if mask.is_floating_point() else mask.dtype
    padded = torch.ones(mask.shape, dtype=dtype, device="cpu")
    padded[:, -1] = 0
    return sample._replace(inputs=sample.inputs | {"attention_mask": padded})


def check_length(sample: Sample, seq_len: int) -> None:
    """A short text as the example of long ones would make any batch seem to fit."""
    tensors = _tensors(sample.inputs)
    has_tokens = any(not tensor.is_floating_point() and tensor.numel() > 1 for tensor in tensors)
    longest = max(max(tensor.shape) for tensor in tensors)
    if has_tokens and longest < seq_len - 1:  # inputs and targets may be one token apart
        raise Refused(
            f"seq_len={seq_len} contradicts example, whose longest dimension is {longest}: "
            "give an example of the longest sample"
        )
