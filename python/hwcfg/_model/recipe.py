"""The recipe: the training settings that only the user may choose.

Each of them changes the numerics, needs another package or is a promise about the training loop,
so a plan may suggest one but never picks it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Final, Literal, NamedTuple, get_args

from hwcfg._base.arguments import finite_number, flag, one_of, optional_count
from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._model.trainers import (
    DEFAULT_COMPLETION_LEN,
    DEFAULT_NUM_GENERATIONS,
    TRAINER_KEYWORDS,
    TRAINERS,
    TRAITS,
    Trainer,
    TrainerTraits,
)

Optimizer = Literal["adamw", "adamw-foreach", "adamw-8bit", "adafactor"]
Loss = Literal["plain", "fused", "chunked"]
Quantization = Literal["nf4", "nf4-double"]
Reference = Literal["second model", "adapters off", "frozen adapters"]
LoraTargets = Literal["all-linear"] | tuple[str, ...]

OPTIMIZERS: tuple[Optimizer, ...] = get_args(Optimizer)
LOSSES: tuple[Loss, ...] = get_args(Loss)
QUANTIZATIONS: tuple[Quantization, ...] = get_args(Quantization)
ALL_LINEAR: Final = "all-linear"


class Lora(NamedTuple):
    rank: int
    targets: LoraTargets
    dropout: float
    modules_to_save: tuple[str, ...] = ()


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
    lora_modules_to_save: tuple[str, ...] = ()
    trainer: Trainer = "trainer"
    beta: float | None = None
    precompute_ref_log_probs: bool = False
    completion_len: int | None = None
    num_generations: int | None = None
    generation_batch_size: int | None = None

    @property
    def traits(self) -> TrainerTraits:
        return TRAITS[self.trainer]

    @property
    def uses_trl(self) -> bool:
        return self.trainer != "trainer"

    def reference(self, *, model_has_adapters: bool) -> Reference | None:
        """Returns what gives the loss the model as it was before training, if it needs that."""
        if not (self.trainer == "dpo" or (self.trainer == "grpo" and self.beta)):
            return None
        # If the adapters may already change the model's output, TRL cannot just turn them off.
        if model_has_adapters or self.lora_modules_to_save:
            return "frozen adapters"
        return "adapters off" if self.lora_rank else "second model"

    def for_length(self, seq_len: int | None) -> "Recipe":
        """Fills in GRPO's `completion_len`. By default, prompts have at least half of `seq_len`."""
        if self.trainer != "grpo" or self.completion_len or not seq_len:
            return self
        return self._replace(completion_len=min(DEFAULT_COMPLETION_LEN, max(seq_len // 2, 1)))

    @property
    def lora(self) -> Lora | None:
        """The adapters' settings, or None if every weight is trained."""
        if not self.lora_rank:
            return None
        return Lora(self.lora_rank, self.lora_targets, self.lora_dropout, self.lora_modules_to_save)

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
            if self.lora_modules_to_save:
                raise KeywordError(
                    "{lora_modules_to_save} needs {lora_rank}; without it, every module is trained"
                )
        self._check_trainer()
        if self.loss == "chunked" and self.keep_logits:
            raise KeywordError(
                "{keep_logits} contradicts {loss}='chunked', which never builds the full logits"
            )
        if self.loss == "chunked" and "lm_head" in self.lora_targets:
            raise KeywordError(
                "{loss}='chunked' bypasses the adapter that {lora_targets} puts on 'lm_head'"
            )

    def _check_trainer(self) -> None:
        own_keywords = self.traits.keywords
        for name in TRAINER_KEYWORDS:
            if name not in own_keywords and getattr(self, name) != self._field_defaults[name]:
                takers = (repr(other) for other in TRAINERS if name in TRAITS[other].keywords)
                self._refuse(field(name), f"it is a setting of {' and '.join(takers)}")
        if not self.uses_trl:
            return
        if self.loss != "chunked":
            self._refuse(f"{field('loss')}={self.loss!r}", "TRL always runs its own chunked loss")
        if self.keep_logits:
            self._refuse(field("keep_logits"), "TRL never builds the full logits for training")
        if any(target.rpartition(".")[2] == "lm_head" for target in self.lora_targets):
            self._refuse(
                f"'lm_head' in {field('lora_targets')}",
                "TRL refuses an adapter on the head; {lora_modules_to_save} trains all of it",
            )
        if self.traits.pads_batches and not self.attention_mask:
            self._refuse(f"{field('attention_mask')}=False", "it pads completions to one length")

    def _refuse(self, setting: str, cause: str) -> None:
        raise KeywordError(f"{setting} contradicts {field('trainer')}={self.trainer!r}: {cause}")


def read_recipe(keywords: Mapping[str, Any], model_defaults: Mapping[str, Any]) -> Recipe:
    """Validates the recipe among a caller's keywords.

    `model_defaults` has the values that the model's config or saved adapter gives. They replace
    the keywords that are None.
    """
    given = {name: keywords[name] for name in Recipe._fields if name in keywords}
    given |= {name: value for name, value in model_defaults.items() if given.get(name) is None}
    trainer = _VALIDATORS["trainer"]("trainer", given.get("trainer", "trainer"))
    if given.get("loss") is None:
        given["loss"] = "plain" if trainer == "trainer" else "chunked"
    if trainer == "grpo" and given.get("num_generations") is None:
        given["num_generations"] = DEFAULT_NUM_GENERATIONS
    if trainer == "grpo" and given.get("beta") is None:
        given["beta"] = 0.0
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
    modules = _module_names(name, value)
    if not modules:
        raise ValueError(f"{name} must name at least one module")
    return ALL_LINEAR if modules == (ALL_LINEAR,) else modules


def _module_names(name: str, value: object) -> tuple[str, ...]:
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    modules: list[Any] = list(value) if is_collection else [value]  # type: ignore[call-overload]
    for module in modules:
        if not isinstance(module, str):
            raise TypeError(f"{name} must be module names, not {type(module).__name__}")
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
    "lora_modules_to_save": lambda name, value: () if value is None else _module_names(name, value),
    "trainer": lambda name, value: one_of(name, value, TRAINERS),
    "beta": lambda name, value: (
        None if value is None else finite_number(name, value, allow_zero=True)
    ),
    "precompute_ref_log_probs": flag,
    "completion_len": optional_count,
    # An advantage compares the completions of one prompt, so there must be two of them.
    "num_generations": lambda name, value: optional_count(name, value, minimum=2),
    "generation_batch_size": optional_count,
}
