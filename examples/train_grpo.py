"""LoRA with TRL's GRPOTrainer, in which hwcfg.plan() chooses every memory setting.

    pip install 'hwcfg[hub]' torch trl peft
    python examples/train_grpo.py [MODEL]

It rewards SmolLM2-135M for starting its answer with the right sum, which takes about two minutes
on a CPU.
"""

import argparse
import ctypes
import os
import platform
import re
import tempfile

import datasets
import peft
import torch
import transformers
import trl

import hwcfg

SEQ_LEN, COMPLETION_LEN = 20, 4


def questions() -> datasets.Dataset:
    rows = [
        {"prompt": f"Question: What is {a} + {b}?\nAnswer:", "answer": str(a + b)}
        for a in range(20)
        for b in range(20)
    ]
    return datasets.Dataset.from_list(rows)


def starts_with_answer(completions: list[str], answer: list[str], **_: object) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [float(bool(re.match(rf"\s*{right}\b", text))) for text, right in pairs]


def main() -> None:
    hwcfg.bind()
    if platform.libc_ver()[0] == "glibc":
        # malloc would keep the memory of freed tensors. A fixed M_MMAP_THRESHOLD makes it give that
        # back, which costs some speed. A plan leaves room for either.
        ctypes.CDLL(None).mallopt(-3, 128 << 10)
    launch = hwcfg.launch()
    if launch.world_size != 1:
        os.environ.update(launch.torch_environ())  # Trainer needs these under srun and mpirun
    parser = argparse.ArgumentParser(description="Run GRPO with the settings of hwcfg.plan().")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch", type=int, default=32, help="completions in a step")
    parser.add_argument("--held-out", type=int, default=16, help="prompts to evaluate on")
    parser.add_argument("--out", help="a folder for the checkpoint, which is otherwise deleted")
    args = parser.parse_args()

    plan = hwcfg.plan(
        args.model,
        trainer="grpo",
        seq_len=SEQ_LEN,
        completion_len=COMPLETION_LEN,
        num_generations=4,
        global_batch=args.batch,
        lora_rank=8,
    )
    if launch.rank == 0:
        print(plan)
    if not plan.fits:
        raise SystemExit("the model does not fit")

    torch.set_num_threads(plan.num_threads)
    transformers.set_seed(0)
    # TRL does not cut prompts, so a longer one would take more memory than was planned.
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    longest = SEQ_LEN - COMPLETION_LEN
    short = questions().filter(lambda row: len(tokenizer(row["prompt"]).input_ids) <= longest)
    data = short.train_test_split(args.held_out, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            **plan.hf_args(),
            output_dir=args.out or folder,
            max_steps=args.steps,
            learning_rate=1e-3,
            eval_on_start=True,
            eval_strategy="steps",
            eval_steps=args.steps,
            save_steps=args.steps,
            logging_steps=1,
            report_to="none",
            disable_tqdm=True,
        )
        # hf_args() tells the trainer how to load the model, so its name is enough.
        trainer = trl.GRPOTrainer(
            args.model,
            reward_funcs=starts_with_answer,
            args=config,
            train_dataset=data["train"],
            eval_dataset=data["test"],
            peft_config=peft.LoraConfig(**plan.lora_args()),
        )
        trainer.train()

    if trainer.is_world_process_zero():
        history = trainer.state.log_history
        rewards = [entry["eval_reward"] for entry in history if "eval_reward" in entry]
        print(f"held-out reward from {rewards[0]:.4f} to {rewards[-1]:.4f}")


if __name__ == "__main__":
    main()
