"""Runs the passes of transformers' generate(): one over the prompt, and then one for each token.

generate() itself cannot be traced, because it reads the tokens that it samples.
"""

import inspect
from typing import Any

import torch

from hwcfg._model.tracing.errors import Untraceable
from hwcfg._model.tracing.inputs import Sample

# These are the names under which a model returns its cache, and takes it back.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_ANY_TOKEN = 3


def text_prompt(length: int) -> Sample:
    return Sample({"input_ids": torch.tensor([[_ANY_TOKEN] * length], device="cpu")})


def inputs_of_each_pass(prompt: Sample, new_tokens: int) -> list[Sample]:
    """Call this before the trace starts, so that the tensors that it makes are real."""
    first = {name: value for name, value in prompt.inputs.items() if name != "labels"}
    samples, prompt_len = [Sample(first)], first["input_ids"].shape[1]
    for earlier in range(prompt_len, prompt_len + new_tokens):
        inputs = {"input_ids": torch.tensor([[_ANY_TOKEN]], device="cpu")}
        if "attention_mask" in first:
            inputs["attention_mask"] = torch.tensor([[0] + [1] * earlier], device="cpu")
        samples.append(Sample(inputs))
    return samples


class Generator:
    """Calls a model as generate() does, and holds its cache from one pass to the next."""

    def __init__(self, hf_model: Any) -> None:
        self._model = hf_model
        self.cache: Any = None
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in inspect.signature(hf_model.forward).parameters:
            self._options["logits_to_keep"] = 1

    @property
    def _is_only_recurrent(self) -> bool:
        layers = getattr(self.cache, "layers", None)
        has_no_keys = layers and not any(hasattr(layer, "keys") for layer in layers)
        return bool(has_no_keys) or "cache_params" in self._options

    def next_logits(self, batch: dict[str, Any]) -> Any:
        if self._is_only_recurrent:  # Such a model takes no mask for earlier tokens.
            batch.pop("attention_mask", None)
        output = self._model(**batch, **self._options)
        name = next((name for name in _CACHE_NAMES if name in output), None)
        if name is None:
            raise Untraceable("it returns no cache, so its generation cannot be sized")
        self.cache = self._options[name] = output[name]
        return output["logits"]
