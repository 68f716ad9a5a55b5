"""Chooses which of a node's GPUs an engine is tried on."""

from hwcfg._base.keyword_error import KeywordError
from hwcfg._plan.inference.devices import Devices
from hwcfg._plan.inference.outcome import Attempt
from hwcfg._plan.inference.request import Request
from hwcfg._plan.inference.with_transformers import TransformersAttempt
from hwcfg._plan.inference.with_vllm import VllmAttempt

_NEGLIGIBLE_BUDGET = 0.1  # as a share of the largest GPU's


def attempt(request: Request, devices: Devices) -> Attempt:
    choose = _with_vllm if request.engine == "vllm" else _with_transformers
    return choose(request, devices)


def _with_transformers(request: Request, devices: Devices) -> TransformersAttempt:
    """Where the GPUs differ, tries the roomiest alone, and then all but the nearly full."""
    usable = devices.usable
    roomiest = max(usable, key=lambda device: device.budget_bytes)
    if any(device.budget_bytes < 0.99 * roomiest.budget_bytes for device in usable):
        alone = TransformersAttempt(request, devices.only([roomiest])._replace(offload_bytes=None))
        if alone.fits:
            return alone
        least = _NEGLIGIBLE_BUDGET * roomiest.budget_bytes
        devices = devices.only(device for device in usable if device.budget_bytes >= least)
    return TransformersAttempt(request, devices)


def _with_vllm(request: Request, devices: Devices) -> VllmAttempt:
    """Unless their number is given, takes the fewest of the first GPUs that the model fits on."""
    if devices.is_count_given:
        return VllmAttempt(request, devices)
    tried = VllmAttempt(request, devices.only(devices.usable[:1]))
    for count in range(2, len(devices.usable) + 1):
        if tried.fits:
            break
        try:
            tried = VllmAttempt(request, devices.only(devices.usable[:count]))
        except KeywordError:  # The model cannot be split that many ways.
            continue
    return tried
