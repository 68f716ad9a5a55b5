"""The InferencePlan that plan_inference() returns."""

import warnings
from typing import TYPE_CHECKING, Any

from hwcfg._base import Record, no_fork
from hwcfg._model.kernel_rules import Attention, Device
from hwcfg._plan.inference.request import Dtype, Engine, KvDtype
from hwcfg._plan.wording.reason import PRINTED_WIDTH, reasons_of

if TYPE_CHECKING:
    from hwcfg._plan.wording.page import Page


class InferencePlan(Record):
    """How a model generates text on a machine. `print(plan)` shows it, with its reasons.

    Attributes:
        fits: Whether every device has room for `concurrency` sequences of `context` tokens.
        model_type: transformers' name for the model's family, or None if it is only a size.
        parameters: The number of the model's parameters.
        engine, context, concurrency: As plan_inference() was given them.
        prompt_len: The most tokens of a prompt.
        device: "cuda" (AMD's GPUs too), "mps" or "cpu".
        gpu_count: The GPUs that it uses.
        dtype_name: The type of the activations and of the weights that are not quantized.
        kv_dtype_name: The type of the cache.
        quant_method: That of the checkpoint's `quantization_config`, or None.
        fullest_device: The device that uses the largest share of its budget, such as "cuda:0". The
            sizes below are all for that one.
        weights_bytes: The weights that it holds.
        kv_bytes: Its part of the cache, when every sequence has reached `context`.
        peak_bytes: The most that it holds at once.
        peak_moment: When that is: "loading", "prompt", "decoding", or for vLLM "serving".
        breakdown: `peak_bytes` by category.
        budget_bytes: The most that it may hold.
        max_tokens: The tokens that the cache has room for, in sequences of `context` tokens.
        max_concurrency: The most such sequences that can run at once, with the model placed as it
            is in this plan.
        tokens_per_second: A ceiling for one sequence after a prompt of `prompt_len`: the memory's
            bandwidth over the bytes that a token reads. It is None if the bandwidth is not known,
            or if layers are offloaded.
        reasons: A line for each choice, warning and assumption, and if the plan does not fit,
            what would.
        described: Whether the plan is for a machine that was described or captured, and not for
            this one.
        layer_devices: For transformers, the device that holds each layer, such as "cuda:0" or
            "cpu". DeviceDispatcher takes it.
        device_map: The same by the names of modules, as `model_args()` gives it. It is None if
            there are several devices and those names are not known.
        host_bytes: The RAM that the layers need which the GPUs have no room for, or None.
        attn_implementation: For transformers, its name for the attention kernel.
        gpu_memory_utilization, max_num_seqs, max_num_batched_tokens: For vLLM, its settings.

    Example:
        >>> import hwcfg
        >>> plan = hwcfg.plan_inference("30B", context=2048, gpu="2xL40S")
        >>> plan.fits, plan.layer_devices[0], plan.layer_devices[-1]
        (True, 'cuda:0', 'cuda:1')
    """

    __module__ = "hwcfg"

    fits: bool
    model_type: str | None
    parameters: int
    engine: Engine
    context: int
    concurrency: int
    prompt_len: int
    device: Device
    gpu_count: int
    dtype_name: Dtype
    kv_dtype_name: KvDtype
    quant_method: str | None
    fullest_device: str
    weights_bytes: int
    kv_bytes: int
    peak_bytes: int
    peak_moment: str
    breakdown: dict[str, int]
    budget_bytes: int
    max_tokens: int
    max_concurrency: int
    tokens_per_second: float | None
    reasons: tuple[str, ...]
    described: bool
    layer_devices: tuple[str, ...] | None = None
    device_map: dict[str, int | str] | None = None
    host_bytes: int | None = None
    attn_implementation: Attention | None = None
    gpu_memory_utilization: float | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None

    def model_args(self) -> dict[str, Any]:
        """Keywords for `from_pretrained`: the type, the attention kernel and the device map.

        The map is for the class that the config's `architectures` names. For a multimodal model,
        `AutoModelForCausalLM` may build another. It warns if the plan does not fit.

        Raises:
            ValueError: The plan is for vLLM, or it has several devices and was made from a size or
                from a part of a model, whose modules have no known names.
        """
        self._require_engine("transformers", "vllm_args()")
        if self.device_map is None:
            raise ValueError(
                "the names of this model's modules are not known, so there is no device map; plan "
                "the whole model from its name or its config"
            )
        return {
            "dtype": self.dtype_name,
            "attn_implementation": self.attn_implementation,
            "device_map": dict(self.device_map),
        }

    def vllm_args(self) -> dict[str, Any]:
        """Keywords for `vllm.LLM`, which are also the flags of `vllm serve`.

        It warns if the plan does not fit.

        Raises:
            ValueError: The plan is for transformers.
        """
        self._require_engine("vllm", "model_args()")
        return vllm_arguments(vars(self))

    def _require_engine(self, engine: Engine, other_method: str) -> None:
        if self.engine != engine:
            raise ValueError(
                f"this plan is for {self.engine}, so use {other_method}, or plan again with "
                f"engine={engine!r}"
            )
        if not self.fits:
            warnings.warn("this plan does not fit; see its reasons", RuntimeWarning, stacklevel=3)

    def __str__(self) -> str:
        return page_of(self).text(PRINTED_WIDTH)

    def _repr_html_(self) -> str:
        return page_of(self).html()


def vllm_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    """Takes the fields of a plan for vLLM."""
    is_deprecated = fields["quant_method"] == "fbgemm_fp8"
    return {
        "tensor_parallel_size": fields["gpu_count"],
        "max_model_len": fields["context"],
        "dtype": fields["dtype_name"],
        "kv_cache_dtype": "fp8" if fields["kv_dtype_name"] == "fp8" else "auto",
        "gpu_memory_utilization": fields["gpu_memory_utilization"],
        "max_num_seqs": fields["max_num_seqs"],
        "max_num_batched_tokens": fields["max_num_batched_tokens"],
        **({"allow_deprecated_quantization": True} if is_deprecated else {}),
    }


def page_of(plan: InferencePlan) -> "Page":
    with no_fork:
        from hwcfg._plan.wording.page import Page

    where = "each GPU" if plan.engine == "vllm" else plan.fullest_device
    peak = plan.peak_moment, plan.breakdown, plan.peak_bytes
    return Page(reasons_of(plan), f"on {where}", *peak, plan.budget_bytes, plan.fits)
