"""What the caller asks for: the model, the recipe, the batch and any pinned choices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hwcfg._base.arguments import count, flag, one_of
from hwcfg._base.keyword_error import KeywordError
from hwcfg._cost.workload import PRECISIONS, Precision, zero_stage
from hwcfg._model.description import Model
from hwcfg._model.kernel_rules import ATTENTION_IMPLEMENTATIONS, Attention
from hwcfg._model.recipe import Recipe, read_recipe
from hwcfg._model.sources import describe
from hwcfg._plan.batch import Batch, read_batch
from hwcfg._plan.run_length import read_tokens

# Trainer cannot scale the loss for float16 weights, and without that their gradients underflow.
PLANNED_PRECISIONS = tuple(name for name in PRECISIONS if name != "16-true")


class Pins(NamedTuple):
    """The choices that the caller has fixed, or pinned. None leaves a choice to the plan."""

    seq_len: int | None = None
    precision: Precision | None = None
    checkpointing: bool | None = None
    zero: int | None = None
    attn_implementation: Attention | None = None
    num_threads: int | None = None
    dataloader_workers: int | None = None
    eval_batch: int | None = None


_PIN_VALIDATORS: dict[str, Any] = {
    "seq_len": count,
    "precision": lambda name, value: one_of(name, value, PLANNED_PRECISIONS),
    "checkpointing": flag,
    "zero": lambda _, value: zero_stage(value),
    "attn_implementation": lambda name, value: one_of(name, value, ATTENTION_IMPLEMENTATIONS),
    "num_threads": count,
    "dataloader_workers": lambda name, value: count(name, value, minimum=0),
    "eval_batch": count,
}


class Request(NamedTuple):
    model: Model
    recipe: Recipe
    batch: Batch
    pins: Pins
    tokens: int | None = None  # in the whole run


def read_request(keywords: Mapping[str, Any]) -> Request:
    """Validates plan()'s keywords, except those about hardware. Only `model` is required."""
    batch, tokens = read_batch(keywords), read_tokens(keywords.get("tokens"))
    pinned = (name for name in Pins._fields if keywords.get(name) is not None)
    pins = Pins(**{name: _PIN_VALIDATORS[name](name, keywords[name]) for name in pinned})
    model = describe(keywords["model"], keywords.get("method", "auto"), keywords.get("example"))
    if tokens and not (model.needs_seq_len or pins.seq_len):
        raise KeywordError(
            "this model's inputs have a fixed size, so {tokens} needs {seq_len} to say how many "
            "tokens a sample has"
        )
    has_rank = keywords.get("lora_rank") is not None or "lora_rank" in model.recipe_defaults
    if model.quantization and not has_rank:
        raise KeywordError(
            "the config's quantization_config needs {lora_rank}, because quantized weights cannot "
            "be trained"
        )
    recipe = read_recipe(keywords, model.recipe_defaults)
    batch = batch._replace(
        sequences_per_sample=recipe.traits.sequences_per_sample,
        # By default, GRPO generates a whole step's completions at once.
        group=1 if recipe.generation_batch_size else recipe.num_generations or 1,
    )
    return Request(model, recipe, batch, pins, tokens)
