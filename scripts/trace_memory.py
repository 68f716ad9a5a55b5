"""Prints the error of the formulas against the steps recorded in tests/planning/traces.jsonl.

To add a case, add a line without "traced" there and run with --fill, which traces every layer.
docs/accuracy.md gives the method.
"""

import argparse
import functools
import gc
import itertools
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hwcfg
from hwcfg._cost.estimate import estimate_step
from hwcfg._cost.step import TrainingStep
from hwcfg._cost.workload import read_workload
from hwcfg._model.description import Model
from hwcfg._model.sources import describe
from hwcfg._model.tracing import trace_model

TABLES = Path(__file__).resolve().parents[1] / "tests" / "planning"
Case = dict[str, Any]


def traced_model(config: dict[str, Any], *, every_layer: bool = False) -> Model:
    """`every_layer` turns off the tracer's skipping of identical layers."""
    model = trace_model(config)
    model.traced = functools.partial(model.traced, every_layer=every_layer)  # type: ignore[method-assign]
    return model


def build(config: dict[str, Any], case: Case) -> Any:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config),
        dtype=torch.bfloat16 if case["precision"] == "bf16-true" else torch.float32,
        attn_implementation="eager" if case.get("kernels") == "eager" else "sdpa",
    )
    if case.get("lora_rank"):
        import peft

        adapters = peft.LoraConfig(
            r=case["lora_rank"],
            target_modules="all-linear",
            fan_in_fan_out=config["model_type"] == "gpt2",
        )
        model = peft.get_peft_model(model, adapters)
    if case.get("checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def training_batch(case: Case, *, padded: bool) -> dict[str, Any]:
    import torch

    tokens = torch.zeros(case["micro_batch"], case["seq_len"], dtype=torch.long)
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    if padded:
        batch["attention_mask"] = torch.ones_like(tokens)
        batch["attention_mask"][:, -1] = 0
    return batch


def allocator_peak(work: Callable[[], object]) -> int:
    """Returns the peak of the bytes that `work` takes from torch's CPU allocator."""
    import torch

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise it logs each start and stop.
    gc.collect()  # Garbage that was freed during the run would lower its total.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def train(model: Any, batch: dict[str, Any], *, autocast: bool = False) -> None:
    """Runs two steps. The second starts with gradients allocated, as under accumulation."""
    import torch

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=False)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def step_of(model: Model, settings: Case) -> TrainingStep:
    """Returns the step for `settings`: estimate_memory()'s keywords and an optional `device`."""
    return TrainingStep(model, read_workload(model, settings))


def estimate_of(model: Model, case: Case) -> hwcfg.MemoryEstimate:
    kernels: Case = {"eager": {"attn_implementation": "eager"}, "cpu": {"device": "cpu"}}
    step = step_of(model, kernels.get(case.get("kernels", ""), {}) | case)
    return estimate_step(step, case["micro_batch"])


def estimate(config: dict[str, Any], case: Case) -> hwcfg.MemoryEstimate:
    return estimate_of(describe(config, "formula"), case)


def trace(config: dict[str, Any], case: Case, *, real: bool = False) -> dict[str, Any]:
    """Returns a case's "traced" entry. `real` measures a real step on the CPU instead."""
    if real:
        batch = training_batch(case, padded=case.get("attention_mask", True))
        autocast = case["precision"] == "bf16-mixed"
        peak = allocator_peak(lambda: train(build(config, case), batch, autocast=autocast))
        return {"peak_bytes": peak}
    traced = estimate_of(traced_model(config, every_layer=True), case)
    adapters = traced.trainable_parameters if case.get("lora_rank") else 0
    return {
        "parameters": traced.parameters + adapters,
        "peak_bytes": traced.peak_bytes,
        "moment": traced.peak_moment,
    }


def read_tables() -> tuple[dict[str, dict[str, Any]], list[Case]]:
    lines = (TABLES / "traces.jsonl").read_text(encoding="utf-8").splitlines()
    configs = json.loads((TABLES / "configs.json").read_text(encoding="utf-8"))
    return configs, [json.loads(line) for line in lines]


def fill() -> None:
    configs, cases = read_tables()
    for case in cases:
        if "traced" not in case:
            case["traced"] = trace(configs[case["model"]], case)
            print(json.dumps(case), flush=True)
            lines = "".join(f"{json.dumps(row)}\n" for row in cases)
            (TABLES / "traces.jsonl").write_text(lines, encoding="utf-8")


def group_of(case: Case) -> str:
    if case.get("random"):
        return "random settings of every kind"
    if "kernels" in case:
        return "CPU kernels or eager attention"
    if case["precision"] == "bf16-mixed":
        return "bf16-mixed, autocast imitated"
    training = "LoRA" if case.get("lora_rank") else "full training"
    return f"bf16-true and 32-true, {training}{', held out' if case.get('held_out') else ''}"


def print_errors(*, use_tracer: bool) -> None:
    configs, cases = read_tables()
    groups = defaultdict(list)
    for case in cases:
        if "traced" in case:
            config = configs[case["model"]]
            ours = estimate_of(traced_model(config), case) if use_tracer else estimate(config, case)
            ratio = ours.peak_bytes / case["traced"]["peak_bytes"]
            groups[group_of(case)].append(ratio - 1)
    print("| Traces | Count | Median size of error | Lowest | Highest |\n|---|---|---|---|---|")
    for name, errors in sorted(groups.items()):
        median, lowest, highest = statistics.median(map(abs, errors)), min(errors), max(errors)
        print(f"| {name} | {len(errors)} | {median:.2%} | {lowest:+.2%} | {highest:+.2%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fill", action="store_true", help="trace the lines that have no result")
    parser.add_argument("--tracer", action="store_true", help="check the tracer, not the formulas")
    args = parser.parse_args()
    if args.fill:
        fill()
    else:
        print_errors(use_tracer=args.tracer)


if __name__ == "__main__":
    main()
