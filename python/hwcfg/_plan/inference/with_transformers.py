"""Plans for from_pretrained and generate(), with whole layers on each device."""

from collections.abc import Iterator

from hwcfg._base.lazy import lazy_attribute
from hwcfg._base.units import counted, format_gib
from hwcfg._cost.inference.generate import GenerateMemory, Portion
from hwcfg._cost.inference.weights import weights_of
from hwcfg._cost.library_versions import DECODES_WITHOUT_COPIES
from hwcfg._model.description import FLOAT32, PassSettings
from hwcfg._model.kernel_rules import SDPA_ALIGNMENT
from hwcfg._model.positions import language_config
from hwcfg._plan.choice import Choice, as_given
from hwcfg._plan.choices.settings import choose_attention, require_kernel_runs
from hwcfg._plan.inference import placement, transformers_limits
from hwcfg._plan.inference.devices import Devices, UsableDevice
from hwcfg._plan.inference.dtypes import choose_dtype, choose_kv_dtype
from hwcfg._plan.inference.outcome import Outcome
from hwcfg._plan.inference.request import ITEMSIZES, Request
from hwcfg._plan.wording.reason import Reason, describe_budget, listed_choices

_NEOX_HAS_LM_HEAD = (5, 14)  # In earlier releases of transformers, GPT-NeoX's head is embed_out.


