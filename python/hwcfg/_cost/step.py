"""A training step on one device: a model's passes, with its states, optimizer and sharding."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from hwcfg._base import Record
from hwcfg._cost.sharding import ShardedMoment, ShardedPass, Unit
from hwcfg._cost.states import Group, check_lora_targets, nf4_scale_bytes
from hwcfg._model.description import FLOAT32, Model, Moment, Pass
from hwcfg._model.settings import Optimizer, Settings

_TOKEN_BYTES = 16  # an int64 token and its label
_MOST_SAMPLES = 1 << 30
_MOST_TRACES = 5
_Value = TypeVar("_Value")
# A moment's bytes for each sample, those whatever the batch, and the elements in .grad by then.
_Line = tuple[int, int, Moment, int]


class MemoryEstimate(Record):
    """One device's memory at the worst moment of a training step.

    Attributes:
        model: The model in words, with its main dimensions.
        parameters: The model's own parameters, without LoRA's adapters.
        trainable_parameters: Those that get gradients: all of them, or LoRA's.
        peak_bytes: The most that tensors hold, as `torch.cuda.max_memory_allocated()` counts.
        peak_moment: When that is: "forward", "loss", "backward", "embedding" (the end of the
            backward pass), "optimizer", or "loading" (of a quantized model, before sharding).
        breakdown: The bytes of "weights", "gradients", "optimizer", "activations", "logits" and
            "buffers" at that moment. They add up to `peak_bytes`.
        method: "formula" or "trace", whichever described the model.
        assumptions: What the estimate takes for granted, such as even routing among experts.

    Example:
        >>> import hwcfg
        >>> estimate = hwcfg.estimate_memory("1B", seq_len=2048, micro_batch=4)
        >>> estimate.method, estimate.breakdown["weights"]
        ('formula', 4000000000)
    """

    __module__ = "hwcfg"

    model: str
    parameters: int
    trainable_parameters: int
    peak_bytes: int
    peak_moment: str
    breakdown: dict[str, int]
    method: str = "formula"
    assumptions: tuple[str, ...] = ()

    def __hash__(self) -> int:
        return hash((self.model, self.peak_bytes))


class _Parameters:
    """A model's parameters in FSDP's units, for one choice of adapters and packing."""

    def __init__(self, model: Model, run: Pass) -> None:
        if run.lora_rank:
            check_lora_targets(model, run)
        self.tied = any(parameter.tied for parameter in model.outer)
        tail = list(model.outer)
        embedding = [p for p in tail if p.role == "embedding" and not self.tied][:1]
        if embedding:
            tail.remove(embedding[0])
        self.units = [
            (1, Group(embedding, run)),
            *((block.layers, Group(block.parameters, run)) for block in model.blocks),
            (1, Group(tail, run)),
        ]
        self.trained = sum(length * group.trained for length, group in self.units)
        self.frozen = sum(length * group.frozen for length, group in self.units)
        self.packed = sum(length * group.packed for length, group in self.units)
        self._optimizers: dict[tuple[Optimizer, int], tuple[int, int]] = {}

    def optimizer_bytes(self, optimizer: Optimizer, element: int) -> tuple[int, int]:
        """Its state, and the temporaries of its step."""
        if (optimizer, element) not in self._optimizers:
            state = sum(n * group.optimizer_bytes(optimizer, element) for n, group in self.units)
            update = max(group.update_bytes(optimizer, element) for _, group in self.units)
            if optimizer == "adamw-foreach":  # the square roots of all second moments at once
                update = element * self.trained
            self._optimizers[optimizer, element] = state, update
        return self._optimizers[optimizer, element]


class Step:
    """A training step with given settings, for any micro batch."""

    def __init__(self, model: Model, settings: Settings) -> None:
        _check(model, settings)
        self._model, self._settings = model, settings
        self._run = run = _pass_of(model, settings)
        self._parameters = parameters = _cached(
            model,
            ("parameters", run.lora_rank, run.lora_targets, run.packed),
            lambda: _Parameters(model, run),
        )
        self._fsdp = settings.zero >= 2 and settings.world_size > 1
        frozen_checkpoints = bool(run.lora_rank and run.checkpointing)
        self._leaks = self._fsdp and frozen_checkpoints and settings.fsdp_version != 2
        self._ranks = settings.world_size if self._fsdp else 1
        mixed = settings.precision.endswith("mixed")
        # Sharded mixed precision passes over 16-bit copies, and updates float32 originals.
        stored, updated = (FLOAT32, FLOAT32) if mixed else (run.weight, run.trained)
        trained, packed = parameters.trained, parameters.packed // 2
        scales = nf4_scale_bytes(parameters.packed, double=settings.quantization == "nf4-double")
        state, update = parameters.optimizer_bytes(settings.optimizer, updated)
        master = FLOAT32 * trained if updated != run.trained else 0
        whole = run.weight * parameters.frozen + run.trained * trained + packed

        self.trained_bytes, self.optimizer_state_bytes = updated * trained, state
        self.loaded_bytes = stored * model.parameters - (
            stored * parameters.packed - packed - scales
        )
        self._weights = self._share(whole, 3) + scales
        self._optimizer = self._share(state + master, 1)
        self._padded, self._units = trained, tuple[tuple[int, Unit], ...]()
        if self._fsdp:
            # FSDP1 flattens a unit into one tensor, and so pads next to nothing.
            frozen = self._pad(1 if settings.fsdp_version == 1 else self._ranks)
            padded = self._padded
            self._shard = self._share(stored * frozen + updated * padded + packed, 2)
            self._resting = self._shard + scales + self._share(state * padded // (trained or 1), 2)
            self._gradient = updated
            if settings.optimizer == "adamw-foreach":
                update = updated * padded
        else:
            # DistributedDataParallel keeps a second copy of the gradients, to reduce.
            buckets = run.trained * trained if settings.ddp else 0
            self._resting = self._weights + self._optimizer + buckets
            self._gradient = run.trained
        self._update = self._share(update, 1)
        self._traced = model.method == "trace"
        self._lines_by_batch: dict[int, list[_Line]] = {}
        self._updating = (
            self._resting + self._update - self._gradient * self._padded // -self._ranks
        )
        gathered = max((unit.whole_bytes for _, unit in self._units), default=0)
        # A floor on the peak that needs no pass, and so starts no trace.
        self.least_bytes = max(self._updating, self._resting + gathered)

    def _pad(self, ranks: int) -> int:
        """Pads the units for so many ranks, and returns the frozen elements."""
        run, frozen = self._run, self._parameters.frozen
        for length, group in self._parameters.units:
            more_frozen, more_trained = group.padding(ranks)
            whole = group.whole_bytes(run) + run.weight * more_frozen + run.trained * more_trained
            self._units += ((length, Unit(whole, group.trained, group.trained + more_trained)),)
            frozen += length * more_frozen
            self._padded += length * more_trained
        return frozen

    def _share(self, size: int, from_stage: int) -> int:
        settings = self._settings
        return -(-size // settings.world_size) if settings.zero >= from_stage else size

    def _moments(self, micro_batch: int) -> list[ShardedMoment]:
        model, run, parameters = self._model, self._run, self._parameters
        reshard = self._settings.zero == 3

        def with_unpacked() -> Sequence[Moment]:
            """bitsandbytes unpacks a matrix for each product, in either pass."""
            moments = model.moments(run, micro_batch)
            if not run.packed:
                return moments
            layers = parameters.units[1:-1] or parameters.units
            unpacked = run.compute * max(group.largest_packed for _, group in layers)
            inside = range(sum(block.layers for block in model.blocks)) or range(-1, 1)
            return [
                m._replace(buffers=m.buffers + unpacked) if m.layer in inside else m
                for m in moments
            ]

        def placed() -> list[ShardedMoment]:
            moments = _cached(model, (run, micro_batch), with_unpacked)
            if not self._fsdp:
                return [ShardedMoment(moment, 0, moment.gradients) for moment in moments]
            sharded = ShardedPass(moments, self._units, run, tied=parameters.tied)
            leaked = sharded.left_by_fsdp1(reshard=reshard) if self._leaks else []
            return sharded.under_fsdp2(reshard=reshard) + leaked

        return _cached(model, (run, micro_batch, self._units, reshard, self._leaks), placed)

    def _lines(self, micro_batch: int) -> list[_Line]:
        micro_batch = micro_batch if self._traced else 1
        if micro_batch not in self._lines_by_batch:
            self._lines_by_batch[micro_batch] = self._make_lines(micro_batch)
        return self._lines_by_batch[micro_batch]

    def _make_lines(self, micro_batch: int) -> list[_Line]:
        settings, trained = self._settings, self._parameters.trained
        resting, gradient = self._resting, self._gradient
        ranks = self._ranks
        accumulating = settings.grad_accum != 1
        # A shard is reduced in the passes' type, and then converted to the stored one.
        reducing = self._run.trained + (gradient if gradient != self._run.trained else 0)
        lines = []
        for moment, whole, reduced, elements in self._moments(micro_batch):
            gradients = gradient * (self._padded if accumulating else reduced)
            fixed = resting + moment.buffers + whole - (gradients + reducing * elements) // -ranks
            lines.append((moment.activations + moment.logits, fixed, moment, reduced))
        # The batch is still there, and any logits that the loop holds.
        batch = _TOKEN_BYTES * (settings.seq_len or 1)
        held = (m.logits for _, _, m, _ in lines if m.name != "forward")
        logits = min(held) if settings.keep_logits else 0
        buffers = 0
        if self._traced:  # its inputs may be images, and its modules may have buffers
            batch = max(batch, min(m.activations for _, _, m, _ in lines))
            buffers = min(m.buffers for _, _, m, _ in lines)
        last = Moment("optimizer", -1, batch, logits, self._update + buffers, trained)
        lines.append((batch + logits, self._updating + buffers, last, trained))
        if self._fsdp and settings.quantization:
            # Each rank packs the whole model on its GPU. accelerate holds on to that until FSDP2
            # has copied out all the shards.
            loading = self.loaded_bytes + self._shard * (settings.fsdp_version == 2)
            lines.append((0, loading, Moment("loading", -1, 0, 0, 0, 0), 0))
        return lines

    def _worst(self, micro_batch: int) -> tuple[int, _Line]:
        lines = self._lines(micro_batch)
        peak, worst = -1, lines[0]
        for line in lines:
            each, fixed, moment, _ = line
            size = micro_batch * each + fixed + (moment.chunk(micro_batch) if moment.chunk else 0)
            if size > peak:
                peak, worst = size, line
        return peak, worst

    def peak_bytes(self, micro_batch: int) -> int:
        return self._worst(micro_batch)[0]

    def batch_bytes(self, micro_batch: int) -> int:
        """The most that activations and logits hold at once."""
        return micro_batch * max(line[0] for line in self._lines(micro_batch))

    def evaluation_resident_bytes(self, micro_batch: int) -> int:
        """What stays between two steps, and the weights that FSDP has gathered at the head."""
        layers = sum(block.layers for block in self._model.blocks)
        moments = self._moments(micro_batch if self._traced else 1) if self._fsdp else ()
        at_head = (m.whole for m in moments if m.moment[:2] == ("forward", layers))
        return self._resting + max(at_head, default=0)

    def evaluation_bytes(self, batch: int) -> int:
        """What an evaluation's forward pass holds besides, if it makes whole logits."""
        run = self._run._replace(checkpointing=False)
        if run.loss == "chunked":  # Liger leaves whole logits to transformers' own loss
            run = run._replace(loss="plain")
        return _cached(
            self._model,
            ("evaluation", run, batch),
            lambda: self._model.evaluation_bytes(run, batch),
        )

    def gathered_logits_bytes(self, batch: int) -> int:
        """For compute_metrics, each rank holds its own logits and a copy of every rank's."""
        settings = self._settings
        # accelerate hands back the outputs of mixed precision in float32.
        element = FLOAT32 if settings.precision.endswith("mixed") else self._run.weight
        logits = batch * (settings.seq_len or 0) * self._model.vocabulary * element
        return logits * (1 + settings.world_size)

    def largest_micro_batch(self, budget_bytes: int, most: int = _MOST_SAMPLES) -> int:
        """The largest up to `most` that is known to fit, or 0 where not even one sample does."""
        fitting, guess = 0, 1
        # A trace's lines are exact only at the batch that they were traced with.
        for _ in range(_MOST_TRACES):
            if self.peak_bytes(guess) <= budget_bytes:
                fitting = guess
            else:
                most = guess - 1
            guess = _largest_on(self._lines(guess), budget_bytes, most)
            if not self._traced:
                return guess
            if guess <= fitting:
                break
        return fitting

    def estimate(self, micro_batch: int) -> MemoryEstimate:
        peak, (_, _, moment, reduced) = self._worst(micro_batch)
        model, trained = self._model, self._parameters.trained
        gradients = reduced if self._settings.grad_accum == 1 else trained
        breakdown = {
            "weights": self._weights,
            "gradients": self._share(self._run.trained * gradients, 2),
            "optimizer": self._optimizer,
            "activations": micro_batch * moment.activations,
            "logits": micro_batch * moment.logits
            + (moment.chunk(micro_batch) if moment.chunk else 0),
        }
        if moment.name == "loading":
            breakdown = dict.fromkeys(breakdown, 0) | {"weights": peak}
        rest = peak - sum(breakdown.values())
        # Stage 2 frees whole weights as backward passes them.
        breakdown["weights"] += min(rest, 0)
        breakdown["buffers"] = max(rest, 0)
        return MemoryEstimate(
            model=model.summary,
            parameters=model.parameters,
            trainable_parameters=trained,
            peak_bytes=peak,
            peak_moment=moment.name,
            breakdown=breakdown,
            method=model.method,
            assumptions=(*model.assumptions, *self._assumptions()),
        )

    def _assumptions(self) -> Iterator[str]:
        model, settings = self._model, self._settings
        experts = model.experts
        if settings.quantization and experts:
            yield "experts stay unpacked, as transformers 5 loads them"
        padded = experts % self._ranks or experts == self._ranks > 1
        if padded and settings.fsdp_version != 1:
            yield whole_experts(model)
        if self._run.attention_mask != settings.attention_mask:
            yield (
                "a batch may have no padding, and SDPA then keeps whole scores for grouped keys, "
                "as it has no flash kernel here"
            )
        if settings.attn_implementation not in model.attn_implementations:
            yield f"{settings.attn_implementation} runs, though transformers 5.27 refuses it here"
        if self._leaks:
            yield (
                "FSDP1 may keep each checkpointed layer's input and its gradient until backward "
                "ends; fsdp_version=2 leaves that out"
            )


