"""Plans for vLLM, which splits every layer over the GPUs and gives the rest to its cache."""

from collections.abc import Iterator

from hwcfg._base.keyword_error import KeywordError
from hwcfg._base.units import format_gib
from hwcfg._cost.inference.vllm import Scheduler, VllmMemory, default_scheduler
from hwcfg._cost.inference.weights import ModelWeights, weights_of
from hwcfg._plan.choice import Choice, as_given
from hwcfg._plan.inference.devices import Devices
from hwcfg._plan.inference.dtypes import choose_dtype, choose_kv_dtype, has_capability
from hwcfg._plan.inference.outcome import Outcome
from hwcfg._plan.inference.request import DEFAULT_GPU_MEMORY_UTILIZATION, ITEMSIZES, Request
from hwcfg._plan.inference.result import vllm_arguments
from hwcfg._plan.wording.reason import Reason, listed_choices

_OLDEST_CAPABILITY = (7, 5)
_OLDEST_CAPABILITY_BY_METHOD = {"mxfp4": (8, 0), "fp8": (8, 0), "fbgemm_fp8": (8, 0)}
_LEAST_CONTEXT_BYTES = 256 << 20  # A CUDA context takes this, or a hundredth of a large card.
_LEAST_TOKENS_WITH_IMAGES = 8192  # vLLM refuses a batch that is too small for one image.
_ROW_PARALLEL = ("o_proj", "down_proj")  # The GPUs divide the inputs of these.


def _require_supported(request: Request, devices: Devices) -> None:
    if devices.machine.device != "cuda":
        raise KeywordError(
            "{engine}='vllm' is planned only for NVIDIA's and AMD's GPUs; name one with {gpu}"
        )
    weight_format = request.model.weight_format
    least = _OLDEST_CAPABILITY_BY_METHOD.get(weight_format.method if weight_format else "")
    if not has_capability(devices, least or _OLDEST_CAPABILITY):
        raise KeywordError(
            "vLLM needs GPUs of compute capability {major}.{minor} or later{why}",
            major=(least or _OLDEST_CAPABILITY)[0],
            minor=(least or _OLDEST_CAPABILITY)[1],
            why=f" for {weight_format.name} weights" if least and weight_format else "",
        )


def _why_indivisible(weights: ModelWeights, gpus: int, *, pads_experts: bool) -> str | None:
    """Returns what stops tensor parallelism from splitting the model over so many GPUs."""
    stack = weights.stack
    if gpus == 1 or stack.attention_heads is None:
        return None
    if stack.attention_heads % gpus:
        return f"do not divide the model's {stack.attention_heads} attention heads"
    for heads in (cache.key_heads for cache in weights.caches):
        if heads % gpus and gpus % heads:
            return f"neither divide the model's {heads} key heads, nor are a multiple of them"
    for parameter, _, encoding in (weight for kind in weights.kinds for weight in kind):
        is_down = parameter.role == "experts" and parameter.shape[1] == stack.hidden_size
        if parameter.role == "linear" and parameter.module.endswith(_ROW_PARALLEL):
            is_down = True
        group = (encoding and encoding.group) or 1
        if is_down and not pads_experts and parameter.shape[-1] % (group * gpus):
            units = f" into whole groups of {group} quantized weights" if group > 1 else ""
            return f"do not divide the {parameter.shape[-1]} inputs of {parameter.module}{units}"
    return None