class TransformersAttempt:
    def __init__(self, request: Request, devices: Devices) -> None:
        self._request, self._devices = request, devices
        model, machine = request.model.description, devices.machine
        dtype = choose_dtype(request, devices)
        attention = choose_attention(
            model, request.attn_implementation, machine, in_float32=dtype.value == "float32"
        )
        require_kernel_runs(attention.value, machine)
        self._choices = {
            "dtype": dtype,
            "kv_dtype": choose_kv_dtype(request, dtype.value),
            "attn_implementation": attention,
        }
        self._why_expanded = transformers_limits.why_expanded(request, devices)
        itemsize, is_expanded = ITEMSIZES[dtype.value], bool(self._why_expanded)
        self._weights = weights = weights_of(request.model, itemsize, expanded=is_expanded)
        transformers_limits.require_runs(request, devices, weights)
        # Without a cache, every token is a pass over the whole sequence.
        self._is_uncached = language_config(model.config).get("use_cache") is False
        self._longest_pass = request.context - 1 if self._is_uncached else request.longest_prompt
        if machine.device == "cuda" and not self._longest_pass % SDPA_ALIGNMENT:
            self._longest_pass += 1  # A slightly shorter prompt would have its mask padded too.
        self._budgets = [device.budget_bytes for device in devices.usable]
        # These two rule a request out without a look at its passes, which may have to be traced.
        cache_bytes = sum(
            n * cache.bytes_at(request.context) for cache, n in weights.caches.items()
        )
        self._room_beside_cache = sum(self._budgets) - request.concurrency * cache_bytes
        self._weight_bytes = sum(weights.layer_bytes) + weights.outer_bytes

    @lazy_attribute
    def _memory(self) -> GenerateMemory:
        request, devices, model = self._request, self._devices, self._weights.model
        settings = PassSettings(
            seq_len=request.context,
            weight_itemsize=self._weights.itemsize,
            attn_implementation=self._choices["attn_implementation"].value,
            device=devices.machine.device,
            ampere_or_later=devices.has_bf16,
            old_cpu_sdpa=devices.machine.old_cpu_sdpa,
            dropout="off",
        )
        product_bytes = self._product_bytes()

        def measure() -> GenerateMemory:
            rates = [device.bandwidth or 0 for device in devices.usable]
            return GenerateMemory(
                self._weights,
                settings,
                self._longest_pass,
                memory_bandwidth=max(rates) if all(rates) else None,
                product_bytes=product_bytes,
                is_old_release=devices.machine.versions["transformers"] < DECODES_WITHOUT_COPIES,
            )

        key = self._weights, settings, self._longest_pass, product_bytes
        return model.memoized(key, measure)

    def _product_bytes(self) -> int:
        """bitsandbytes multiplies in int32 or float32, and on the CPU scales that in two steps."""
        devices = self._devices
        if self._request.model.quant_method == "bitsandbytes":
            return FLOAT32 * (1 if devices.machine.device == "cuda" else 3)
        return FLOAT32 * (devices.widens_bfloat16 and self._choices["dtype"].value == "bfloat16")

    @lazy_attribute
    def _on_devices(self) -> list[Portion] | None:
        if self._weight_bytes > self._room_beside_cache:
            return None
        return placement.without_offloading(self._memory, self._budgets, self._request.concurrency)

    @property
    def _can_offload(self) -> bool:
        """transformers refuses to leave quantized layers in RAM."""
        machine = self._devices.machine
        return not (machine.in_ram or self._request.model.weight_format)

    @lazy_attribute
    def _offloaded(self) -> list[Portion] | None:
        """The placement if there were enough RAM, for a model that the GPUs have no room for."""
        if self._on_devices or not self._can_offload or self._room_beside_cache < 0:
            return None
        return placement.with_offloading(self._memory, self._budgets, self._request.concurrency)

    @property
    def host_bytes(self) -> int | None:
        """The RAM that the offloaded layers need. They get room for a cache, to run there too."""
        if not self._offloaded:
            return None
        return self._host_bytes(self._offloaded, self._request.concurrency)

    def _host_bytes(self, portions: list[Portion], batch: int) -> int:
        in_ram = Portion(portions[0].offloaded)
        return self._memory.weight_bytes(in_ram) + self._memory.cache_bytes(in_ram, batch)

    @property
    def fits(self) -> bool:
        if self._on_devices:
            return True
        room = self._devices.offload_bytes
        return bool(room and self.host_bytes and self.host_bytes <= room)

    def _portions(self) -> list[Portion]:
        if self.fits and self._offloaded:
            return self._offloaded
        if self._on_devices and not any(portion.layers for portion in self._on_devices[1:]):
            return self._on_devices[:1]
        return placement.balanced(self._memory, self._budgets, self._request.concurrency)

    def outcome(self) -> Outcome:
        memory, request, portions = self._memory, self._request, self._portions()
        batch, offloaded = request.concurrency, portions[0].offloaded
        pairs = zip(self._devices.usable, portions, strict=False)
        placed = [
            (device, portion) for device, portion in pairs if portion.layers or portion.is_first
        ]
        device, portion = max(
            placed, key=lambda on: memory.peak_bytes(on[1], batch) / max(on[0].budget_bytes, 1)
        )
        moment, breakdown = memory.at_peak(portion, batch)
        peak = sum(breakdown.values())
        most = placement.largest_batch(memory, [(own, on.budget_bytes) for on, own in placed])
        if offloaded:
            spare = (self._devices.offload_bytes or 0) - self._host_bytes(portions, 0)
            most = min(most, spare // max(memory.cache_bytes(Portion(offloaded), 1), 1))
        layer_devices = [on.name for on, own in placed for _ in own.layers]
        layer_devices += ["cpu"] * len(offloaded)
        fields = {
            "dtype_name": self._choices["dtype"].value,
            "kv_dtype_name": self._choices["kv_dtype"].value,
            "attn_implementation": self._choices["attn_implementation"].value,
            "gpu_count": sum(on.name != "cpu" for on, _ in placed),
            "fullest_device": device.name,
            "weights_bytes": memory.weight_bytes(portion),
            "kv_bytes": memory.cache_bytes(portion, batch),
            "peak_bytes": peak,
            "peak_moment": moment,
            "breakdown": breakdown,
            "budget_bytes": device.budget_bytes,
            "host_bytes": self._host_bytes(portions, batch) if offloaded else None,
            "max_concurrency": most,
            "max_tokens": most * request.context,
            "layer_devices": tuple(layer_devices),
            "device_map": self._device_map(placed[0][0].name, layer_devices),
        }
        sizes = memory.bytes_read((own for _, own in placed), request.longest_prompt)
        reads = [*zip(sizes, (on.bandwidth for on, _ in placed), strict=True)]
        reasons = [*self._reasons(placed, offloaded)]
        return Outcome(fields, reasons, self._verdict(device, peak), [] if offloaded else reads)

    def _device_map(self, first: str, layer_devices: list[str]) -> dict[str, int | str] | None:
        """accelerate would move every module to the device of "", so that cannot be a default."""
        stack = self._weights.stack
        places: dict[str, str] = {"": first}
        if {*layer_devices} != {first}:
            if stack.outer_modules is None:
                return None
            places = dict.fromkeys(stack.outer_modules, first)
            places |= zip((layer.name for layer in stack.layers), layer_devices, strict=True)
            is_neox = self._request.model.description.model_type == "gpt_neox"
            if is_neox and self._devices.machine.versions["transformers"] < _NEOX_HAS_LM_HEAD:
                places["embed_out"] = places.pop("lm_head", first)
        values = {on: int(on[5:]) if on.startswith("cuda:") else on for on in {*places.values()}}
        return {module: values[on] for module, on in places.items()}

    def _verdict(self, device: UsableDevice, peak: int) -> str:
        machine = self._devices.machine
        whose = "of RAM" if machine.in_ram else "on the GPU"
        whose = "that is free now" if device.is_occupied else whose
        budget = describe_budget(machine, device.budget_bytes, device.capacity_bytes, whose)
        if device.is_occupied and machine.in_ram:
            budget = (
                f"the budget is {format_gib(device.budget_bytes)}, from the RAM that is free now"
            )
        verdict = f"generating peaks at {format_gib(peak)} on {device.name}, and {budget}"
        if self.host_bytes and not self.fits:
            room = self._devices.offload_bytes
            has = f"there is room for {format_gib(room)}" if room else "the node's RAM is not given"
            verdict += f"; offloading takes {format_gib(self.host_bytes)} of RAM, and {has}"
        elif not (self.fits or machine.in_ram or self._can_offload):
            verdict += "; a quantized model's layers cannot be offloaded to RAM"
        return verdict

    def _reasons(
        self, placed: list[tuple[UsableDevice, Portion]], offloaded: range
    ) -> Iterator[Reason]:
        request, model = self._request, self._request.model
        prompt = Choice(
            request.longest_prompt, "all but one token; a shorter one takes less memory"
        )
        prompt = as_given(request.prompt_len) if request.prompt_len else prompt
        yield from listed_choices({"prompt_len": prompt, **self._choices})
        if model.weight_format and self._why_expanded:
            text = f"the {model.weight_format.name} weights take their full size, because "
            yield Reason("warning", "quantization", "", text + self._why_expanded)
        if self._is_uncached:
            text = (
                "the config turns the cache off, which is slow and is planned for; load_model() "
                "turns it on, and so does use_cache=True in generate()"
            )
            yield Reason("warning", "use_cache", "", text)
        if offloaded:
            text = (
                f"the GPUs have no room for {counted(len(offloaded), 'layer')}, whose weights stay "
                f"in RAM and are copied to {placed[0][0].name} for every token, which is slow"
            )
            yield Reason("warning", "speed", "", text)
        spans = [
            f"{_span(portion.layers)} on {on.name}" for on, portion in placed if portion.layers
        ]
        if offloaded:
            spans.append(f"{_span(offloaded)} in {format_gib(self.host_bytes or 0)} of RAM")
        has_others = len(self._devices.usable) > 1 or self._devices.has_unused_gpus
        if len(placed) == 1 and has_others and self.fits and not offloaded:
            spans[0] += ", which has room for them all, so the other GPUs stay free"
        yield Reason("fact", "layers", "", ", ".join(spans))
        for text in self._assumptions():
            yield Reason("assumption", "assumes", "", text)

    def _assumptions(self) -> Iterator[str]:
        weight_format, stack = self._request.model.weight_format, self._weights.stack
        yield "the model is loaded with model_args(), or by load_model() with this plan"
        yield (
            "generate() runs one batch at a time with its dynamic cache; count each beam or "
            "returned sequence in concurrency, also if generation_config.json asks for them"
        )
        yield "generate() returns only tokens, and no scores or hidden states"
        if stack.towers:
            yield "from_pretrained is that of the whole model's class, and not AutoModelForCausalLM"
            yield "a prompt has at most one image or sound, of the largest size that fits in it"
        if any(cache.state_bytes and not cache.compresses for cache in self._weights.caches):
            yield "recurrent layers run in torch, without optional kernel packages"
        if weight_format and not self._why_expanded:
            yield f"the packages that run {weight_format.name} weights are installed"


def _span(layers: range) -> str:
    return f"{layers[0]} to {layers[-1]}" if len(layers) > 1 else f"{layers[0]}"
