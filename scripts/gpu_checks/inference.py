"""Loads models as their inference plans place them, and compares generate() with each plan."""

import gc
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import hwcfg
from bench.harness import Row
from check_inference import CACHE_TOLERANCE, PEAK_TOLERANCE, cache_bytes, generate
from gpu_checks._runner import Checks, Skipped, require
from hwcfg._base.units import binary_size
from hwcfg.device import load_model
from trace_memory import Case, read_tables

# The model, and plan_inference()'s keywords. `gpu_memory_gib` makes the plan place the layers as it
# would on smaller GPUs.
CASES: dict[str, tuple[str, Case]] = {
    "one-sequence": ("llama-1b", {"context": 4096, "prompt_len": 4032}),
    "padded-batch": ("llama-1b", {"context": 2048, "prompt_len": 2040, "concurrency": 8}),
    "long-answers": ("qwen3-0.6b", {"context": 256, "prompt_len": 8, "concurrency": 64}),
    "windows": ("gemma3-bytes", {"context": 2048, "prompt_len": 2040, "concurrency": 4}),
    "experts": ("qwen3-moe-bytes", {"context": 128, "prompt_len": 64, "concurrency": 4}),
    "offloaded": (
        "llama-1b",
        {"context": 520, "prompt_len": 512, "gpu_memory_gib": 3, "ram_gib": 16},
    ),
    "two-gpus": (
        "llama-1b",
        {"context": 520, "prompt_len": 512, "gpu_memory_gib": 3, "gpu_count": 2},
    ),
}


def run_plan(config: dict[str, Any], plan: hwcfg.InferencePlan) -> tuple[int, int, float]:
    """Returns the peak and the cache on the plan's fullest GPU, and the tokens a second."""
    import torch
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        with torch.device(plan.device):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**config), dtype=plan.dtype_name
            )
        model.save_pretrained(folder)
        del model
        gc.collect()
        device = torch.device(plan.fullest_device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        model = load_model(folder, plan)

    def timed(context: int) -> tuple[Any, float]:
        start = time.perf_counter()
        cache = generate(model, plan.concurrency, plan.prompt_len, context, padded=True)
        torch.cuda.synchronize(device)
        return cache, time.perf_counter() - start

    timed(plan.prompt_len + 2)  # This loads the kernels.
    prompt_seconds = timed(plan.prompt_len + 1)[1]
    cache, seconds = timed(plan.context)
    rate = (plan.context - plan.prompt_len - 1) / (seconds - prompt_seconds)
    return torch.cuda.max_memory_allocated(device) - before, cache_bytes(cache, device), rate


def placed_row(config: dict[str, Any], case: Case) -> Iterator[Row]:
    require("torch", "transformers", "accelerate")
    cards = hwcfg.require_gpus()
    if case.get("gpu_count", 1) > len(cards):
        raise Skipped(f"it needs {case['gpu_count']} GPUs")
    if "gpu_memory_gib" in case and not cards[0].bf16:
        raise Skipped("a plan with gpu_memory_gib assumes bfloat16, which this GPU lacks")
    plan = hwcfg.plan_inference(config, **case)
    if not plan.fits:
        raise Skipped("the plan does not fit this GPU")
    yield from compared(plan, *run_plan(config, plan))


def compared(plan: hwcfg.InferencePlan, peak: int, cache: int, rate: float) -> Iterator[Row]:
    error, target = plan.peak_bytes / peak - 1, f"torch at most {PEAK_TOLERANCE:.0%} above"
    sizes = binary_size(plan.peak_bytes), f"torch {binary_size(peak)}"
    met = peak <= plan.peak_bytes * (1 + PEAK_TOLERANCE)
    yield Row(f"Peak on {plan.fullest_device}", *sizes, f"{error:+.1%}", target, met)
    error, target = plan.kv_bytes / cache - 1, f"within {CACHE_TOLERANCE:.0%}"
    sizes = binary_size(plan.kv_bytes), f"transformers {binary_size(cache)}"
    yield Row("Cache", *sizes, f"{error:+.1%}", target, abs(error) <= CACHE_TOLERANCE)
    if ceiling := plan.tokens_per_second:
        rates = f"at most {ceiling:.0f}", f"transformers {rate:.0f}"
        yield Row("Tokens a second", *rates, f"{rate / ceiling:.0%}", "below it", rate <= ceiling)


def checks() -> Checks:
    configs, _ = read_tables()
    return {
        name: partial(placed_row, configs[model], case) for name, (model, case) in CASES.items()
    }
