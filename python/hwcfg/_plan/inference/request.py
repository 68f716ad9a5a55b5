"""What the caller of plan_inference() asks for."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

from hwcfg._base.arguments import count, finite_number, one_of
from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._model.kernel_rules import ATTENTION_IMPLEMENTATIONS, Attention
from hwcfg._model.language_model import LanguageModel, describe_language_model

Engine = Literal["transformers", "vllm"]
Dtype = Literal["bfloat16", "float16", "float32"]
KvDtype = Dtype | Literal["fp8"]

ENGINES: tuple[Engine, ...] = get_args(Engine)
DTYPES: tuple[Dtype, ...] = get_args(Dtype)
KV_DTYPES: tuple[KvDtype, ...] = (*DTYPES, "fp8")
ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
DEFAULT_GPU_MEMORY_UTILIZATION = 0.9
MEASURE = "measure"

_SYNONYMS = {
    **dict.fromkeys(("fp16", "half"), "float16"),
    **dict.fromkeys(("fp32", "float"), "float32"),
    **dict.fromkeys(("fp8_e4m3", "float8_e4m3fn"), "fp8"),
    "bf16": "bfloat16",
}
_BANDWIDTHS = (1e8, 1e15)
_ENGINE_KEYWORDS = {"attn_implementation": "transformers", "gpu_memory_utilization": "vllm"}


class Request(NamedTuple):
    """The fields are plan_inference()'s keywords. None leaves a choice to the plan."""

    model: LanguageModel
    context: int
    concurrency: int = 1
    engine: Engine = "transformers"
    prompt_len: int | None = None
    dtype: Dtype | None = None
    kv_dtype: KvDtype | None = None
    attn_implementation: Attention | None = None
    gpu_memory_utilization: float | None = None

    @property
    def longest_prompt(self) -> int:
        """By default, a prompt leaves room for only one new token."""
        return min(self.prompt_len or self.context, self.context - 1)

    def exceeded_positions(self) -> int | None:
        """Returns the model's limit if the context is past it. vLLM does not add YaRN's range."""
        stated, with_yarn, _ = self.model.positions
        limit = (self.engine == "transformers" and with_yarn) or stated
        limit = self.model.description.max_positions or limit
        return limit if limit and self.context > limit else None


def _dtype(name: str, value: object, choices: tuple[str, ...]) -> str | None:
    if type(value).__name__ == "dtype":
        value = str(value)
    if isinstance(value, str):
        value = value.strip().lower().removeprefix("torch.")
        value = _SYNONYMS.get(value, value)
    return None if value == "auto" else one_of(name, value, choices)


def _utilization(name: str, value: object) -> float:
    if (share := finite_number(name, value)) > 1:
        raise KeywordError(f"{field(name)} is a share of at most 1, not {share:g}")
    return share


_VALIDATORS: dict[str, Any] = {
    "context": lambda name, value: count(name, value, minimum=2),
    "concurrency": count,
    "engine": lambda name, value: one_of(name, value, ENGINES),
    "prompt_len": count,
    "dtype": lambda name, value: _dtype(name, value, DTYPES),
    "kv_dtype": lambda name, value: _dtype(name, value, KV_DTYPES),
    "attn_implementation": lambda name, value: one_of(name, value, ATTENTION_IMPLEMENTATIONS),
    "gpu_memory_utilization": _utilization,
}


def read_request(keywords: Mapping[str, Any]) -> Request:
    """Validates the keywords that are not about hardware. `model` and `context` are required."""
    given = (name for name in _VALIDATORS if name == "context" or keywords.get(name) is not None)
    values = {name: _VALIDATORS[name](name, keywords[name]) for name in given}
    for name, engine in _ENGINE_KEYWORDS.items():
        if name in values and values.get("engine", "transformers") != engine:
            raise KeywordError(f"{field(name)} is a setting of {field('engine')}={engine!r}")
    if values.get("prompt_len", 0) >= values["context"]:
        raise KeywordError(
            "{prompt_len} must be less than {context}, which also has the generated tokens"
        )
    model = describe_language_model(keywords["model"], keywords.get("method", "auto"))
    request = Request(model, **values)
    if limit := request.exceeded_positions():
        raise KeywordError(
            "{context}={tokens} is past the {limit:,} positions of this model",
            tokens=request.context,
            limit=limit,
        )
    return request


def read_bandwidth(value: object) -> float | str | None:
    """Returns `memory_bandwidth`, which is a rate, MEASURE or None."""
    if value is None or value == MEASURE:
        return None if value is None else MEASURE
    usage = f"{field('memory_bandwidth')} must be {MEASURE!r} or bytes a second, such as 400e9"
    if isinstance(value, str):
        raise KeywordError(usage)
    if not _BANDWIDTHS[0] <= (rate := finite_number("memory_bandwidth", value)) <= _BANDWIDTHS[1]:
        raise KeywordError(f"{usage}, not {rate:g}")
    return rate
