"""Turns plan_inference()'s keywords into an InferencePlan."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hwcfg._base.keyword_error import KeywordError
from hwcfg._base.units import binary_size, counted, decimal_size, figure
from hwcfg._plan.hardware.keywords import read_hardware
from hwcfg._plan.inference.attempts import attempt
from hwcfg._plan.inference.devices import Devices, find_devices
from hwcfg._plan.inference.outcome import Outcome
from hwcfg._plan.inference.remedies import list_remedies, ways_not_to_offload
from hwcfg._plan.inference.request import MEASURE, Request, read_bandwidth, read_request
from hwcfg._plan.inference.result import InferencePlan
from hwcfg._plan.wording.reason import Reason, Spelling, with_reasons

# It is given the bytes that a token reads, and returns the bytes a second that the CPUs read, and
# whether that measurement is in doubt.
Measure = Callable[[int], tuple[float, bool]]

_DOUBTFUL_RATE = (
    "the measurement of the bandwidth was disturbed, as by other work on the CPUs, so the ceiling "
    "may be too low; plan again on an idle machine"
)
_ENGINES = {
    "transformers": "give model_args() to from_pretrained, or this plan to load_model()",
    "vllm": "give vllm_args() to vllm.LLM",
}


def make_inference_plan(
    keywords: Mapping[str, Any], spell: Spelling, measure: Measure
) -> InferencePlan:
    bandwidth = read_bandwidth(keywords.get("memory_bandwidth"))
    devices = find_devices(read_hardware(keywords))
    machine = devices.machine
    if bandwidth == MEASURE and not _can_measure(devices):
        raise KeywordError(
            "{memory_bandwidth}='measure' is only for a plan on this machine's CPU; give the rate"
        )
    request = read_request(keywords)
    tried = attempt(request, devices)
    outcome = tried.outcome()
    warnings = []
    if isinstance(bandwidth, str):
        bandwidth, is_doubtful = measure(outcome.bytes_read[0][0])
        if is_doubtful:
            warnings.append(Reason("warning", "speed", "", _DOUBTFUL_RATE))
    if outcome.fields.get("host_bytes") and (ways := ways_not_to_offload(request, devices, spell)):
        text = f"no layer would be offloaded with {', or with '.join(ways)}"
        warnings.append(Reason("warning", "offloading", "", text))
    ceiling, speed = _ceiling(request, devices, outcome, bandwidth, spell)

    reasons = [
        *_about_the_request(request, devices),
        *outcome.reasons,
        *warnings,
        Reason("fact", "cache", "", _capacity(request, outcome)),
        Reason("fact", "speed", "", speed),
        *(Reason("assumption", "assumes", "", text) for text in _assumptions(devices)),
        Reason("verdict", "fits", str(tried.fits), outcome.verdict),
    ]
    if not tried.fits:
        remedies = list_remedies(request, devices, tried, outcome, spell)
        reasons += (Reason("remedy", "would fit", "", text) for text in remedies)
    return with_reasons(
        InferencePlan,
        reasons,
        **outcome.fields,
        fits=tried.fits,
        model_type=request.model.description.model_type,
        parameters=request.model.description.parameters,
        quant_method=request.model.quant_method,
        engine=request.engine,
        device=machine.device,
        context=request.context,
        concurrency=request.concurrency,
        prompt_len=request.longest_prompt,
        tokens_per_second=ceiling,
        described=machine.described,
    )


def _can_measure(devices: Devices) -> bool:
    return devices.machine.device == "cpu" and not devices.machine.described


def _about_the_request(request: Request, devices: Devices) -> Iterator[Reason]:
    model, weight_format, _ = request.model
    stored = f", stored as {weight_format.name}" if weight_format else ""
    yield Reason("model", "model", "", model.headline + stored)
    if not model.config:
        text = (
            "a size does not say whether keys are grouped, so they are assumed not to be; most "
            "recent models' caches are 4 to 8 times smaller, so give the model's name or config"
        )
        yield Reason("warning", "cache", "", text)
    yield Reason("choice", "engine", request.engine, _ENGINES[request.engine])
    yield Reason("choice", "device", devices.machine.device, _describe_devices(devices))
    yield Reason("choice", "context", str(request.context), "a prompt and its answer together")
    yield Reason("choice", "concurrency", str(request.concurrency), "sequences at once")


def _describe_devices(devices: Devices) -> str:
    machine = devices.machine
    if machine.gpus.source != "detected" or not devices.cards:
        return machine.choices["device"].reason
    return ", ".join(dict.fromkeys(card.name or card.arch or "a GPU" for card in devices.cards))


def _capacity(request: Request, outcome: Outcome) -> str:
    fields = outcome.fields
    where = f"on {fields['fullest_device']}"
    return (
        f"it takes {binary_size(fields['kv_bytes'])} {where} at the full context; there is "
        f"room for {counted(fields['max_tokens'], 'token')}, and for "
        f"{counted(fields['max_concurrency'], 'sequence')} of {request.context:,} at once"
    )


def _ceiling(
    request: Request, devices: Devices, outcome: Outcome, given: float | None, spell: Spelling
) -> tuple[float | None, str]:
    """Returns the most tokens a second that one sequence can get, and that in words."""
    if not outcome.bytes_read:
        return None, "there is no ceiling to give, because copying the offloaded layers decides it"
    reads = [(size, given or rated or 0.0) for size, rated in outcome.bytes_read]
    if not all(rate for _, rate in reads):
        advice = spell({"memory_bandwidth": MEASURE})
        if not _can_measure(devices):
            advice = f"it in bytes a second, as in {spell({'memory_bandwidth': 400})}e9"
        return None, f"the memory's bandwidth is not known; for a ceiling, give {advice}"
    size, seconds = sum(size for size, _ in reads), sum(size / rate for size, rate in reads)
    return 1 / seconds, (
        f"the ceiling for one sequence is {figure(1 / seconds)} tokens a second after a prompt of "
        f"{request.longest_prompt:,}, since a token then reads {decimal_size(size)} at "
        f"{decimal_size(size / seconds)}/s; real engines stay well below it"
    )


def _assumptions(devices: Devices) -> Iterator[str]:
    machine = devices.machine
    if machine.gpus.source == "sized":
        yield "the GPUs are recent ones, with native bfloat16 and FP8"
    memory = "RAM" if machine.in_ram else "GPUs"
    yield f"no other job {'is using' if machine.described else 'takes more of'} the {memory}"
