"""The trainers that a plan can be for, and the settings that each of them takes.

The facts about TRL are from the source of its release 1.21 (December 2026).
"""

from typing import Literal, NamedTuple, get_args

Trainer = Literal["trainer", "sft", "dpo", "grpo"]
TRAINERS: tuple[Trainer, ...] = get_args(Trainer)

# These are GRPOConfig's defaults.
DEFAULT_NUM_GENERATIONS = 8
DEFAULT_COMPLETION_LEN = 512


class TrainerTraits(NamedTuple):
    """What sets one trainer apart.

    Attributes:
        library, trainer_class, config_class: The names that a user imports.
        keywords: The recipe's keywords that are only for certain trainers, and that this one takes.
        sample_noun: What a batch size counts.
        sequences_per_sample: The sequences that go through the model for one of those.
        disables_dropout: Whether it sets the probability of every nn.Dropout to zero.
        pads_batches: Whether its batches have padding whatever the data is.
    """

    library: str
    trainer_class: str
    config_class: str
    keywords: tuple[str, ...] = ()
    sample_noun: str = "sequence"
    sequences_per_sample: int = 1
    disables_dropout: bool = False
    pads_batches: bool = False


TRAITS: dict[Trainer, TrainerTraits] = {
    "trainer": TrainerTraits("transformers", "Trainer", "TrainingArguments"),
    "sft": TrainerTraits("trl", "SFTTrainer", "SFTConfig"),
    "dpo": TrainerTraits(
        "trl",
        "DPOTrainer",
        "DPOConfig",
        ("beta", "precompute_ref_log_probs"),
        sample_noun="pair",
        sequences_per_sample=2,
        disables_dropout=True,
        pads_batches=True,
    ),
    "grpo": TrainerTraits(
        "trl",
        "GRPOTrainer",
        "GRPOConfig",
        ("beta", "completion_len", "num_generations", "generation_batch_size"),
        sample_noun="completion",
        pads_batches=True,
    ),
}
TRAINER_KEYWORDS = tuple(dict.fromkeys(name for t in TRAITS.values() for name in t.keywords))
