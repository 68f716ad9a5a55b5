"""Trains with the Hugging Face Trainer, configured by TrainingArguments(**plan.hf_args()).

    python examples/train_trainer.py [CONFIG]
    torchrun --nproc-per-node 2 examples/train_trainer.py [CONFIG]
    srun -n 2 python examples/train_trainer.py [CONFIG]
    mpirun -n 2 python examples/train_trainer.py [CONFIG]

It trains a randomly initialised model to count.
"""

import argparse
import os
import tempfile

import torch
import transformers

import hwcfg

TINY_QWEN3 = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 128,
}


def main() -> None:
    hwcfg.bind()
    launch = hwcfg.launch()
    if launch.world_size != 1:
        os.environ.update(launch.torch_environ())  # Trainer needs these under srun and mpirun
    parser = argparse.ArgumentParser(description="Run Trainer with the settings of hwcfg.plan().")
    parser.add_argument(
        "config", nargs="?", help="a config.json or its folder (default: a tiny Qwen3)"
    )
    parser.add_argument("--seq-len", type=int, default=32)
    parser.add_argument("--global-batch-tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    if args.config:
        config = transformers.AutoConfig.from_pretrained(args.config, local_files_only=True)
    else:
        config = transformers.Qwen3Config(**TINY_QWEN3)
    plan = hwcfg.plan(config, seq_len=args.seq_len, global_batch_tokens=args.global_batch_tokens)
    if launch.rank == 0:
        print(plan)
    if not plan.fits:
        raise SystemExit("the model does not fit")

    torch.set_num_threads(plan.num_threads)
    torch.manual_seed(0)
    # For a checkpoint, this would be from_pretrained(name, **plan.model_args()).
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=plan.dtype, attn_implementation=plan.attn_implementation
    )
    model.config.use_cache = False

    starts = torch.randint(config.vocab_size, (args.global_batch_tokens // args.seq_len, 1))
    counting = (starts + torch.arange(args.seq_len)) % config.vocab_size
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in counting]

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            **plan.hf_args(),
            output_dir=folder,
            max_steps=args.steps,
            learning_rate=3e-3,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model=model, args=arguments, train_dataset=dataset)
        trainer.train()

    if trainer.is_world_process_zero():
        tokens = trainer.get_total_train_batch_size(arguments) * args.seq_len
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        print(f"{tokens} tokens a step; loss from {losses[0]:.4f} to {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
