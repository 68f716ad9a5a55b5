"""Runs the passes of transformers' generate(): one over the prompt, and then one for each token.

generate() itself cannot be traced, because it reads the tokens that it samples.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from hwcfg._model.tracing.errors import Untraceable
from hwcfg._model.tracing.inputs import Sample

# These are the names under which a model returns its cache, and takes it back.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_ANY_TOKEN = 3


class Generator:
    """Holds the cache from one pass to the next.

    Args:
        hf_model: The model.
        to_batch: Repeats a sample for each sequence, and counts its tensors in the trace.
    """

    def __init__(self, hf_model: Any, to_batch: Callable[[Sample], dict[str, Any]]) -> None:
        self._model, self._to_batch = hf_model, to_batch
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in inspect.signature(hf_model.forward).parameters:
            self._options["logits_to_keep"] = 1
        self._length, self._is_padded = 0, False

    def prefill(self, prompt: Sample) -> Any:
        """Returns the logits, as decode() does."""
        inputs = {name: value for name, value in prompt.inputs.items() if name != "labels"}
        self._length, self._is_padded = inputs["input_ids"].shape[1], "attention_mask" in inputs
        return self._run(inputs)

    def decode(self) -> Any:
        self._length += 1
        inputs = {"input_ids": torch.tensor([[_ANY_TOKEN]], device="cpu")}
        if self._is_padded and "cache_params" not in self._options:
            inputs["attention_mask"] = torch.tensor([[0] + [1] * (self._length - 1)], device="cpu")
        return self._run(inputs)

    def _run(self, inputs: dict[str, Any]) -> Any:
        output = self._model(**self._to_batch(Sample(inputs)), **self._options)
        name = next((name for name in _CACHE_NAMES if name in output), None)
        if name is None:
            raise Untraceable("it returns no cache, so its generation cannot be sized")
        self._options[name] = output[name]
        return output["logits"]
