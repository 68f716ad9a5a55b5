"""Sets up a real TRL job from a plan, with made-up data that is as long as the plan allows."""

from typing import Any

import hwcfg

_WORDS = ("<pad>", "<eos>", "ask", "yes", "no")


def _tokenizer() -> Any:
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(_WORDS)}, _WORDS[0])
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=_WORDS[0], eos_token=_WORDS[1]
    )


def _sample(plan: hwcfg.Plan, index: int) -> dict[str, str]:
    """Every other sequence is a little shorter than the longest, so that batches have a mask."""
    assert plan.seq_len
    length = plan.seq_len - 2 * (index % 2)
    if plan.trainer == "sft":
        return {"text": "yes " * length}
    if plan.trainer == "dpo":
        return {"prompt": "ask", "chosen": " yes" * plan.seq_len, "rejected": " no" * (length - 4)}
    assert plan.completion_len
    return {"prompt": "ask " * (length - plan.completion_len)}


def _dataset(plan: hwcfg.Plan, samples: int) -> Any:
    import datasets

    prompts = samples // (plan.num_generations or 1)
    return datasets.Dataset.from_list([_sample(plan, index) for index in range(prompts)])


def _position_in_batch(completions: list[str], **_: Any) -> list[float]:
    """Any reward will do, as long as it differs among a prompt's completions."""
    return [float(position) for position in range(len(completions))]


def config_for(plan: hwcfg.Plan, output_dir: str, **changes: Any) -> Any:
    """Returns the config of a job that evaluates and saves after each of its two steps."""
    import trl

    keywords = plan.hf_args() | {
        "max_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 1,
        "train_sampling_strategy": "sequential",
        "report_to": [],
        "disable_tqdm": True,
    }
    return getattr(trl, f"{plan.trainer.upper()}Config")(output_dir, **keywords | changes)


def trainer_for(plan: hwcfg.Plan, model_folder: str, config: Any) -> Any:
    """Returns TRL's trainer, which has loaded the model by its name.

    An untrained model seldom ends a completion, so GRPO generates the whole `completion_len`.
    """
    import peft
    import transformers
    import trl

    rewards = {"reward_funcs": _position_in_batch} if plan.trainer == "grpo" else {}
    trainer = getattr(trl, f"{plan.trainer.upper()}Trainer")(
        model_folder,
        args=config,
        train_dataset=_dataset(plan, 2 * max(plan.global_batch, plan.generation_batch_size or 0)),
        eval_dataset=_dataset(plan, 2 * plan.eval_batch * plan.world_size),
        processing_class=_tokenizer(),
        peft_config=peft.LoraConfig(**plan.lora_args()) if plan.lora_rank else None,
        **rewards,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
