"""Compares the formulas with the tracer, on seeded random combinations of all the settings.

Prints the cases that differ by more than 2%, and then a summary. Exits with status 1 if a formula
is ever more than 5% below its trace.
"""

import argparse
import random
import statistics
from typing import Any

import hwcfg
from trace_memory import read_tables

PRINT_THRESHOLD = 0.02
MAX_UNDERESTIMATE = 0.05


def random_settings(rng: random.Random, config: dict[str, Any]) -> dict[str, Any]:
    pick = rng.choice
    # These two have short contexts, and Liger has no kernels for them.
    is_old_family = config["model_type"] in ("gpt2", "gpt_neox")
    default = "eager" if config["model_type"] == "gemma2" else "sdpa"
    settings = {
        "seq_len": pick([512, 1024] if is_old_family else [512, 1024, 2048, 4096]),
        "micro_batch": pick([1, 2, 4, 8]),
        "precision": pick(["bf16-true", "bf16-true", "bf16-mixed", "bf16-mixed", "32-true"]),
        "checkpointing": pick([False, True]),
        "grad_accum": pick([None, None, 1]),
        "attention_mask": pick([False, True]),
        "attn_implementation": pick([default, default, default, "eager", "flash_attention_2"]),
        "loss": "plain" if is_old_family else pick(["plain", "plain", "plain", "fused", "chunked"]),
    }
    settings["keep_logits"] = settings["loss"] == "plain" and rng.random() < 0.2
    if pick([False, True]):
        settings |= {
            "lora_rank": 16,
            "lora_dropout": pick([0.0, 0.0, 0.05]),
            "lora_targets": pick(["all-linear", "all-linear", ["q_proj", "v_proj"]]),
            "quantization": pick([None, "nf4"]),
        }
    return settings


def for_trl(rng: random.Random, settings: dict[str, Any]) -> dict[str, Any]:
    """Changes the settings to those of a job for one of TRL's trainers, with an evaluation."""
    trainer = rng.choice(["sft", "dpo", "grpo"])
    settings = settings | {"trainer": trainer, "loss": None, "keep_logits": False, "eval_batch": 8}
    if settings.get("lora_rank") and rng.random() < 0.3:
        settings["lora_modules_to_save"] = ["embed_tokens", "lm_head"]
    if trainer == "grpo":
        settings["completion_len"] = settings["seq_len"] * rng.choice([1, 4, 7]) // 8
        settings |= {"grad_accum": rng.choice([8, 32]), "beta": rng.choice([0.0, 0.04])}
    return settings | {"attention_mask": True}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trl", action="store_true", help="draw jobs for TRL's trainers")
    args = parser.parse_args()
    configs, rng = read_tables()[0], random.Random(args.seed)
    names = [name for name in configs if not name.startswith(("random", "small", "mini"))]
    errors: list[float] = []
    while len(errors) < args.cases:
        name = rng.choice(names)
        settings = random_settings(rng, configs[name])
        settings = for_trl(rng, settings) if args.trl else settings
        try:
            formula = hwcfg.estimate_memory(configs[name], method="formula", **settings)
        except ValueError:  # The settings contradict each other or the model.
            continue
        trace = hwcfg.estimate_memory(configs[name], method="trace", **settings)
        errors.append(formula.peak_bytes / trace.peak_bytes - 1)
        if abs(errors[-1]) > PRINT_THRESHOLD:
            print(f"{errors[-1]:+6.1%} {name} {settings}", flush=True)
    magnitudes = [abs(error) for error in errors]
    close = [magnitude for magnitude in magnitudes if magnitude <= PRINT_THRESHOLD]
    print(
        f"{len(errors)} cases, {len(close)} within {PRINT_THRESHOLD:.0%}; "
        f"median {statistics.median(magnitudes):.2%}, from {min(errors):+.1%} to {max(errors):+.1%}"
    )
    return int(min(errors) < -MAX_UNDERESTIMATE)


if __name__ == "__main__":
    raise SystemExit(main())
