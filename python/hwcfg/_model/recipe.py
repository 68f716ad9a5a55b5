"""The recipe: the training settings that only the user may choose.

Each of them changes the numerics, needs another package or is a promise about the training loop,
so a plan may suggest one but never picks it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Final, Literal, NamedTuple, get_args

from hwcfg._base.arguments import finite_number, flag, one_of, optional_count
from hwcfg._base.keyword_error import KeywordError

Optimizer = Literal["adamw", "adamw-foreach", "adamw-8bit", "adafactor"]
Loss = Literal["plain", "fused", "chunked"]
Quantization = Literal["nf4", "nf4-double"]
LoraTargets = Literal["all-linear"] | tuple[str, ...]

OPTIMIZERS: tuple[Optimizer, ...] = get_args(Optimizer)
LOSSES: tuple[Loss, ...] = get_args(Loss)
QUANTIZATIONS: tuple[Quantization, ...] = get_args(Quantization)
ALL_LINEAR: Final = "all-linear"


class Lora(NamedTuple):
    rank: int
    targets: LoraTargets
    dropout: float


class Recipe(NamedTuple):
    """The fields are keywords of plan() and estimate_memory(), whose docstrings explain them."""

    optimizer: Optimizer = "adamw"
    loss: Loss = "plain"
    keep_logits: bool = False
    attention_mask: bool = True
    lora_rank: int | None = None
    lora_targets: LoraTargets = ALL_LINEAR
    lora_dropout: float = 0.0
    quantization: Quantization | None = None

    @property
    def lora(self) -> Lora | None:
        """The adapters' settings, or None if every weight is trained."""
        if not self.lora_rank:
            return None
        return Lora(self.lora_rank, self.lora_targets, self.lora_dropout)

    def check(self) -> None:
        """Raises KeywordError if two of the settings contradict each other."""
        if not self.lora_rank:
            if self.quantization:
                raise KeywordError(
                    "{quantization}={name!r} needs {lora_rank}, because quantized weights cannot "
                    "be trained",
                    name=self.quantization,
                )
            if self.lora_targets != ALL_LINEAR:
                raise KeywordError("{lora_targets} needs {lora_rank}, or there are no adapters")
            if self.lora_dropout:
                raise KeywordError("{lora_dropout} needs {lora_rank}, or there are no adapters")
        if self.loss == "chunked" and self.keep_logits:
            raise KeywordError(
                "{keep_logits} contradicts {loss}='chunked', which never builds the full logits"
            )
        if self.loss == "chunked" and "lm_head" in self.lora_targets:
            raise KeywordError(
                "{loss}='chunked' bypasses the adapter that {lora_targets} puts on 'lm_head'"
            )


def read_recipe(keywords: Mapping[str, Any], model_defaults: Mapping[str, Any]) -> Recipe:
    """Validates the recipe among a caller's keywords.

    `model_defaults` has the values that the model's config or saved adapter gives. They replace
    the keywords that are None.
    """
    given = {name: keywords[name] for name in Recipe._fields if name in keywords}
    given |= {name: value for name, value in model_defaults.items() if given.get(name) is None}
    recipe = Recipe(**{name: _VALIDATORS[name](name, value) for name, value in given.items()})
    recipe.check()
    return recipe


def _target_names(name: str, value: object) -> LoraTargets:
    if value is None:
        return ALL_LINEAR
    # peft would take any other string for a regular expression.
    if isinstance(value, str) and value != ALL_LINEAR:
        raise ValueError(
            f"{name} must be {ALL_LINEAR!r} or a list of module names, "
            f"such as ['q_proj', 'v_proj'], not {value!r}"
        )
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    modules: list[Any] = list(value) if is_collection else [value]  # type: ignore[call-overload]
    for module in modules:
        if not isinstance(module, str):
            raise TypeError(f"{name} must be module names, not {type(module).__name__}")
    if not modules:
        raise ValueError(f"{name} must name at least one module")
    if modules == [ALL_LINEAR]:
        return ALL_LINEAR
    # LoraConfig keeps its targets in a set, whose order differs from one process to the next.
    return tuple(sorted(modules) if isinstance(value, set | frozenset) else dict.fromkeys(modules))


def _probability(name: str, value: object) -> float:
    probability = 0.0 if value is None else finite_number(name, value, allow_zero=True)
    if probability >= 1:
        raise ValueError(f"{name} must be a probability below 1, not {probability:g}")
    return probability


_VALIDATORS: dict[str, Any] = {
    "optimizer": lambda name, value: one_of(name, value, OPTIMIZERS),
    "loss": lambda name, value: one_of(name, value, LOSSES),
    "keep_logits": flag,
    "attention_mask": flag,
    "lora_rank": optional_count,
    "lora_targets": _target_names,
    "lora_dropout": _probability,
    "quantization": lambda name, value: (
        None if value is None else one_of(name, value, QUANTIZATIONS)
    ),
}