def whole_experts(model: Model) -> str:
    return (
        f"FSDP2 shards whole experts, so {model.experts} of them are spread over at most "
        f"{model.experts} GPUs"
    )


def _largest_on(lines: list[_Line], budget_bytes: int, most: int) -> int:
    if any(fixed > budget_bytes for _, fixed, _, _ in lines):
        return 0
    most = min(most, *((budget_bytes - fixed) // each for each, fixed, _, _ in lines if each))
    for each, fixed, moment, _ in lines:
        if chunk := moment.chunk:
            batches = range(1, most + 1)
            most = bisect.bisect_right(
                batches, budget_bytes - fixed, key=lambda n: n * each + chunk(n)
            )
    return most


def _cached(model: Model, key: object, make: Callable[[], _Value]) -> _Value:
    if key not in model.cache:
        model.cache[key] = make()
    value: _Value = model.cache[key]
    return value


def _pass_of(model: Model, settings: Settings) -> Pass:
    mixed = settings.precision.endswith("mixed")
    autocast = mixed and not settings.zero
    weight = FLOAT32 if autocast or settings.precision == "32-true" else 2
    # transformers drops a mask that hides nothing, as in any batch of one. It then leaves grouped
    # keys to SDPA, where of the fused kernels only the flash one takes them.
    whole_scores = (
        settings.mask_may_be_dropped
        and model.grouped_keys
        and (settings.device, settings.attn_implementation) == ("cuda", "sdpa")
        and (settings.precision == "32-true" or not settings.flash_sdpa)
    )
    return Pass(
        seq_len=settings.seq_len,
        weight=weight,
        # peft keeps adapters in float32.
        trained=FLOAT32 if settings.lora_rank and not mixed else weight,
        autocast=autocast,
        checkpointing=settings.checkpointing,
        lora_rank=settings.lora_rank or 0,
        lora_targets=settings.lora_targets,
        lora_dropout=settings.lora_dropout,
        packed=settings.quantization is not None,
        loss=settings.loss,
        keep_logits=settings.keep_logits,
        attention_mask=settings.attention_mask and not whole_scores,
        attn_implementation=settings.attn_implementation,
        device=settings.device,
        flash_sdpa=settings.flash_sdpa,
    )


def _check(model: Model, settings: Settings) -> None:
    """Refuses settings that contradict the model."""
    if model.quantization and settings.quantization != model.quantization:
        raise ValueError(
            f"quantization={settings.quantization!r} contradicts the config's "
            f"quantization_config, which is {model.quantization!r}"
        )
    if model.dequantize and settings.quantization:
        raise ValueError(
            f"quantization={settings.quantization!r} contradicts the config's "
            "quantization_config: transformers cannot turn an MXFP4 checkpoint into another format"
        )
    if model.needs_seq_len and settings.seq_len is None:
        raise TypeError("seq_len is needed for a model of text, unless example gives its inputs")
    if settings.loss != "plain" and model.task in ("SEQ_CLS", "TOKEN_CLS"):
        raise ValueError(
            f"loss={settings.loss!r} is for vocabulary logits, "
            "and the config's architectures names a classifier"
        )
    if settings.checkpointing and not model.can_checkpoint:
        raise ValueError("checkpointing=True needs a model that has gradient checkpointing")
