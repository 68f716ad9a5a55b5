"""A workload: every setting of a training step, except the micro batch, that memory depends on."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

from hwcfg._base.arguments import count, flag, one_of, optional_count, whole_number
from hwcfg._base.keyword_error import KeywordError
from hwcfg._model import kernel_rules
from hwcfg._model.description import FLOAT32, Model, PassSettings
from hwcfg._model.kernel_rules import Attention, Device
from hwcfg._model.recipe import Recipe, read_recipe

Precision = Literal["32-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def is_mixed(precision: str) -> bool:
    return precision.endswith("mixed")


def weight_dtype_name(precision: str) -> str:
    """Returns the type in which a model's unquantized weights are stored."""
    return {"bf16-true": "bfloat16", "16-true": "float16"}.get(precision, "float32")


def compute_dtype_name(precision: str) -> str:
    """Returns the type in which a model's matrix products run."""
    return {"32": "float32", "16": "float16", "bf16": "bfloat16"}[precision.partition("-")[0]]


class Workload(NamedTuple):
    """The first nine fields are as in estimate_memory(). The rest follow from a plan or a batch.

    Attributes:
        device: Where the step runs.
        ampere_or_later: Whether the GPU has the kernels that NVIDIA's have had since Ampere.
        old_cpu_sdpa: Whether this is the CPU, under a torch whose fused SDPA takes no grouped keys.
        mask_may_be_dropped: Whether some batches may have no padding, even though the recipe
            allows for an attention mask.
        always_ddp: Whether DistributedDataParallel wraps the model even if there is one rank.
        may_be_launched: Whether even a single rank may have a launcher's variables.
        in_ram: Whether the device's memory is the host's RAM.
        has_triton: Whether Triton is there to run TRL's kernels on a GPU.
        completions: How many completions GRPO generates at once on a rank, or else 0.
        generates_during_step: Whether it generates between the micro batches of a step too.
        memory_bandwidth: The GPU's, in bytes a second, if that is known and it matters.
    """

    recipe: Recipe
    seq_len: int | None = None
    precision: Precision = "bf16-mixed"
    checkpointing: bool = False
    zero: int = 0
    world_size: int = 1
    fsdp_version: int | None = 2
    grad_accum: int | None = None
    attn_implementation: Attention = "sdpa"
    device: Device = "cuda"
    ampere_or_later: bool = True
    old_cpu_sdpa: bool = False
    mask_may_be_dropped: bool = False
    always_ddp: bool = False
    may_be_launched: bool = False
    in_ram: bool = False
    has_triton: bool = True
    completions: int = 0
    generates_during_step: bool = False
    memory_bandwidth: float | None = None

    def with_generation(self, generation_batch: int, global_batch: int) -> "Workload":
        """Sets GRPO's generation, from the completions of all ranks in a generation and a step."""
        return self._replace(
            completions=generation_batch // self.world_size,
            generates_during_step=generation_batch % global_batch != 0,
        )

    @property
    def uses_ddp(self) -> bool:
        return (self.world_size > 1 or self.always_ddp) and not self.zero

    @property
    def uses_fsdp(self) -> bool:
        return self.zero >= 2 and self.world_size > 1

    @property
    def accumulates(self) -> bool:
        """Whether an earlier micro batch's gradients are in memory all through the passes."""
        return self.grad_accum != 1

    def pass_settings(self, model: Model) -> PassSettings:
        """Returns what this workload means for the model's forward and backward passes."""
        recipe, mixed = self.recipe, is_mixed(self.precision)
        # Sharded mixed precision runs the passes on 16-bit copies of the weights instead.
        autocast = mixed and not self.zero
        weight_itemsize = FLOAT32 if autocast or self.precision == "32-true" else 2
        settings = PassSettings(
            seq_len=self.seq_len,
            weight_itemsize=weight_itemsize,
            # peft keeps adapters in float32.
            trainable_itemsize=FLOAT32 if recipe.lora_rank and not mixed else weight_itemsize,
            autocast=autocast,
            checkpointing=self.checkpointing,
            lora=recipe.lora,
            quantized=recipe.quantization is not None,
            loss="tiled" if recipe.uses_trl else recipe.loss,
            keep_logits=recipe.keep_logits,
            attention_mask=recipe.attention_mask and not self.unmasked_batch_is_worse(model),
            attn_implementation=self.attn_implementation,
            device=self.device,
            ampere_or_later=self.ampere_or_later,
            old_cpu_sdpa=self.old_cpu_sdpa,
            has_triton=self.has_triton and self.device == "cuda",
            labelled_len=recipe.completion_len,
        )
        return settings.with_dropout("modules-off") if recipe.traits.disables_dropout else settings

    def without_pass_settings(self) -> "Workload":
        """Resets the settings that affect only the passes, and not the model states."""
        recipe = self.recipe._replace(
            loss="plain",
            keep_logits=False,
            attention_mask=True,
            completion_len=None,
            generation_batch_size=None,
        )
        return self._replace(
            recipe=recipe,
            seq_len=None,
            checkpointing=False,
            grad_accum=None,
            completions=0,
            generates_during_step=False,
        )

    def unmasked_batch_is_worse(self, model: Model) -> bool:
        """Whether a batch may come with no mask, and would then need more memory.

        transformers drops a mask that hides nothing, as in any batch of one. It then passes grouped
        keys straight to SDPA, which keeps the full scores for them unless it has its flash kernel.
        """
        if not (
            self.mask_may_be_dropped and model.grouped_keys and self.attn_implementation == "sdpa"
        ):
            return False
        has_flash = kernel_rules.sdpa_has_flash_kernel(
            self.device,
            ampere_or_later=self.ampere_or_later,
            itemsize=FLOAT32 if self.precision == "32-true" else 2,
        )
        return not has_flash if self.device == "cuda" else self.old_cpu_sdpa

    def check(self, model: Model) -> None:
        """Raises an error if the settings contradict each other or the model."""
        self.recipe.check()
        kernel = self.attn_implementation
        if kernel in kernel_rules.FLASH_ATTENTION_KERNELS and self.precision == "32-true":
            raise KeywordError(
                "{attn_implementation}={name!r} needs 16-bit inputs, not {precision}='32-true'",
                name=kernel,
            )
        if model.needs_seq_len and self.seq_len is None:
            raise TypeError("seq_len is needed for a text model, unless example gives its inputs")
        if self.checkpointing and not model.can_checkpoint:
            raise KeywordError("{checkpointing}=True needs a model that has gradient checkpointing")
        _check_quantization(self.recipe, model)
        if self.recipe.uses_trl:
            _check_trl(self.recipe, self.seq_len, model)
        else:
            _check_loss(self.recipe, model)


