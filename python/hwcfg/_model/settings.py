"""The training settings that memory depends on, checked once."""

from collections.abc import Iterable
from typing import Any, Final, Literal, get_args

from hwcfg._base import Record
from hwcfg._base.arguments import finite_number, whole_number
from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._model.checks import count, flag, one_of, zero_stage

Precision = Literal["32-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"]
Optimizer = Literal["adamw", "adamw-foreach", "adamw-8bit", "adafactor"]
Loss = Literal["plain", "fused", "chunked"]
Quantization = Literal["nf4", "nf4-double"]
Attention = Literal["sdpa", "flash_attention_2", "flash_attention_3", "eager"]
Device = Literal["cuda", "mps", "cpu"]
Method = Literal["auto", "formula", "trace"]

PRECISIONS: tuple[Precision, ...] = get_args(Precision)
OPTIMIZERS: tuple[Optimizer, ...] = get_args(Optimizer)
LOSSES: tuple[Loss, ...] = get_args(Loss)
QUANTIZATIONS: tuple[Quantization, ...] = get_args(Quantization)
ATTENTION_IMPLEMENTATIONS: tuple[Attention, ...] = get_args(Attention)
DEVICES: tuple[Device, ...] = get_args(Device)
METHODS: tuple[Method, ...] = get_args(Method)

ALL_LINEAR: Final = "all-linear"
LoraTargets = Literal["all-linear"] | tuple[str, ...]


class Settings(Record):
    """Keywords of estimate_memory(), and what a plan knows besides. Made by read_settings()."""

    seq_len: int | None = None  # None where an example gives the inputs
    precision: Precision = "bf16-mixed"
    checkpointing: bool = False
    zero: int = 0
    world_size: int = 1
    fsdp_version: int | None = 2  # None for whichever needs more
    grad_accum: int | None = None  # None for some number above 1
    optimizer: Optimizer = "adamw"
    loss: Loss = "plain"
    keep_logits: bool = False
    lora_rank: int | None = None
    lora_targets: LoraTargets = "all-linear"
    lora_dropout: float = 0.0
    quantization: Quantization | None = None
    attention_mask: bool = True
    attn_implementation: Attention = "sdpa"
    device: Device = "cuda"
    flash_sdpa: bool = True  # SDPA has its flash kernel, which NVIDIA's cards have from Ampere on
    mask_may_be_dropped: bool = False  # some batches may turn out to have no padding
    always_ddp: bool = False  # DistributedDataParallel wraps the model even for one rank

    @property
    def ddp(self) -> bool:
        return (self.world_size > 1 or self.always_ddp) and not self.zero


def read_settings(
    *,
    seq_len: object = None,
    precision: object = "bf16-mixed",
    checkpointing: object = False,
    zero: object = 0,
    world_size: object = 1,
    fsdp_version: object = 2,
    grad_accum: object = None,
    optimizer: object = "adamw",
    loss: object = "plain",
    keep_logits: object = False,
    lora_rank: object = None,
    lora_targets: object = None,
    lora_dropout: object = None,
    quantization: object = None,
    attention_mask: object = True,
    attn_implementation: object = "sdpa",
    device: object = "cuda",
    flash_sdpa: bool = True,
    mask_may_be_dropped: bool = False,
    always_ddp: bool = False,
) -> Settings:
    """Checks a user's values, each alone and against the others."""
    settings = Settings(
        seq_len=None if seq_len is None else count("seq_len", seq_len),
        precision=one_of("precision", precision, PRECISIONS),
        checkpointing=flag("checkpointing", checkpointing),
        zero=zero_stage(zero),
        world_size=count("world_size", world_size),
        fsdp_version=_fsdp_version(fsdp_version),
        grad_accum=None if grad_accum is None else count("grad_accum", grad_accum),
        optimizer=one_of("optimizer", optimizer, OPTIMIZERS),
        loss=one_of("loss", loss, LOSSES),
        keep_logits=flag("keep_logits", keep_logits),
        lora_rank=None if lora_rank is None else count("lora_rank", lora_rank),
        lora_targets=ALL_LINEAR if lora_targets is None else _lora_targets(lora_targets),
        lora_dropout=0.0 if lora_dropout is None else _lora_dropout(lora_dropout),
        quantization=(
            None if quantization is None else one_of("quantization", quantization, QUANTIZATIONS)
        ),
        attention_mask=flag("attention_mask", attention_mask),
        attn_implementation=one_of(
            "attn_implementation", attn_implementation, ATTENTION_IMPLEMENTATIONS
        ),
        device=one_of("device", device, DEVICES),
        flash_sdpa=flash_sdpa,
        mask_may_be_dropped=mask_may_be_dropped,
        always_ddp=always_ddp,
    )
    if cause := contradiction(settings):
        raise KeywordError(cause)
    return settings


def contradiction(settings: Settings) -> str | None:
    """Why these settings cannot run together, if they cannot, as a KeywordError's template."""

    def given(name: str) -> str:
        return f"{field(name)}={getattr(settings, name)!r}"

    if not settings.lora_rank:
        if settings.quantization:
            return f"{given('quantization')} needs {{lora_rank}}: packed weights cannot be trained"
        if settings.lora_targets != ALL_LINEAR:
            return "{lora_targets} needs {lora_rank}: without it there are no adapters"
        if settings.lora_dropout:
            return "{lora_dropout} needs {lora_rank}: without it there are no adapters"
    if settings.loss == "chunked":
        if settings.keep_logits:
            return "{keep_logits} contradicts {loss}='chunked', which makes no whole logits"
        if "lm_head" in settings.lora_targets:
            return "{loss}='chunked' bypasses the adapter that {lora_targets} puts on 'lm_head'"
    if settings.attn_implementation.startswith("flash") and settings.precision == "32-true":
        return f"{given('attn_implementation')} needs 16-bit inputs, not {given('precision')}"
    return None


def _fsdp_version(value: object) -> int | None:
    version = None if value is None else whole_number("fsdp_version", value)
    if version not in (None, 1, 2):
        raise ValueError(f"fsdp_version must be 1, 2 or None, not {version}")
    return version


def _lora_targets(value: object) -> LoraTargets:
    if isinstance(value, str):
        if value == ALL_LINEAR:
            return "all-linear"
        # peft would take it for a regular expression.
        raise ValueError(
            f"lora_targets must be {ALL_LINEAR!r} or a list of module names, "
            f"such as ['q_proj', 'v_proj'], not {value!r}"
        )
    names: list[Any] = list(value) if isinstance(value, Iterable) else [value]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"lora_targets must be module names, not {type(name).__name__}")
    if not names:
        raise ValueError("lora_targets must name at least one module")
    if names == [ALL_LINEAR]:
        return "all-linear"
    # A set, as LoraConfig holds them, has another order in each process.
    return tuple(sorted(names) if isinstance(value, set | frozenset) else dict.fromkeys(names))


def _lora_dropout(value: object) -> float:
    probability = finite_number("lora_dropout", value, allow_zero=True)
    if probability >= 1:
        raise ValueError(f"lora_dropout must be a probability below 1, not {probability:g}")
    return probability
