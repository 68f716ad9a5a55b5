"""Finds changes that would make an inference plan fit. Each is planned before it is offered."""

import bisect
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from hwcfg._base.keyword_error import KeywordError
from hwcfg._base.units import GIB
from hwcfg._cost.headroom import HOST_HEADROOM_PERCENT, capacity_for
from hwcfg._model.weight_formats import WeightFormat, read_weight_format
from hwcfg._plan.inference.attempts import attempt
from hwcfg._plan.inference.devices import Devices
from hwcfg._plan.inference.dtypes import choose_dtype
from hwcfg._plan.inference.outcome import Attempt, Outcome
from hwcfg._plan.inference.request import DEFAULT_GPU_MEMORY_UTILIZATION, Request
from hwcfg._plan.inference.with_transformers import TransformersAttempt
from hwcfg._plan.wording.reason import Spelling

_MOST_NODE_GPUS = 8
_SHORTEST_LENGTH, _SHORT_CONTEXT = 256, 2048
_HIGHEST_UTILIZATION_PERCENT = 95
_QUANTIZED_BITS = (8, 4)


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
    request: Request, devices: Devices, failed: Attempt, outcome: Outcome, spell: Spelling
) -> list[str]:
    """Returns each remedy in words, those that give up the least first."""
    remedies = [
        *_idle_gpus(request, devices),
        *_settings(request, devices, outcome.fields["max_concurrency"], spell),
        *_more_gpus(request, devices, spell),
        *_quantized(request, devices),
    ] or [*_several_changes(request, devices, spell)]
    if isinstance(failed, TransformersAttempt):
        remedies += _more_ram(devices, failed.host_bytes, outcome.fields["peak_bytes"], spell)
    return remedies


def ways_not_to_offload(request: Request, devices: Devices, spell: Spelling) -> list[str]:
    on_gpus = devices._replace(offload_bytes=None)
    return [*_quantized(request, on_gpus), *_more_gpus(request, on_gpus, spell)]


def _idle_gpus(request: Request, devices: Devices) -> Iterator[str]:
    """vLLM takes the first GPUs that it sees, even if they are in use."""
    idle = [device for device in devices.usable if not device.is_occupied]
    can_help = request.engine == "vllm" and not devices.is_count_given
    can_help = can_help and 0 < len(idle) < len(devices.usable)
    if can_help and _fits(request, devices.only(idle).renumbered()):
        names = ", ".join(device.name for device in idle)
        yield f"only the idle GPUs, {names} (hide the others with CUDA_VISIBLE_DEVICES)"


def _settings(
    request: Request, devices: Devices, max_concurrency: int, spell: Spelling
) -> Iterator[str]:
    def first(name: str, values: Iterable[Any], cost: str = "") -> Iterator[str]:
        for value in values:
            if _fits(request._replace(**{name: value}), devices):
                yield spell({name: value}) + (f" ({cost})" if cost else "")
                return

    def longest(name: str, lengths: list[Any]) -> Iterator[str]:
        """Tries the longest, and then searches by halves, since each may have to be traced."""

        def fits(length: Any) -> bool:
            return _fits(request._replace(**{name: length}), devices)

        is_first = not lengths or fits(lengths[0])
        index = 0 if is_first else bisect.bisect_left(lengths, True, lo=1, key=fits)
        yield from (spell({name: length}) for length in lengths[index : index + 1])

    if request.engine == "vllm":
        shares = (percent / 100 for percent in _utilization_percents(request, devices))
        yield from first("gpu_memory_utilization", shares)
        yield from first("kv_dtype", ["fp8"], "rounds the keys and values to 8 bits")
    else:
        if _fits(request._replace(engine="vllm", attn_implementation=None), devices):
            yield f"{spell({'engine': 'vllm'})} (needs vLLM, which reads a prompt in pieces)"
        yield from longest("prompt_len", _shorter(request.longest_prompt))
    yield from first("dtype", _half_dtypes(request, devices), "rounds the weights to 16 bits")
    yield from first("concurrency", [max_concurrency] if max_concurrency else [])
    contexts = _shorter(request.context)
    yield from longest("context", [n for n in contexts if n > (request.prompt_len or 0)])


