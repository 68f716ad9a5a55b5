"""What a traced plan costs a fresh process, its search and remedies included."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from bench._fresh import result_of
from bench.harness import Row
from bench.planning import LLAMA_8B

TARGET_SECONDS, TARGET_BYTES = 10, 1e9
DEEPSEEK_671B = {"model_type": "deepseek_v3"}  # transformers' defaults are that model's
JOBS: dict[str, tuple[dict[str, Any], dict[str, Any], bool]] = {
    "8B on 8 H100s": (LLAMA_8B, {"gpu": "H100", "gpu_count": 8}, True),
    "8B on one H100, with remedies": (LLAMA_8B, {"gpu": "H100", "gpu_count": 1}, False),
    "671B on 256 B200s": (DEEPSEEK_671B, {"gpu": "B200", "gpu_count": 8, "world_size": 256}, True),
    "671B on 8 H100s, with remedies": (DEEPSEEK_671B, {"gpu": "H100", "gpu_count": 8}, False),
}
# The time includes the imports that transformers puts off until a model is built. With a GPU build
# of torch, it is that of the fork which traces.
PROGRAM = """
import resource, torch, transformers, hwcfg
from hwcfg._model.tracing import worker

def usage():
    return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]

def seconds():
    return sum(part.ru_utime + part.ru_stime for part in usage())

start = seconds()
plan = hwcfg.plan({config!r}, method="trace", seq_len=4096, global_batch=4096, **{job!r})
worker.stop()
# This process's ru_maxrss starts from that of the one that launched it.
own = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
result = plan.fits, seconds() - start, 1024 * max(own, usage()[1].ru_maxrss)
"""


def rows() -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        yield Row("Traced plan()", "", "", "needs the 'trace' extra", "", None)
        return
    for name, (config, job, expected) in JOBS.items():
        fits, seconds, peak = result_of(PROGRAM.format(config=config, job=job))
        assert fits == expected, f"{name} is no longer the case that it names"
        yield Row(
            f"Traced plan(): {name}",
            f"{seconds:.1f} s of CPU, {peak / 1e6:.0f} MB",
            "",
            "",
            f"at most {TARGET_SECONDS} s, under {TARGET_BYTES / 1e9:g} GB",
            seconds <= TARGET_SECONDS and peak < TARGET_BYTES,
        )
