"""What transformers does with a quantized checkpoint: it keeps it, expands it or cannot run it."""

from hwcfg._base import no_fork
from hwcfg._base.keyword_error import KeywordError
from hwcfg._cost.inference.weights import ModelWeights
from hwcfg._gpu.software import find_module
from hwcfg._model.quantization_config import quantization_settings
from hwcfg._plan.inference.devices import Devices
from hwcfg._plan.inference.request import Request

# For these, transformers replaces only Linear modules, which a stack of experts is not.
_WITHOUT_EXPERTS = ("awq", "fbgemm_fp8", "gptq")


def why_expanded(request: Request, devices: Devices) -> str | None:
    """Returns why transformers would convert the quantized weights to the dtype, if it would."""
    method = request.model.quant_method
    if method == "compressed-tensors":
        return "transformers expands this format in its first forward pass; vLLM does not"
    if method not in ("fp8", "mxfp4"):
        return None
    if quantization_settings(request.model.description.config).get("dequantize"):
        return "the config's 'dequantize' asks for that"
    if method == "fp8" and not devices.has_capability((8, 9)):
        return "transformers expands FP8 except on GPUs of compute capability 8.9 or later"
    if method == "mxfp4" and not devices.has_capability((7, 5)):
        return "transformers expands MXFP4 except on GPUs of compute capability 7.5 or later"
    if method == "mxfp4" and not devices.machine.described:
        with no_fork:
            if not (find_module("triton") and find_module("kernels")):
                return "transformers expands MXFP4 unless triton and kernels are installed"
    return None


def require_runs(request: Request, devices: Devices, weights: ModelWeights) -> None:
    method, model_type = request.model.quant_method, weights.model.model_type or ""
    if method == "fbgemm_fp8" and not devices.has_capability((9, 0)):
        raise KeywordError(
            "transformers runs fbgemm_fp8 weights only on GPUs of compute capability 9.0 or later"
        )
    if method not in _WITHOUT_EXPERTS or (method == "fbgemm_fp8" and "llama4" in model_type):
        return
    if any(w.encoding and w.parameter.role == "experts" for w in weights.in_layers):
        raise KeywordError(
            "experts in {method} cannot be planned for transformers, which has modules for that "
            "format only in place of a Linear; use {engine}='vllm'",
            method=method,
        )
