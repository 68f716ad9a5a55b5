"""Finds changes that would make an inference plan fit. Each is planned before it is offered."""

from collections.abc import Iterable, Iterator
from typing import Any

from hwcfg._base.keyword_error import KeywordError
from hwcfg._base.units import GIB
from hwcfg._cost.headroom import FIXED_HEADROOM, HOST_HEADROOM_PERCENT
from hwcfg._model.weight_formats import read_weight_format
from hwcfg._plan.inference.devices import Devices
from hwcfg._plan.inference.outcome import Attempt
from hwcfg._plan.inference.request import DEFAULT_GPU_MEMORY_UTILIZATION, Request
from hwcfg._plan.inference.with_transformers import TransformersAttempt
from hwcfg._plan.inference.with_vllm import attempt_with_vllm
from hwcfg._plan.wording.reason import Spelling

_MOST_NODE_GPUS = 8
_SHORTEST_LENGTH = 256
_HIGHEST_UTILIZATION_PERCENT = 95
_QUANTIZED = ({"quant_method": "gptq", "bits": 8}, {"quant_method": "gptq", "bits": 4})


def attempt(request: Request, devices: Devices) -> Attempt:
    if request.engine == "vllm":
        return attempt_with_vllm(request, devices)
    return TransformersAttempt(request, devices)


def _fits(request: Request, devices: Devices) -> bool:
    try:
        return not request.exceeded_positions() and attempt(request, devices).fits
    except KeywordError:  # The engine would refuse the change.
        return False


def _shorter(length: int) -> list[int]:
    """Returns the powers of two below a length, longest first."""
    powers = (1 << bits for bits in reversed(range((length - 1).bit_length())))
    return [power for power in powers if power >= _SHORTEST_LENGTH]


def list_remedies(
    request: Request, devices: Devices, failed: Attempt, max_concurrency: int, spell: Spelling
) -> Iterator[str]:
    """Yields each remedy in words, those that give up the least first."""

    def first(name: str, values: Iterable[Any], cost: str = "") -> Iterator[str]:
        for value in values:
            if _fits(request._replace(**{name: value}), devices):
                yield spell({name: value}) + (f" ({cost})" if cost else "")
                return

    def longest(name: str, lengths: list[Any]) -> Iterator[str]:
        """Searches by halves, since each length may have to be traced."""
        low, high = 0, len(lengths)
        while low < high:
            middle = (low + high) // 2
            if _fits(request._replace(**{name: lengths[middle]}), devices):
                high = middle
            else:
                low = middle + 1
        if low < len(lengths):
            yield spell({name: lengths[low]})

    if request.engine == "vllm":
        given = round(100 * (request.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION))
        # A lower share can help too, if some of a GPU's memory is in use.
        percents = (_HIGHEST_UTILIZATION_PERCENT, *range(given - given % 10, 0, -10))
        is_busy = given > _HIGHEST_UTILIZATION_PERCENT or any(d.is_occupied for d in devices.usable)
        percents = percents if is_busy or devices.machine.in_ram else percents[:1]
        yield from first("gpu_memory_utilization", (percent / 100 for percent in percents))
        yield from first("kv_dtype", ["fp8"], "rounds the keys and values to 8 bits")
    else:
        if _fits(request._replace(engine="vllm", attn_implementation=None), devices):
            yield f"{spell({'engine': 'vllm'})} (needs vLLM, which reads a prompt in pieces)"
        yield from longest("prompt_len", _shorter(request.longest_prompt))
    yield from first("dtype", ("bfloat16", "float16"), "rounds the weights to 16 bits")
    yield from first("concurrency", [max_concurrency] if max_concurrency else [])
    contexts = _shorter(request.context)
    yield from longest("context", [n for n in contexts if n > (request.prompt_len or 0)])

    if devices.machine.device == "cuda" and not devices.machine.in_ram:
        # More GPUs are offered only if they make offloading needless.
        on_gpus = devices._replace(offload_bytes=None)
        counts = range(len(devices.usable) + 1, _MOST_NODE_GPUS + 1)
        if count := next((n for n in counts if _fits(request, on_gpus.with_gpu_count(n))), None):
            yield f"{spell({'gpu_count': count})} (a node with that many GPUs like these)"
    if not request.model.weight_format and devices.machine.device == "cuda":
        for weight_format in map(read_weight_format, _QUANTIZED):
            model = request.model._replace(weight_format=weight_format)
            if _fits(request._replace(model=model), devices):
                yield f"a quantized checkpoint, such as one in {weight_format.name}"
                break
    if isinstance(failed, TransformersAttempt):
        yield from _more_ram(devices, failed, spell)


def _more_ram(devices: Devices, failed: TransformersAttempt, spell: Spelling) -> Iterator[str]:
    if devices.machine.device != "cuda":
        needed = devices.machine.capacity_for(failed.outcome().fields["peak_bytes"])
        needed, cost = needed * devices.machine.local_ranks, "a machine with that much RAM free"
    elif failed.host_bytes:
        needed = (failed.host_bytes + FIXED_HEADROOM) * 100 // (100 - HOST_HEADROOM_PERCENT) + 1
        cost = "some layers then stay in that much free RAM, which is slow"
    else:
        return
    yield f"{spell({'ram_gib': -(-needed // GIB)})} ({cost})"
