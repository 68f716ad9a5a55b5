"""Compares inference plans with vLLM's published logs, and with published rates of decoding.

The script fails if weights are more than 3% off, if max_tokens is more than 2% high or 10% low, or
if any rate is above its ceiling.
"""

import json
import statistics
import sys
from typing import Any, NamedTuple

import hwcfg
from trace_memory import TABLES

DATA = json.loads((TABLES / "published_inference.json").read_text(encoding="utf-8"))


def _config(model: str, quantization: str | None) -> dict[str, Any]:
    return {**DATA["configs"][model], "quantization_config": DATA["quantization"].get(quantization)}


class VllmLog(NamedTuple):
    source: str
    model: str
    quantization: str | None
    dtype: str
    kv_dtype: str
    gpu_count: int
    gpu_memory_utilization: float
    weights_bytes: int
    pool_bytes: int
    tokens: int

    def errors(self) -> tuple[float, float]:
        """Returns the errors of the plan's weights and of its max_tokens."""
        plan = hwcfg.plan_inference(
            _config(self.model, self.quantization),
            context=8192,
            engine="vllm",
            dtype=self.dtype,
            kv_dtype=self.kv_dtype,
            gpu="H100",
            gpu_count=self.gpu_count,
            gpu_memory_utilization=self.gpu_memory_utilization,
        )
        return plan.weights_bytes / self.weights_bytes - 1, plan.max_tokens / self.tokens - 1


def is_close(weights_error: float, tokens_error: float) -> bool:
    return abs(weights_error) <= 0.03 and -0.1 <= tokens_error <= 0.02


class Decoding(NamedTuple):
    source: str
    model: str
    quantization: str | None
    device: str
    depth: int
    tokens_per_second: float

    def share_of_ceiling(self) -> float:
        """The engine and the size of the GPU only keep the weights as they are stored."""
        plan = hwcfg.plan_inference(
            _config(self.model, self.quantization),
            context=self.depth + 2,
            engine="vllm",
            gpu_memory_gib=1024,
            memory_bandwidth=DATA["bandwidths"][self.device] * 1e9,
        )
        assert plan.tokens_per_second
        return self.tokens_per_second / plan.tokens_per_second


LOGS = [VllmLog(*row) for row in DATA["vllm_logs"]]
RUNS = [Decoding(*row) for row in DATA["decoding"]]


def main() -> int:
    errors = [log.errors() for log in LOGS]
    for log, (weights, tokens) in zip(LOGS, errors, strict=True):
        job = f"{log.model}, {log.quantization or log.dtype}, {log.gpu_count} GPUs"
        print(f"{job:<40} weights {weights:+.1%}, max_tokens {tokens:+.1%}")
    shares = [run.share_of_ceiling() for run in RUNS]
    print(
        f"{len(shares)} rates reach {min(shares):.0%} to {max(shares):.0%} of their ceilings, and "
        f"{statistics.median(shares):.0%} at the median."
    )
    return 0 if max(shares) <= 1 and all(is_close(*pair) for pair in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
