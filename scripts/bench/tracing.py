"""Times traced plans in a fresh process, and one traced estimate against torch's MemTracker."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from bench._fresh import result_of
from bench.harness import Row, at_least
from bench.planning import LLAMA_8B

TARGET_SECONDS, TARGET_BYTES = 10, 1e9
TARGET_SPEEDUP = 10
DEEPSEEK_671B = {"model_type": "deepseek_v3"}  # transformers' defaults are that model's
# Each job has a config, plan()'s keywords, and whether the model is expected to fit.
JOBS: dict[str, tuple[dict[str, Any], dict[str, Any], bool]] = {
    "8B on 8 H100s": (LLAMA_8B, {"gpu": "H100", "gpu_count": 8}, True),
    "8B on one H100, with remedies": (LLAMA_8B, {"gpu": "H100", "gpu_count": 1}, False),
    "671B on 256 B200s": (DEEPSEEK_671B, {"gpu": "B200", "gpu_count": 8, "world_size": 256}, True),
    "671B on 8 H100s, with remedies": (DEEPSEEK_671B, {"gpu": "H100", "gpu_count": 8}, False),
}
# The time includes the imports that transformers defers until a model is built. With a GPU build
# of torch, it also includes the time of the fork that traces.
PLAN_PROGRAM = """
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
# Both tools build the model and find the peak of one training step with AdamW, after a run on a
# single layer that does their imports. MemTracker needs the optimizer's states to exist, and gets
# them from a first optimizer step that it does not watch.
MEM_TRACKER_PROGRAM = """
import time, torch, transformers, hwcfg
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from hwcfg._model.tracing import traced_model

traced_model._would_start_cuda = lambda: False  # so that this process's CPU time covers the trace

def with_hwcfg(config):
    return hwcfg.estimate_memory(
        config, method="trace", seq_len=4096, micro_batch=1, precision="bf16-true",
        attention_mask=False,
    ).peak_bytes

def with_mem_tracker(config):
    config = transformers.AutoConfig.for_model(**config, use_cache=False)
    with FakeTensorMode():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter)
        optimizer.step()
        tokens = torch.zeros(1, 4096, dtype=torch.long)
        tracker = MemTracker()
        tracker.track_external(model, optimizer, tokens)
        with tracker:
            model(input_ids=tokens, labels=tokens).loss.backward()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]

result = []
for tool in (with_hwcfg, with_mem_tracker):
    tool({config!r} | dict(num_hidden_layers=1))
    start = time.process_time()
    peak = tool({config!r})
    result.append((time.process_time() - start, peak))
"""


def mem_tracker_row() -> Row:
    ours, theirs = result_of(MEM_TRACKER_PROGRAM.format(config=LLAMA_8B))
    ours_text, theirs_text = (
        f"{seconds:.2f} s of CPU, finds {peak / 2**30:.1f} GiB" for seconds, peak in (ours, theirs)
    )
    measure = "Traced estimate_memory(): 8B, 4,096 tokens"
    speedup = theirs[0] / ours[0]
    return at_least(measure, ours_text, f"MemTracker {theirs_text}", speedup, TARGET_SPEEDUP)


def rows() -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        yield Row("Traced plan()", "", "", "needs the 'trace' extra", "", None)
        return
    for name, (config, job, expected) in JOBS.items():
        fits, seconds, peak = result_of(PLAN_PROGRAM.format(config=config, job=job))
        assert fits == expected, f"{name} should have fits={expected}"
        yield Row(
            f"Traced plan(): {name}",
            f"{seconds:.1f} s of CPU, {peak / 1e6:.0f} MB",
            "",
            "",
            f"at most {TARGET_SECONDS} s, under {TARGET_BYTES / 1e9:g} GB",
            seconds <= TARGET_SECONDS and peak < TARGET_BYTES,
        )
    yield mem_tracker_row()
