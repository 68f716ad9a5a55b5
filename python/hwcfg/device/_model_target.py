"""Converts the target of `load_model`, a device or a plan, into settings for transformers."""

import sys
import warnings
from typing import TYPE_CHECKING, Any

from hwcfg._base.errors import DeviceError
from hwcfg.device import _placement

if TYPE_CHECKING:
    from hwcfg._plan.inference.result import InferencePlan

_MOST_ABOVE_A_SIZE = 1.1  # A model called "7B" can have 7.6 billion parameters.


def as_plan(target: object) -> "InferencePlan | None":
    """Returns `target` if it is a plan, and None if it is a placement. Raises for anything else."""
    try:
        if isinstance(target, str) and target == "auto":
            raise DeviceError("there is no device 'auto'; plan_inference() chooses the devices")
        _placement.device_index(target)
    except TypeError:
        # No plan can exist before its module has been imported.
        plans = sys.modules.get("hwcfg._plan.inference.result")
        if plans and isinstance(target, plans.InferencePlan):
            plan: InferencePlan = target
            return plan
        raise TypeError(
            "target must be a device, such as 'cpu' or 'cuda:0', or the result of "
            f"plan_inference(), not {type(target).__name__}"
        ) from None
    return None


def torch_dtype(dtype: object) -> Any:
    import torch

    if not isinstance(dtype, str | torch.dtype):
        raise TypeError(
            f"dtype must be a torch.dtype, its name or None, not {type(dtype).__name__}"
        )
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point or found.itemsize < 2:
        raise ValueError(f"dtype must be bfloat16, float16, float32 or float64, not {dtype!r}")
    return found


def _check_torch_has(place: int | str) -> None:
    import torch

    device = torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise DeviceError(
            f"there is no {device} for torch {torch.__version__}, which sees {count} GPUs; "
            "`hwcfg check` says why a GPU cannot be used"
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise DeviceError(f"torch {torch.__version__} cannot use an Apple GPU (mps) here")


def _plan_keywords(plan: "InferencePlan", dtype: Any) -> dict[str, Any]:
    if plan.engine == "transformers" and not plan.fits:
        from hwcfg._plan.wording.reason import reasons_of

        verdict = [r.sentence() for r in reasons_of(plan) if r.kind in ("verdict", "remedy")]
        raise ValueError("\n  ".join(["the plan does not fit, so nothing was loaded", *verdict]))
    keywords = dict(plan.model_args())
    if dtype is not None and dtype != torch_dtype(keywords["dtype"]):
        raise ValueError(
            f"dtype is {dtype}, but the plan is for {keywords['dtype']}; "
            "give the dtype to plan_inference() instead"
        )
    return keywords


def keywords_for(target: object, dtype: object) -> dict[str, Any]:
    """Returns "dtype", "device_map" and a plan's other keywords. Checks that the devices exist."""
    import torch

    chosen = None if dtype is None or dtype == "auto" else torch_dtype(dtype)
    if plan := as_plan(target):
        keywords = _plan_keywords(plan, chosen)
    else:
        gpu = _placement.device_index(target)
        device_map = {"": "cpu" if gpu == _placement.CPU_INDEX else gpu}
        keywords = {"dtype": chosen or "auto", "device_map": device_map}
    for place in set(keywords["device_map"].values()):
        _check_torch_has(place)
    # Any device_map needs accelerate, and the CPU needs none.
    if keywords["device_map"] == {"": "cpu"} and torch.get_default_device().type == "cpu":
        keywords["device_map"] = None
    return keywords


def require_planned_model(plan: "InferencePlan", fields: dict[str, Any], name: str) -> None:
    """A plan from a size is for any model of about that size."""
    from hwcfg._model.language_model import describe_language_model

    own = describe_language_model(fields, "auto")
    parameters = own.description.parameters
    if plan.model_type is None:
        is_planned = parameters <= _MOST_ABOVE_A_SIZE * plan.parameters
    else:
        planned = plan.model_type, plan.parameters, plan.quant_method
        is_planned = (own.description.model_type, parameters, own.quant_method) == planned
    if not is_planned:
        raise ValueError(
            f"the plan is for another model, with {plan.parameters:,} parameters and "
            f"{plan.quant_method or 'no'} quantization, and {name} has {parameters:,} and "
            f"{own.quant_method or 'none'}; plan it by its own name"
        )


def generate_as_planned(plan: "InferencePlan", generation_config: Any, name: str) -> None:
    """Selects the dynamic cache, which changes no result. Beams would, so they stay."""
    generation_config.use_cache, generation_config.cache_implementation = True, None
    copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
    if copies > max(plan.max_concurrency, 1):
        raise ValueError(
            f"{name} generates {copies} sequences for each prompt by default, and the plan has "
            f"room for {plan.max_concurrency}; plan again with concurrency={copies}"
        )
    if copies > 1:
        warnings.warn(
            f"{name} generates {copies} sequences for each prompt by default, and each of them "
            "counts toward the plan's concurrency",
            stacklevel=3,
        )
