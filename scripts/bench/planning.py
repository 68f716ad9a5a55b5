"""How long a plan takes, detection and any tracing included."""

import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import hwcfg
from bench.harness import Row

TARGET_MS = 5
TRACED_TARGET_SECONDS, TRACED_TARGET_MB = 10, 1000
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
FIRST_CALL = """
import time
start = time.perf_counter()
import hwcfg
hwcfg.plan(0.125, seq_len=1024, global_batch_tokens=1 << 19)
print(time.perf_counter() - start)
"""
# Prints the CPU seconds after the imports, and the process's peak in MB.
TRACED = """
import json, resource, sys, time
import hwcfg, torch, transformers
config, keywords = map(json.loads, sys.argv[1:])
transformers.AutoModel, transformers.PreTrainedModel
start = time.process_time()
hwcfg.plan(config, method="trace", seq_len=4096, gpu="H100", **keywords)
seconds, usage = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF)
workers = resource.getrusage(resource.RUSAGE_CHILDREN)
unit = 1 if sys.platform == "darwin" else 1024
peak = (usage.ru_maxrss + workers.ru_maxrss) * unit / 1e6
print(seconds + workers.ru_utime + workers.ru_stime, peak)
"""
DEEPSEEK_V3 = {"model_type": "deepseek_v3"}  # transformers' defaults are the 671B model
TRACED_PLANS: list[tuple[str, Mapping[str, object], dict[str, int]]] = [
    ("8B on eight H100s", LLAMA_8B, {"gpu_count": 8, "global_batch": 1024}),
    ("8B on one H100, with remedies", LLAMA_8B, {}),
    ("671B on 1,024 H100s", DEEPSEEK_V3, {"gpu_count": 8, "world_size": 1024}),
    ("671B on eight H100s, with remedies", DEEPSEEK_V3, {"gpu_count": 8}),
]


def _timed(measure: str, call: Callable[[], object]) -> Row:
    ms = statistics.median(timeit.repeat(call, number=1, repeat=200)) * 1e3
    return Row(measure, f"{ms:.2f} ms", "", "", f"under {TARGET_MS} ms", ms < TARGET_MS)


def _traced(name: str, config: Mapping[str, object], keywords: dict[str, int]) -> Row:
    command = [sys.executable, "-c", TRACED, json.dumps(config), json.dumps(keywords)]
    seconds, megabytes = map(float, subprocess.check_output(command).split())
    return Row(
        f"traced plan(): {name}",
        f"{seconds:.1f} s of CPU, {megabytes:.0f} MB",
        "",
        "",
        f"under {TRACED_TARGET_SECONDS} s and {TRACED_TARGET_MB} MB",
        seconds < TRACED_TARGET_SECONDS and megabytes < TRACED_TARGET_MB,
    )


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
    runs = [subprocess.check_output([sys.executable, "-c", FIRST_CALL]) for _ in range(15)]
    ms = statistics.median(map(float, runs)) * 1e3
    yield Row("import hwcfg and the first plan()", f"{ms:.2f} ms", "", "", "", None)
    if all(map(importlib.util.find_spec, ("torch", "transformers"))) and sys.platform != "win32":
        yield from (_traced(*case) for case in TRACED_PLANS)