def _utilization_percents(request: Request, devices: Devices) -> list[int]:
    """A lower share can help too, where vLLM would ask for more than is free."""
    given = round(100 * (request.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION))
    is_short = devices.machine.in_ram or any(device.is_occupied for device in devices.usable)
    lower = range(given - given % 10, 0, -10) if is_short else ()
    return [_HIGHEST_UTILIZATION_PERCENT, *lower]


def _half_dtypes(request: Request, devices: Devices) -> list[str]:
    """Returns a 16-bit type that the hardware has, if the request is in float32."""
    if choose_dtype(request, devices).value != "float32":
        return []
    return ["bfloat16" if devices.has_bf16 else "float16"]


def _more_gpus(request: Request, devices: Devices, spell: Spelling) -> Iterator[str]:
    """More GPUs are offered only if they make offloading needless."""
    if devices.machine.device != "cuda" or devices.machine.in_ram:
        return
    on_gpus = devices._replace(offload_bytes=None)
    for count in range(len(devices.usable) + 1, _MOST_NODE_GPUS + 1):
        if _fits(request, on_gpus.with_gpu_count(count)):
            yield f"{spell({'gpu_count': count})} (a node with that many GPUs like these)"
            return


def _quantized(request: Request, devices: Devices) -> Iterator[str]:
    if request.model.weight_format or devices.machine.device != "cuda":
        return
    for bits in _QUANTIZED_BITS:
        quantized, checkpoint = _as_quantized(request, bits)
        if _fits(quantized, devices):
            yield checkpoint
            return


def _as_quantized(request: Request, bits: int) -> tuple[Request, str]:
    weight_format = _gptq(bits)
    model = request.model._replace(weight_format=weight_format)
    checkpoint = f"a quantized checkpoint, such as one in {weight_format.name}"
    return request._replace(model=model), checkpoint


@functools.cache
def _gptq(bits: int) -> WeightFormat:
    return read_weight_format({"quant_method": "gptq", "bits": bits})


def _several_changes(request: Request, devices: Devices, spell: Spelling) -> Iterator[str]:
    """Where no one change is enough, this gives up one thing after another until it fits."""
    steps: list[dict[str, Any]] = [{"dtype": name} for name in _half_dtypes(request, devices)]
    if request.concurrency > 1:
        steps.append({"concurrency": 1})
    if request.context > _SHORT_CONTEXT:
        steps.append({"context": _SHORT_CONTEXT})
        if (request.prompt_len or 0) >= _SHORT_CONTEXT:
            steps[-1]["prompt_len"] = _SHORT_CONTEXT // 2
    changes: dict[str, Any] = {}
    for step in steps:
        changes |= step
        if _fits(request._replace(**changes), devices):
            yield spell(changes)
            return
    smallest, rest = request._replace(**changes), f", with {spell(changes)}" if changes else ""
    remedies = [*_more_gpus(smallest, devices, spell), *_quantized(smallest, devices)]
    if not (remedies or request.model.weight_format):
        smallest, checkpoint = _as_quantized(smallest, _QUANTIZED_BITS[-1])
        remedies = [f"{gpus} and {checkpoint}" for gpus in _more_gpus(smallest, devices, spell)]
    yield from (remedy + rest for remedy in remedies)


def _more_ram(
    devices: Devices, host_bytes: int | None, peak_bytes: int, spell: Spelling
) -> Iterator[str]:
    machine = devices.machine
    if machine.device != "cuda":
        needed = machine.capacity_for(peak_bytes) * machine.local_ranks
        cost = "a machine with that much RAM free"
    elif host_bytes:
        needed = capacity_for(host_bytes, HOST_HEADROOM_PERCENT)
        cost = "some layers then stay in that much free RAM, which is slow"
    else:
        return
    yield f"{spell({'ram_gib': -(-needed // GIB)})} ({cost})"
