"""A QLoRA fine-tune in which every setting that affects memory comes from hwcfg.plan().

    pip install 'hwcfg[hub]' torch transformers accelerate peft bitsandbytes
    python examples/train_qlora.py [MODEL]

It trains SmolLM2-135M to answer sums in a fixed format. bitsandbytes also runs on a CPU, where this
takes about a minute.
"""

import argparse
import os
import tempfile

import peft
import torch
import transformers

import hwcfg


def main() -> None:
    hwcfg.bind()
    launch = hwcfg.launch()
    if launch.world_size != 1:
        os.environ.update(launch.torch_environ())  # Trainer needs these under srun and mpirun
    parser = argparse.ArgumentParser(description="Run QLoRA with the settings of hwcfg.plan().")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    plan = hwcfg.plan(
        args.model, seq_len=24, global_batch=8, lora_rank=8, quantization="nf4-double"
    )
    if launch.rank == 0:
        print(plan)
    if not plan.fits:
        raise SystemExit("the model does not fit")

    torch.set_num_threads(plan.num_threads)
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, **plan.model_args())
    model = peft.get_peft_model(model, peft.LoraConfig(**plan.lora_args()))

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    sums = [f"Add {a} and {b}. Very well: {a}+{b}={a + b}." for a in range(10) for b in range(10)]
    dataset = [tokenizer(text, truncation=True, max_length=plan.seq_len) for text in sums]

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            **plan.hf_args(),
            output_dir=folder,
            max_steps=args.steps,
            learning_rate=2e-3,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = transformers.Trainer(model, arguments, collator, dataset)
        trainer.train()

    if trainer.is_world_process_zero():
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        print(f"{trained:,} parameters trained; loss from {losses[0]:.4f} to {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