class VllmAttempt:
    """Uses all of `devices`. Raises KeywordError if vLLM would refuse to run the model on them."""

    def __init__(self, request: Request, devices: Devices) -> None:
        _require_supported(request, devices)
        self._request, self._devices, gpus = request, devices, len(devices.usable)
        dtype = choose_dtype(request, devices)
        kv_dtype = choose_kv_dtype(request, devices, dtype.value)
        self._choices = {"dtype": dtype, "kv_dtype": kv_dtype}
        model, weight_format, positions = request.model
        weights = weights_of(request.model, ITEMSIZES[dtype.value])
        if any(cache.compresses for cache in weights.caches):
            raise KeywordError(
                "vLLM's cache cannot be sized for {kind}, which compresses groups of tokens",
                kind=model.model_type,
            )
        pads = bool(weight_format and weight_format.method == "mxfp4")
        if cause := _why_indivisible(weights, gpus, pads_experts=pads):
            raise KeywordError(
                "vLLM cannot split this model with {gpu_count}={gpus}: that many GPUs {cause}",
                gpus=gpus,
                cause=cause,
            )
        rotary_positions = 0 if model.max_positions else positions.scaled or request.context
        self._memory = memory = VllmMemory(
            weights,
            gpus,
            kv_itemsize=ITEMSIZES[kv_dtype.value],
            rotary_positions=rotary_positions,
            pads_experts=pads,
        )

        # Every GPU gets as many blocks as the smallest has room for.
        self._device = device = min(devices.usable, key=lambda on: on.card.total_bytes or 0)  # type: ignore[union-attr]
        assert device.card
        self._utilization = request.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
        self._total = device.card.total_bytes or device.capacity_bytes
        self._budget = int(self._total * self._utilization)
        sequences, tokens = default_scheduler(device.card.name or "", self._total)
        sequences = max(sequences, request.concurrency)
        least_tokens = _LEAST_TOKENS_WITH_IMAGES if weights.stack.towers else 0
        scheduler = Scheduler(sequences, max(tokens, sequences, memory.block_tokens, least_tokens))
        self._activations = memory.activation_bytes(scheduler)
        self._fixed = memory.weight_bytes + self._activations + memory.overhead_bytes
        # One block is set aside to stand for "no block".
        self._blocks = max((self._budget - self._fixed) // memory.block_bytes - 1, 0)
        if memory.has_state:  # vLLM refuses to start with more sequences than it has states for.
            sequences = max(min(sequences, self._blocks), request.concurrency)
        self._scheduler = scheduler._replace(max_num_seqs=sequences)
        self._request_blocks = memory.blocks_per_request(request.context, scheduler)

    def _why_not_free(self) -> str | None:
        """vLLM does not start unless its whole share of each GPU is free."""
        for device in self._devices.usable:
            total = (device.card and device.card.total_bytes) or device.capacity_bytes
            free = device.capacity_bytes - max(total // 100, _LEAST_CONTEXT_BYTES)
            if self._devices.machine.in_ram:
                free = device.budget_bytes
            if int(total * self._utilization) > free:
                when = " now" if device.is_occupied else ""
                return (
                    f"vLLM would ask for {format_gib(int(total * self._utilization))} of "
                    f"{device.name}, which has {format_gib(max(free, 0))} to spare{when}"
                )
        return None

    @property
    def fits(self) -> bool:
        has_blocks = self._request.concurrency * self._request_blocks <= self._blocks
        return has_blocks and not self._why_not_free()

    def outcome(self) -> Outcome:
        request, memory, gpus = self._request, self._memory, len(self._devices.usable)
        cache_bytes = request.concurrency * self._request_blocks * memory.block_bytes
        breakdown = {
            "weights": memory.weight_bytes,
            "cache": cache_bytes,
            "activations": self._activations,
            "overhead": memory.overhead_bytes + memory.block_bytes,
        }
        blocks = 0 if self._why_not_free() else self._blocks
        fields = {
            "dtype_name": self._choices["dtype"].value,
            "kv_dtype_name": self._choices["kv_dtype"].value,
            "gpu_count": gpus,
            "fullest_device": self._device.name,
            "weights_bytes": memory.weight_bytes,
            "kv_bytes": cache_bytes,
            "peak_bytes": sum(breakdown.values()),
            "peak_moment": "serving",
            "breakdown": breakdown,
            "budget_bytes": self._budget,
            "max_concurrency": min(blocks // self._request_blocks, self._scheduler.max_num_seqs),
            "max_tokens": blocks * request.context // self._request_blocks,
            "gpu_memory_utilization": self._utilization,
            **self._scheduler._asdict(),
        }
        verdict = (
            f"serving takes {format_gib(sum(breakdown.values()))} on each GPU, and the budget is "
            f"{format_gib(self._budget)} "
            f"({self._utilization * 100:g}% of {format_gib(self._total)})"
        )
        verdict = "; ".join(filter(None, (self._why_not_free(), verdict)))
        rates = [device.bandwidth or 0 for device in self._devices.usable]
        reads = [(memory.bytes_read(request.longest_prompt), min(rates) or None)]
        flags = (
            f"--{k.replace('_', '-')} {v}"
            for k, v in vllm_arguments(fields, request.context).items()
        )
        command = Reason("fact", "command", "", f"vllm serve MODEL {' '.join(flags)}")
        return Outcome(fields, [*self._reasons(), command], verdict, reads)

    def _reasons(self) -> Iterator[Reason]:
        request, devices, gpus = self._request, self._devices, len(self._devices.usable)
        count = Choice(
            gpus, "the fewest that fit" if self.fits else "all that it can be split over"
        )
        share = Choice(self._utilization, "the share of each GPU that vLLM takes")
        limit = "vLLM reserves memory for a batch of this many"
        yield from listed_choices(
            {
                **self._choices,
                "gpu_count": as_given(gpus) if devices.is_count_given else count,
                "gpu_memory_utilization": share,
                "max_num_seqs": Choice(self._scheduler.max_num_seqs, f"{limit} requests"),
                "max_num_batched_tokens": Choice(
                    self._scheduler.max_num_batched_tokens, f"{limit} tokens"
                ),
            }
        )
        if request.model.weight_format and request.model.weight_format.method == "bitsandbytes":
            text = "newer releases of vLLM need a plugin to load bitsandbytes' weights"
            yield Reason("warning", "quantization", "", text)
        assumptions = [
            "vLLM supports this model, and is started with vllm_args()",
            "there is no speculative decoding or LoRA, and requests share no prefix",
            "vLLM's own overhead is what release 0.19 logs on H100s, plus an allowance for CUDA "
            "graphs",
        ]
        yield from (Reason("assumption", "assumes", "", text) for text in assumptions)


def attempt_with_vllm(request: Request, devices: Devices) -> VllmAttempt:
    """Unless their number is given, takes the fewest of the GPUs that the model fits on."""
    if devices.is_count_given or len(devices.usable) == 1:
        return VllmAttempt(request, devices)
    attempt = VllmAttempt(request, devices._replace(usable=devices.usable[:1]))
    for count in range(2, len(devices.usable) + 1):
        if attempt.fits:
            break
        try:
            attempt = VllmAttempt(request, devices._replace(usable=devices.usable[:count]))
        except KeywordError:
            continue
    return attempt
