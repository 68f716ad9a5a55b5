"""Preference tuning with TRL's DPOTrainer, in which hwcfg.plan() chooses every memory setting.

    pip install 'hwcfg[hub]' torch trl
    python examples/train_dpo.py [MODEL]

It trains SmolLM2-135M to prefer answering a sum to refusing it, which takes about a minute on a
CPU. Every weight is trained, so TRL loads a second model as the reference, and the plan counts it.
"""

import argparse
import ctypes
import os
import platform
import tempfile

import datasets
import torch
import trl

import hwcfg


def preferences() -> datasets.Dataset:
    rows = [
        {
            "prompt": f"Add {a} and {b}.",
            "chosen": f" Very well: {a}+{b}={a + b}.",
            "rejected": f" No, work out {a}+{b} for yourself.",
        }
        for a in range(10, 50)
        for b in range(10, 50)
    ]
    return datasets.Dataset.from_list(rows)


def main() -> None:
    hwcfg.bind()
    if platform.libc_ver()[0] == "glibc":
        # malloc would keep the memory of freed tensors. A fixed M_MMAP_THRESHOLD makes it give that
        # back, which costs some speed. A plan leaves room for either.
        ctypes.CDLL(None).mallopt(-3, 128 << 10)
    launch = hwcfg.launch()
    if launch.world_size != 1:
        os.environ.update(launch.torch_environ())  # Trainer needs these under srun and mpirun
    parser = argparse.ArgumentParser(description="Run DPO with the settings of hwcfg.plan().")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=4, help="pairs in a step")
    parser.add_argument("--held-out", type=int, default=8, help="pairs to evaluate on")
    parser.add_argument("--out", help="a folder for the checkpoint, which is otherwise deleted")
    args = parser.parse_args()

    plan = hwcfg.plan(args.model, trainer="dpo", seq_len=24, global_batch=args.batch)
    if launch.rank == 0:
        print(plan)
    if not plan.fits:
        raise SystemExit("the model does not fit")

    torch.set_num_threads(plan.num_threads)
    data = preferences().train_test_split(args.held_out, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(
            **plan.hf_args(),
            output_dir=args.out or folder,
            max_steps=args.steps,
            learning_rate=1e-5,
            eval_on_start=True,
            eval_strategy="steps",
            eval_steps=args.steps,
            save_steps=args.steps,
            logging_steps=1,
            report_to="none",
            disable_tqdm=True,
        )
        # hf_args() tells the trainer how to load both models, so the name is enough.
        trainer = trl.DPOTrainer(
            args.model, args=config, train_dataset=data["train"], eval_dataset=data["test"]
        )
        trainer.train()

    if trainer.is_world_process_zero():
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        print(f"held-out loss from {losses[0]:.4f} to {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
