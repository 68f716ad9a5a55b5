"""Times plan() and plan_inference() for models that have a formula, with hardware detection."""

import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import hwcfg
from bench.harness import Row

TARGET_MS = 5
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
INFERENCE: dict[str, dict[str, Any]] = {
    "8B on one H100": {"model": LLAMA_8B, "context": 8192, "gpu": "H100"},
    "70B on four RTX 4090s and in RAM": {
        "model": LLAMA_70B,
        "context": 8192,
        "gpu": "4xRTX 4090",
        "ram_gib": 256,
    },
    "8B for 16 users at 32K with vLLM, with remedies": {
        "model": LLAMA_8B,
        "context": 32768,
        "concurrency": 16,
        "gpu": "H100",
        "engine": "vllm",
    },
    "70B for 8 users on eight A100s, where every remedy applies": {
        "model": LLAMA_70B,
        "context": 8192,
        "concurrency": 8,
        "gpu": "8xA100-40GB",
    },
}
FIRST_CALL = """
import time
start = time.perf_counter()
import hwcfg
hwcfg.plan(0.125, seq_len=1024, global_batch_tokens=1 << 19)
print(time.perf_counter() - start)
"""


def _timed(measure: str, call: Callable[[], object]) -> Row:
    ms = statistics.median(timeit.repeat(call, number=1, repeat=200)) * 1e3
    return Row(measure, f"{ms:.2f} ms", "", "", f"under {TARGET_MS} ms", ms < TARGET_MS)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B), encoding="utf-8")
        yield _timed(
            "plan(): an 8B config.json on this machine",
            lambda: hwcfg.plan(folder, seq_len=4096, global_batch_tokens=1 << 22),
        )
    yield _timed(
        "plan(): 70B on eight 24 GiB GPUs, where every option and remedy is tried",
        lambda: hwcfg.plan(
            70, seq_len=32768, global_batch_tokens=1 << 22, gpu_count=8, gpu_memory_gib=24
        ),
    )
    yield _timed(
        "plan(): 8B on one T4, with remedies",
        lambda: hwcfg.plan(LLAMA_8B, seq_len=8192, gpu="T4"),
    )
    yield _timed(
        "plan(): 8B on eight H100s",
        lambda: hwcfg.plan(LLAMA_8B, seq_len=8192, gpu="H100", gpu_count=8),
    )
    for trainer in ("sft", "dpo", "grpo"):
        yield _timed(
            f"plan(): 8B on one T4 for TRL's {trainer.upper()}, with remedies",
            partial(hwcfg.plan, LLAMA_8B, seq_len=8192, gpu="T4", trainer=trainer),
        )
    yield _timed(
        "plan(): GRPO with a reference and 1,024 completions on eight H100s, with remedies",
        lambda: hwcfg.plan(
            LLAMA_8B,
            seq_len=8192,
            gpu="H100",
            gpu_count=8,
            trainer="grpo",
            beta=0.04,
            global_batch=1024,
        ),
    )
    for job, keywords in INFERENCE.items():
        yield _timed(f"plan_inference(): {job}", partial(hwcfg.plan_inference, **keywords))
    runs = [subprocess.check_output([sys.executable, "-c", FIRST_CALL]) for _ in range(15)]
    ms = statistics.median(map(float, runs)) * 1e3
    yield Row("import hwcfg and the first plan()", f"{ms:.2f} ms", "", "", "", None)
