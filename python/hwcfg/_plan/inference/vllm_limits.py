"""What makes vLLM refuse to start, whatever the memory: the GPUs, the types and the split.

The rules are those of releases 0.19 and 0.36.
"""

from collections.abc import Mapping
from typing import Any

from hwcfg._base.keyword_error import KeywordError
from hwcfg._cost.inference.weights import ModelWeights
from hwcfg._cost.library_versions import release_name
from hwcfg._model.positions import language_config
from hwcfg._model.quantization_config import quantization_settings
from hwcfg._plan.inference.devices import Devices
from hwcfg._plan.inference.request import Request

_LAST_READ_RELEASE = (0, 36)
_OLDEST_CAPABILITY = (7, 5)
_OLDEST_CAPABILITY_BY_METHOD = {"mxfp4": (8, 0), "fbgemm_fp8": (8, 0)}
# These models' attention runs in Triton's kernels, which have FP8 only from Ada on.
_TRITON_ATTENTION = ("gpt_oss", "gemma4")
_REMOVED_MODEL_TYPES = (
    *("aya_vision", "bamba", "chameleon", "dbrx", "dots1", "falcon_mamba", "fuyu", "jamba"),
    *("mamba", "mpt", "persimmon"),
)
_VOCABULARY_MULTIPLE = 64
_ROW_PARALLEL = ("o_proj", "down_proj")  # The GPUs divide the inputs of these.
# The experts of these formats may have their groups of weights cut, down to this size.
_REGROUPED_METHODS, _SMALLEST_GROUP = ("awq", "fp8", "gptq"), 32
_RECURRENT_HEAD_KEYS = (
    *("mamba_n_heads", "mamba_num_heads", "mamba_n_groups", "n_groups"),
    *("linear_num_key_heads", "linear_num_value_heads"),
)


def require_gpus(devices: Devices) -> None:
    if devices.machine.device != "cuda":
        raise KeywordError(
            "{engine}='vllm' is planned only for NVIDIA's and AMD's GPUs; name one with {gpu}"
        )
    if devices.renumbered().usable != devices.usable:
        raise KeywordError(
            "vLLM takes the first GPUs that it sees, and this process's are {names}; set "
            "CUDA_VISIBLE_DEVICES so that it sees only those",
            names=", ".join(device.name for device in devices.usable),
        )
    _require_capability(devices, _OLDEST_CAPABILITY, "to run at all")


def _require_capability(devices: Devices, least: tuple[int, int], purpose: str) -> None:
    if not devices.has_capability(least):
        raise KeywordError(
            "vLLM needs GPUs of compute capability {least} or later {purpose}",
            least=".".join(map(str, least)),
            purpose=purpose,
        )


def require_runs(
    request: Request, devices: Devices, weights: ModelWeights, dtype: str, kv_dtype: str
) -> None:
    """Raises KeywordError if any release of vLLM would refuse, or hwcfg cannot size its cache."""
    model, weight_format, _ = request.model
    method, is_latent = request.model.quant_method or "", weights.stack.latent_width
    if any(cache.compresses for cache in weights.caches):
        raise KeywordError(
            "vLLM's cache cannot be sized for {kind}, which compresses groups of tokens",
            kind=model.model_type,
        )
    if weight_format and (least := _OLDEST_CAPABILITY_BY_METHOD.get(method)):
        _require_capability(devices, least, f"for {weight_format.name} weights")
    if kv_dtype == "fp8":
        in_triton = is_latent or (model.model_type or "").startswith(_TRITON_ATTENTION)
        _require_capability(devices, (8, 9) if in_triton else (8, 0), "for this cache in fp8")
    is_refused = dtype == "float32" and method in ("awq", "fbgemm_fp8", "fp8", "gptq")
    if is_refused or (method == "mxfp4" and dtype != "bfloat16"):
        raise KeywordError("vLLM cannot run {method} weights in {name}", method=method, name=dtype)
    if dtype == "float32" and is_latent:
        raise KeywordError("vLLM cannot run latent attention in float32")
    if cause := _why_indivisible(weights, len(devices.usable), method):
        raise KeywordError(
            "vLLM cannot split this model with {gpu_count}={gpus}: that many GPUs {cause}",
            gpus=len(devices.usable),
            cause=cause,
        )


def _why_indivisible(weights: ModelWeights, gpus: int, method: str) -> str | None:
    """The dimensions of a model that is only a size are made up, so they decide nothing."""
    stack, config = weights.stack, weights.model.config
    if gpus == 1 or not config:
        return None
    if method == "bitsandbytes":
        return "cannot share bitsandbytes' weights"
    if (stack.attention_heads or 0) % gpus:
        return f"do not divide the model's {stack.attention_heads} attention heads"
    for heads in (cache.key_heads for cache in weights.caches):
        if heads % gpus and gpus % heads:
            return f"neither divide the model's {heads} key heads, nor are a multiple of them"
    text_config = language_config(config)
    for key in _RECURRENT_HEAD_KEYS:
        if isinstance(count := text_config.get(key), int) and count > 1 and count % gpus:
            return f"do not divide the model's {key} of {count}"
    vocabulary = weights.model.vocabulary
    if (vocabulary + -vocabulary % _VOCABULARY_MULTIPLE) % gpus:
        return f"do not divide the model's vocabulary of {vocabulary}"
    for parameter, _, encoding in weights.in_layers:
        group = (encoding and encoding.group) or 1
        if parameter.role == "experts":
            is_divided = parameter.shape[1] == stack.hidden_size and method != "mxfp4"
            group = min(group, _SMALLEST_GROUP) if method in _REGROUPED_METHODS else group
        else:
            is_divided = parameter.role == "linear" and parameter.module.endswith(_ROW_PARALLEL)
        if is_divided and parameter.shape[-1] % (group * gpus):
            units = f" into whole groups of {group} quantized weights" if group > 1 else ""
            return f"do not divide the {parameter.shape[-1]} inputs of {parameter.module}{units}"
    return None


def warning_about_release(request: Request, devices: Devices) -> str | None:
    """Returns a warning if only older releases run the model, or raises if a newer is installed."""
    model = request.model.description
    if model.model_type in _REMOVED_MODEL_TYPES:
        dropped: str | None = f"models of the type {model.model_type}"
    else:
        dropped = _dropped_format(request.model.quant_method, quantization_settings(model.config))
    if not dropped:
        return None
    text = f"{release_name('vLLM', _LAST_READ_RELEASE)} no longer runs {dropped}, as 0.19 did"
    if not devices.machine.described and devices.machine.versions["vllm"] >= _LAST_READ_RELEASE:
        raise KeywordError("{text}", text=text)
    return text


def _dropped_format(method: str | None, settings: Mapping[str, Any]) -> str | None:
    """`settings` have been read as a WeightFormat, so they are well formed."""
    if method == "gptq":
        if settings.get("desc_act") and settings.get("group_size") != -1:
            return "GPTQ with desc_act"
        if settings.get("sym") is False or settings.get("bits", 4) not in (4, 8):
            return "GPTQ that is not symmetric with 4 or 8 bits"
    if method == "compressed-tensors":
        for group in (settings.get("config_groups") or {}).values():
            if ((group or {}).get("weights") or {}).get("actorder") in ("group", True):
                return "compressed-tensors with actorder 'group'"
    return None
