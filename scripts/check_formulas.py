"""Formulas against the tracer, on seeded random settings of every mode.

Prints the cases that differ by over 2%, and a summary. The status is 1 if a formula is 5% low.
"""

import argparse
import random
import statistics
from typing import Any

import hwcfg
from trace_memory import read_tables

SHOWN, MOST_LOW = 0.02, 0.05


def random_settings(choose: random.Random, config: dict[str, Any]) -> dict[str, Any]:
    pick, old = choose.choice, config["model_type"] in ("gpt2", "gpt_neox")
    usual = "eager" if config["model_type"] == "gemma2" else "sdpa"
    settings = {
        "seq_len": pick([512, 1024] if old else [512, 1024, 2048, 4096]),
        "micro_batch": pick([1, 2, 4, 8]),
        "precision": pick(["bf16-true", "bf16-true", "bf16-mixed", "bf16-mixed", "32-true"]),
        "checkpointing": pick([False, True]),
        "grad_accum": pick([None, None, 1]),
        "attention_mask": pick([False, True]),
        "attn_implementation": pick([usual, usual, usual, "eager", "flash_attention_2"]),
        "loss": "plain" if old else pick(["plain", "plain", "plain", "fused", "chunked"]),
    }
    settings["keep_logits"] = settings["loss"] == "plain" and choose.random() < 0.2
    if pick([False, True]):
        settings |= {
            "lora_rank": 16,
            "lora_dropout": pick([0.0, 0.0, 0.05]),
            "lora_targets": pick(["all-linear", "all-linear", ["q_proj", "v_proj"]]),
            "quantization": pick([None, "nf4"]),
        }
    return settings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    configs, choose = read_tables()[0], random.Random(args.seed)
    names = [name for name in configs if not name.startswith(("random", "small"))]
    errors: list[float] = []
    while len(errors) < args.cases:
        name = choose.choice(names)
        settings = random_settings(choose, configs[name])
        try:
            formula = hwcfg.estimate_memory(configs[name], method="formula", **settings)
        except ValueError:  # the settings contradict each other or the model
            continue
        trace = hwcfg.estimate_memory(configs[name], method="trace", **settings)
        errors.append(formula.peak_bytes / trace.peak_bytes - 1)
        if abs(errors[-1]) > SHOWN:
            print(f"{errors[-1]:+6.1%} {name} {settings}", flush=True)
    sizes = [abs(error) for error in errors]
    print(
        f"{len(errors)} cases, {sum(size <= SHOWN for size in sizes)} within {SHOWN:.0%}; "
        f"median {statistics.median(sizes):.2%}, from {min(errors):+.1%} to {max(errors):+.1%}"
    )
    return int(min(errors) < -MOST_LOW)


if __name__ == "__main__":
    raise SystemExit(main())
