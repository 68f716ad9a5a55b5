"""Chooses the types of the weights and the cache."""

from hwcfg._base.keyword_error import KeywordError
from hwcfg._plan.choice import AS_GIVEN, Choice, as_given
from hwcfg._plan.inference.devices import Devices
from hwcfg._plan.inference.request import DTYPES, Request

_VLLM_REFUSES_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")


def choose_dtype(request: Request, devices: Devices) -> Choice:
    model, is_vllm = request.model.description, request.engine == "vllm"
    has_bf16 = devices.has_bf16
    no_float16 = model.overflows_float16 and f"float16 overflows for {model.overflows_float16}"
    if is_vllm and model.model_type in _VLLM_REFUSES_FLOAT16:
        no_float16 = "vLLM refuses float16 for this model"
    if request.dtype == "bfloat16" and not has_bf16:
        if is_vllm:
            raise KeywordError("{dtype}='bfloat16' needs GPUs that have it, or vLLM will not start")
        return Choice(request.dtype, f"{AS_GIVEN}, though a GPU lacks native bfloat16")
    if request.dtype == "float16" and no_float16:
        raise KeywordError("{dtype}='float16' contradicts the model: {cause}", cause=no_float16)
    if request.dtype:
        return as_given(request.dtype)

    stored = model.loaded_dtype or model.stored_dtype
    is_kept = {"bfloat16": has_bf16, "float16": not no_float16, "float32": not is_vllm}
    is_kept["float16"] &= not (is_vllm and request.model.quant_method == "mxfp4")
    if stored in DTYPES and is_kept[stored]:
        return Choice(stored, "the checkpoint's own")
    cause = f"the checkpoint is {stored}" if stored in DTYPES else "the config does not give one"
    if devices.machine.device == "cpu":
        return Choice("float32", f"{cause}, and most CPUs only emulate 16-bit arithmetic")
    if has_bf16:
        return Choice("bfloat16", f"{cause}, and the hardware has bfloat16")
    if no_float16:
        return Choice("float32", f"a GPU lacks native bfloat16, and {no_float16}")
    return Choice("float16", f"{cause}, and a GPU lacks native bfloat16")


def choose_kv_dtype(request: Request, dtype: str) -> Choice:
    given, weight_format = request.kv_dtype, request.model.weight_format
    if request.engine == "vllm" and given == "fp8":
        return as_given(given)
    if given not in (None, dtype):
        cause = "vLLM keeps its cache in the model's type, {own}, or in fp8"
        if request.engine == "transformers":
            cause = "transformers keeps its cache in the model's type, {own}; vLLM also has fp8"
        raise KeywordError(
            "{kv_dtype}={given!r} cannot be planned: " + cause, given=given, own=dtype
        )
    if request.engine == "vllm" and weight_format and weight_format.has_fp8_cache and not given:
        return Choice("fp8", "the checkpoint's quantization_config asks for it")
    return as_given(given) if given else Choice(dtype, "the same as the weights'")
