"""plan_inference(), which is above the probes because it can measure the memory's bandwidth."""

import os
from typing import Literal

from hwcfg._base import no_fork
from hwcfg._model.kernel_rules import Attention, Device
from hwcfg._model.sources import Method
from hwcfg._plan.inference.planner import make_inference_plan
from hwcfg._plan.inference.request import Engine
from hwcfg._plan.inference.result import InferencePlan
from hwcfg._plan.wording.reason import as_keywords

__all__ = ["InferencePlan", "measure_bandwidth", "plan_inference"]


def plan_inference(
    model: object,
    *,
    context: int,
    concurrency: int = 1,
    engine: Engine = "transformers",
    prompt_len: int | None = None,
    dtype: object = None,
    kv_dtype: object = None,
    attn_implementation: Attention | None = None,
    gpu_memory_utilization: float | None = None,
    memory_bandwidth: float | Literal["measure"] | None = None,
    method: Method = "auto",
    device: Device | None = None,
    gpu: str | None = None,
    gpu_count: int | None = None,
    gpu_memory_gib: float | None = None,
    ram_gib: float | None = None,
    sysroot: str | os.PathLike[str] | None = None,
) -> InferencePlan:
    """Says whether a language model can generate text on this machine, and how to load it.

    On this machine it counts only the memory that is free, so plan before you load the model.

    Args:
        model: A Hugging Face config (a dict, a config.json, its folder, a name on the Hub or an
            object with `to_dict()`), a size such as "7B" or 7, or a transformers model.
        context: The most tokens in a sequence, with the prompt and the answer together.
        concurrency: Sequences at once: the batch of `generate()`, or vLLM's running requests.
        engine: "transformers", which puts whole layers on the GPUs and then in RAM, or "vllm",
            which splits every layer over the GPUs.
        prompt_len: The most tokens of a prompt. The default is all but one of `context`.
        dtype: "bfloat16", "float16" or "float32", or that `torch.dtype`. The default is the
            checkpoint's own where the hardware and the engine keep it.
        kv_dtype: The type of the cache. It is `dtype` unless it is "fp8", which only vLLM takes.
        attn_implementation: transformers' attention kernel, which the plan otherwise chooses.
        gpu_memory_utilization: The share of each GPU that vLLM takes. The default is 0.9.
        memory_bandwidth: Bytes a second for the ceiling on speed, in place of the card's rated
            bandwidth. For this machine's CPU, "measure" measures it, in under a second.
        method: "formula", "trace", or "auto" for a formula where the model has one.
        device: "cuda", "mps" or "cpu". The default is a GPU if there is one.
        gpu: A card to plan for in place of this node's, such as "H100" or "4xL40S".
        gpu_count: The GPUs that may be used, all of which vLLM then takes; 0 for none. The default
            is all of this node's, or under a launcher this rank's own.
        gpu_memory_gib: The memory of each GPU, for a card that `gpu` does not know.
        ram_gib: The node's RAM. A node that `gpu` describes offloads no layers without it.
        sysroot: A file from `hwcfg capture`, or a folder with proc/ and sys/, to plan for that
            machine.

    Returns:
        The plan, whether or not it fits.

    Raises:
        ValueError: A value is wrong, or two contradict each other. The context is past the model's
            positions, vLLM cannot split the model over that many GPUs, or the model's quantization
            or cache is of a kind that cannot be sized.
        TypeError: An argument has the wrong type.
        OSError: The model's config cannot be found or fetched.
        ImportError: The model needs the `trace` or the `hub` extra.
        DeviceError: As for plan().

    Example:
        >>> import hwcfg
        >>> plan = hwcfg.plan_inference("7B", context=4096, engine="vllm", gpu="H100")
        >>> plan.fits, plan.max_concurrency > 16
        (True, True)
    """
    return make_inference_plan(dict(locals()), as_keywords, measure_bandwidth)


def measure_bandwidth(size: int) -> tuple[float, bool]:
    with no_fork:
        from hwcfg._measure.suite import read_rate

    return read_rate(size)
