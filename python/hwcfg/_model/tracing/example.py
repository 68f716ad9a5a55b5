"""Reads the `example` that a user gives, and checks it against the other settings."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from hwcfg._model.tracing.errors import UnsupportedSetting
from hwcfg._model.tracing.inputs import Sample
from hwcfg._model.tracing.tensor import map_tensors


def read_example(example: object) -> dict[str, Any]:
    """Returns a copy in which arrays and lists of numbers are tensors, and floats are on meta."""
    if not isinstance(example, Mapping) or not all(isinstance(name, str) for name in example):
        raise TypeError(
            "example must be a dict of one sample's inputs by the names of forward's arguments, "
            f"not {type(example).__name__}"
        )
    inputs = {}
    for name, value in example.items():
        if _should_become_tensor(name, value):
            try:
                value = torch.tensor(value, device="cpu")
            except (TypeError, ValueError) as error:
                raise ValueError(f"example's {name!r} does not make a tensor: {error}") from None
        inputs[name] = map_tensors(_copy_without_float_values, value)
    if not _input_tensors(inputs):
        raise ValueError("example must contain at least one tensor")
    return inputs


def _should_become_tensor(name: str, value: Any) -> bool:
    if isinstance(value, list):
        while isinstance(value, list) and value:
            value = value[0]
        return isinstance(value, int | float)
    is_label = name.startswith("label") and type(value) in (int, float)
    return is_label or (hasattr(value, "__array__") and not torch.is_tensor(value))


def _copy_without_float_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_meta:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return tensor.detach().to("cpu", copy=True)


def _input_tensors(inputs: dict[str, Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, inputs)
    return found


def candidate_samples(example: dict[str, Any]) -> list[Sample]:
    """Returns the ways to read the example, the likelier first.

    Users give "one sample" both with and without a batch dimension of 1.
    """

    def to_sample(inputs: dict[str, Any]) -> Sample:
        shapes = (f"{name} {list(t.shape)}" for name, t in inputs.items() if torch.is_tensor(t))
        return Sample(inputs, (f"every sample is like the example: {', '.join(shapes)}",))

    already_batched = to_sample(map_tensors(torch.atleast_1d, example))
    unsqueezed = to_sample(map_tensors(lambda tensor: tensor.unsqueeze(0), example))
    ids = example.get("input_ids")
    tensors: list[Any] = [ids] if torch.is_tensor(ids) else _input_tensors(example)
    if all(tensor.shape[:1] == (1,) for tensor in tensors):
        return [already_batched, unsqueezed]
    return [unsqueezed]


def with_padding(sample: Sample, hf_model: Any) -> Sample:
    """Returns the sample with its last token masked, if the model takes an attention mask.

    A batch has padding even if one sample has none, and transformers drops a mask of all ones.
    """
    mask: Any = sample.inputs.get("attention_mask")
    ids = sample.inputs.get("input_ids")
    arguments = inspect.signature(hf_model.forward).parameters if hf_model is not None else ()
    if mask is None and torch.is_tensor(ids) and "attention_mask" in arguments:
        mask = ids  # for its shape and dtype
    elif not torch.is_tensor(mask) or not (mask.is_meta or mask.all()):
        return sample
    if mask.dim() != 2 or mask.shape[1] < 2:
        return sample
    dtype = torch.long if mask.is_floating_point() else mask.dtype
    padded = torch.ones(mask.shape, dtype=dtype, device="cpu")
    padded[:, -1] = 0
    return sample._replace(inputs=sample.inputs | {"attention_mask": padded})


def check_length(sample: Sample, seq_len: int) -> None:
    """Rejects a text that is shorter than `seq_len`, which would make any batch seem to fit."""
    tensors = _input_tensors(sample.inputs)
    has_tokens = any(not tensor.is_floating_point() and tensor.numel() > 1 for tensor in tensors)
    longest = max(max(tensor.shape) for tensor in tensors)
    if has_tokens and longest < seq_len - 1:  # Shifting the labels can remove one token.
        raise UnsupportedSetting(
            f"seq_len={seq_len} contradicts example, whose longest dimension is {longest}: "
            "give an example of the longest sample"
        )
