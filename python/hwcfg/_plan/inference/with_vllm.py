"""Plans for vLLM, which splits every layer over the GPUs and gives the rest to its cache."""

from collections.abc import Iterator

from hwcfg._base.units import format_gib
from hwcfg._cost.inference.vllm import Scheduler, VllmMemory, default_scheduler
from hwcfg._cost.inference.weights import weights_of
from hwcfg._gpu.records import Gpu
from hwcfg._plan.choice import Choice, as_given
from hwcfg._plan.inference import vllm_limits
from hwcfg._plan.inference.devices import Devices
from hwcfg._plan.inference.dtypes import choose_dtype, choose_kv_dtype
from hwcfg._plan.inference.outcome import Outcome
from hwcfg._plan.inference.request import DEFAULT_GPU_MEMORY_UTILIZATION, ITEMSIZES, Request
from hwcfg._plan.inference.result import vllm_arguments
from hwcfg._plan.wording.reason import Reason, listed_choices

_LEAST_CONTEXT_BYTES = 256 << 20  # A CUDA context takes this, or a hundredth of a large card.
_LEAST_TOKENS_WITH_IMAGES = 8192  # vLLM refuses a batch that is too small for one image.


def _pads_experts(card: Gpu) -> bool:
    """The kernels for unquantized experts pad them on Blackwell's datacenter cards and on AMD's."""
    return card.vendor == "amd" or (card.compute_capability or (0, 0))[0] == 10


class VllmAttempt:
    """Uses all of `devices`. Raises KeywordError if vLLM would refuse to run the model on them."""

    def __init__(self, request: Request, devices: Devices) -> None:
        vllm_limits.require_gpus(devices)
        self._request, self._devices, gpus = request, devices, len(devices.usable)
        dtype = choose_dtype(request, devices)
        kv_dtype = choose_kv_dtype(request, dtype.value)
        self._choices = {"dtype": dtype, "kv_dtype": kv_dtype}
        model, _, positions = request.model
        weights = weights_of(request.model, ITEMSIZES[dtype.value])
        vllm_limits.require_runs(request, devices, weights, dtype.value, kv_dtype.value)
        self._warning = vllm_limits.warning_about_release(request, devices)
        self._memory = memory = VllmMemory(
            weights,
            gpus,
            kv_itemsize=ITEMSIZES[kv_dtype.value],
            rotary_rows=0 if model.max_positions else positions.rotary_rows or request.context,
            is_mxfp4=request.model.quant_method == "mxfp4",
            pads_experts=any(map(_pads_experts, devices.cards)),
        )

        # Every GPU gets as many blocks as the smallest has room for.
        self._device = device = min(devices.usable, key=lambda on: on.total_bytes)
        assert device.card
        self._utilization = request.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
        self._total = device.total_bytes
        self._budget = int(self._total * self._utilization)
        sequences, tokens = default_scheduler(device.card.name or "", self._total)
        sequences = max(sequences, request.concurrency)
        least_tokens = _LEAST_TOKENS_WITH_IMAGES if weights.stack.towers else 0
        scheduler = Scheduler(sequences, max(tokens, sequences, memory.block_tokens, least_tokens))
        self._activations = memory.activation_bytes(scheduler)
        self._fixed = memory.weight_bytes + self._activations + memory.overhead_bytes
        # One block is set aside to stand for "no block".
        self._blocks = max((self._budget - self._fixed) // memory.block_bytes - 1, 0)
        self._request_blocks = memory.blocks_per_request(request.context, scheduler)
        if memory.has_state:
            # vLLM refuses to start with more sequences than blocks, whose number is an estimate.
            most = max(self._blocks // 2, self._blocks // self._request_blocks, request.concurrency)
            scheduler = scheduler._replace(max_num_seqs=min(sequences, most))
        self._scheduler = scheduler

    def _why_not_free(self) -> str | None:
        """vLLM does not start unless its whole share of each GPU is free."""
        for device in self._devices.usable:
            total = device.total_bytes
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
        reasons = [*self._reasons()]
        if self.fits:
            asked = {"context": request.context, "quant_method": request.model.quant_method}
            flags = (
                f"--{name.replace('_', '-')}={value}".removesuffix("=True")
                for name, value in vllm_arguments(fields | asked).items()
            )
            reasons.append(Reason("fact", "flags for vllm serve", "", " ".join(flags)))
        return Outcome(fields, reasons, verdict, reads)

    def _reasons(self) -> Iterator[Reason]:
        request, devices, gpus = self._request, self._devices, len(self._devices.usable)
        count = Choice(
            gpus, "the fewest that fit" if self.fits else "all that it can be split over"
        )
        share = Choice(self._utilization, "the share of each GPU that vLLM takes")
        limit = "vLLM reserves memory for this many"
        yield from listed_choices(
            {
                **self._choices,
                "gpu_count": as_given(gpus) if devices.is_count_given else count,
                "gpu_memory_utilization": share,
                "max_num_seqs": Choice(
                    self._scheduler.max_num_seqs, f"{limit} requests in a batch"
                ),
                "max_num_batched_tokens": Choice(
                    self._scheduler.max_num_batched_tokens, f"{limit} tokens in a batch"
                ),
            }
        )
        if request.model.quant_method == "bitsandbytes":
            text = "recent releases of vLLM need vllm-bnb-plugin to load bitsandbytes' weights"
            yield Reason("warning", "quantization", "", text)
        if self._warning:
            yield Reason("warning", "vLLM's release", "", self._warning)
        assumptions = [
            "vLLM supports this model, and is started with vllm_args()",
            "there is no speculative decoding or LoRA, and requests share no prefix",
            "vLLM's own overhead is what release 0.19 logs on H100s, plus an allowance for CUDA "
            "graphs",
        ]
        yield from (Reason("assumption", "assumes", "", text) for text in assumptions)