def _check_trl(recipe: Recipe, seq_len: int | None, model: Model) -> None:
    if model.task != "CAUSAL_LM":
        raise KeywordError(
            "{trainer}={name!r} contradicts the model: {trainer_class} needs a causal language "
            "model, and this is {summary}",
            name=recipe.trainer,
            trainer_class=recipe.traits.trainer_class,
            summary=model.summary,
        )
    if not model.needs_seq_len:
        raise KeywordError(
            "{example} contradicts {trainer}={name!r}, which makes its own batches from text; "
            "give {seq_len} instead",
            name=recipe.trainer,
        )
    if recipe.completion_len and seq_len and recipe.completion_len >= seq_len:
        raise KeywordError(
            "{completion_len}={completion} leaves no room for a prompt in {seq_len}={length}, "
            "which counts the prompt and the completion together",
            completion=recipe.completion_len,
            length=seq_len,
        )


def _check_quantization(recipe: Recipe, model: Model) -> None:
    if model.quantization and recipe.quantization != model.quantization:
        cause = f", which is {model.quantization!r}"
    elif model.dequantize and recipe.quantization:
        cause = ": transformers cannot turn an MXFP4 checkpoint into another format"
    else:
        return
    raise KeywordError(
        "{quantization}={name!r} contradicts the config's quantization_config" + cause,
        name=recipe.quantization,
    )


def _check_loss(recipe: Recipe, model: Model) -> None:
    if recipe.loss == "plain":
        return
    if model.task in ("SEQ_CLS", "TOKEN_CLS"):
        raise KeywordError(
            "{loss}={name!r} is for vocabulary logits, and the config's architectures names a "
            "classifier",
            name=recipe.loss,
        )
    if recipe.loss not in kernel_rules.liger_kernels(model.model_type).losses:
        raise KeywordError(
            "{loss}={name!r} contradicts the model: Liger has no such kernel for {model_type!r}",
            name=recipe.loss,
            model_type=model.model_type,
        )


def zero_stage(value: object) -> int:
    stage = whole_number("zero", value)
    if not 0 <= stage <= 3:
        raise ValueError(f"zero must be 0, 1, 2 or 3, not {stage}")
    return stage


def _fsdp_version(value: object) -> int | None:
    version = None if value is None else whole_number("fsdp_version", value)
    if version not in (None, 1, 2):
        raise ValueError(f"fsdp_version must be 1, 2 or None, not {version}")
    return version


def read_workload(model: Model, keywords: Mapping[str, Any]) -> Workload:
    """Validates each of estimate_memory()'s keywords, and `device`. Any of them may be left out."""
    given = {**Workload._field_defaults, **keywords}
    attention = given["attn_implementation"]
    if attention is None:
        attention = kernel_rules.default_attention(model.attn_implementations)
    seq_len = optional_count("seq_len", given["seq_len"])
    return Workload(
        recipe=read_recipe(keywords, model.recipe_defaults).for_length(seq_len),
        seq_len=seq_len,
        precision=one_of("precision", given["precision"], PRECISIONS),
        checkpointing=flag("checkpointing", given["checkpointing"]),
        zero=zero_stage(given["zero"]),
        world_size=count("world_size", given["world_size"]),
        fsdp_version=_fsdp_version(given["fsdp_version"]),
        grad_accum=optional_count("grad_accum", given["grad_accum"]),
        attn_implementation=one_of(
            "attn_implementation", attention, kernel_rules.ATTENTION_IMPLEMENTATIONS
        ),
        device=one_of("device", given["device"], kernel_rules.DEVICES),
    )
