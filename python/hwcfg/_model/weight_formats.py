"""The size of each weight in a checkpoint that is quantized already, from its config.

Where it is in doubt whether a weight is quantized, it is taken not to be, which errs high.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hwcfg._model.description import FLOAT32, Parameter
from hwcfg._model.module_patterns import ModulePatterns, cannot_size
from hwcfg._model.quantization_config import (
    NF4_SCALES_PER_NESTED_SCALE,
    NF4_WEIGHTS_PER_SCALE,
    loads_in_bits,
)

Settings = Mapping[str, Any]

_HALF = 2  # the bytes of a 16-bit scale
_MATRICES = ("linear", "experts")


class Encoding(NamedTuple):
    """How the elements of a matrix are stored.

    Attributes:
        bits: The bits of each weight.
        group: The inputs that share a scale, or None if all do.
        rows: The outputs that share a scale, or None if all do.
        scale_bytes: The bytes of a scale, with its zero point.
        index_bytes: The bytes for each input, in a table that gives its group.
    """

    bits: int
    group: int | None
    rows: int | None = 1
    scale_bytes: float = _HALF
    index_bytes: int = 0

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        experts, outputs, inputs = (1, *shape)[-3:]
        scales = -(-outputs // (self.rows or outputs)) * -(-inputs // (self.group or inputs))
        one = outputs * inputs * self.bits / 8 + scales * self.scale_bytes
        return experts * round(one + inputs * self.index_bytes)


class _Rule(NamedTuple):
    encoding: Encoding | None
    roles: tuple[str, ...] = _MATRICES
    targets: ModulePatterns | None = None  # None is every module with one of the roles.


class WeightFormat(NamedTuple):
    """A checkpoint's quantization.

    Attributes:
        method: The config's quant_method.
        name: The format in words, such as "4-bit GPTQ".
        rules: The first rule that matches a parameter gives its encoding.
        skipped: The modules that are not quantized.
        has_fp8_cache: Whether it was calibrated for a cache in FP8, which vLLM then uses.
    """

    method: str
    name: str
    rules: tuple[_Rule, ...]
    skipped: ModulePatterns
    has_fp8_cache: bool = False

    def encoding_of(self, name: str, parameter: Parameter) -> Encoding | None:
        """`name` is the full name of the parameter's module."""
        for encoding, roles, targets in self.rules:
            if parameter.role in roles and (targets is None or name in targets):
                return None if name in self.skipped else encoding
        return None

    def about_layers(self, count: int) -> list[object]:
        """Returns values that are equal for the layers that are quantized alike."""
        lists = (self.skipped, *(rule.targets for rule in self.rules if rule.targets))
        return [*zip(*(patterns.about_layers(count) for patterns in lists), strict=True)]


def _whole(settings: Settings, key: str, default: int | None, allowed: range) -> int:
    value = default if settings.get(key) is None else settings[key]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or value not in allowed:
        limits = f"from {allowed[0]} to {allowed[-1]}"
        raise cannot_size(f"its {key!r} must be a whole number {limits}, not {str(value)[:40]}")
    return value


def _bits(settings: Settings, key: str, default: int | None = None) -> int:
    return _whole(settings, key, default, range(1, 9))


def _group(settings: Settings, default: int) -> int | None:
    return max(_whole(settings, "group_size", default, range(-1, 1 << 24)), 0) or None


def _block(key: str, size: object) -> Encoding:
    """Returns FP8 with one float32 scale for each block of a matrix."""
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise cannot_size(f"its {key!r} is not a pair of numbers")
    rows, group = (_whole({key: n}, key, None, range(1, 1 << 24)) for n in size)
    return Encoding(8, group, rows, FLOAT32)


_Reading = tuple[str, tuple[_Rule, ...]]  # WeightFormat's name and rules
_FP8_BY_ROW = Encoding(8, None, scale_bytes=FLOAT32)


def _fp8(settings: Settings) -> _Reading:
    size = settings.get("weight_block_size")
    return "FP8", (_Rule(_block("weight_block_size", size) if size else _FP8_BY_ROW),)


def _fbgemm_fp8(settings: Settings) -> _Reading:
    return "FP8", (_Rule(_FP8_BY_ROW),)


def _mxfp4(settings: Settings) -> _Reading:
    return "MXFP4", (_Rule(Encoding(4, 32, scale_bytes=1), ("experts",)),)


def _bitsandbytes(settings: Settings) -> _Reading:
    if loads_in_bits(settings, 4):
        is_nested = settings.get("bnb_4bit_use_double_quant")
        scale_bytes = 1 + FLOAT32 / NF4_SCALES_PER_NESTED_SCALE if is_nested else FLOAT32
        encoding = Encoding(4, NF4_WEIGHTS_PER_SCALE, scale_bytes=scale_bytes)
    elif loads_in_bits(settings, 8):
        encoding = Encoding(8, None, scale_bytes=FLOAT32)
    else:
        raise cannot_size("it has no 'quant_method', 'load_in_4bit' or 'load_in_8bit'")
    return f"{encoding.bits}-bit bitsandbytes", (_Rule(encoding, ("linear",)),)


def _awq(settings: Settings) -> _Reading:
    bits = _bits(settings, "bits" if "bits" in settings else "w_bit", 4)
    encoding = Encoding(bits, _group(settings, 128), scale_bytes=_HALF + bits / 8)
    return f"{bits}-bit AWQ", (_Rule(encoding),)


def _gptq(settings: Settings) -> _Reading:
    def encoding(values: Settings) -> Encoding:
        bits = _bits(values, "bits")
        return Encoding(bits, _group(values, 128), scale_bytes=_HALF + bits / 8, index_bytes=4)

    roles = (*_MATRICES, "head") if settings.get("lm_head") else _MATRICES
    rules = []
    # A key of `dynamic` is a regex. With "-:" before it, its modules are not quantized.
    for key, changes in _object(settings, "dynamic").items():
        own = None if key[:2] == "-:" else encoding({**settings, **_object({key: changes}, key)})
        targets = ModulePatterns("dynamic", ["re:" + re.sub(r"^[-+]:", "", key)])
        rules.append(_Rule(own, roles, targets))
    only = settings.get("modules_in_block_to_quantize")
    if isinstance(only, list) and all(isinstance(names, list) for names in only):
        only = [name for names in only for name in names]
    targets_or_all = ModulePatterns("modules_in_block_to_quantize", only) if only else None
    usual = encoding(settings)
    return f"{usual.bits}-bit GPTQ", (*rules, _Rule(usual, roles, targets_or_all))


def _compressed_tensors(settings: Settings) -> _Reading:
    if _object(settings, "sparsity_config").get("format", "dense") != "dense":
        raise cannot_size("its weights are sparse")
    by_name, by_class, names = [], [], set()
    for key in (groups := _object(settings, "config_groups")):
        group = _object(groups, key)
        weights = _object(group, "weights")
        if not weights or (group.get("format") or settings.get("format")) == "dense":
            continue
        encoding, is_float = _compressed_encoding(weights), weights.get("type") == "float"
        names.add(f"{'FP' if is_float else 'INT'}{encoding.bits}")
        targets = group.get("targets")
        patterns = ModulePatterns("targets", targets)
        by_name.append(_Rule(encoding, (*_MATRICES, "head"), patterns))
        if "Linear" in (targets or ()):
            by_class.append(_Rule(encoding, (*_MATRICES, "head")))
    return f"{' and '.join(sorted(names)) or 'dense'} compressed-tensors", (*by_name, *by_class)


def _compressed_encoding(weights: Settings) -> Encoding:
    bits, strategy = _bits(weights, "num_bits", 8), weights.get("strategy")
    if strategy == "block":
        return _block("block_structure", weights.get("block_structure"))
    group = _group(weights, -1)
    # 4-bit floats, which are NVFP4 or MXFP4, have scales of one byte.
    scale_bytes: float = 1 if (bits, weights.get("type")) == (4, "float") else _HALF
    scale_bytes += 0 if weights.get("symmetric", True) else bits / 8
    index_bytes = 4 if weights.get("actorder") in ("group", True) else 0
    return Encoding(bits, group, None if strategy == "tensor" else 1, scale_bytes, index_bytes)


def _object(settings: Settings, key: str) -> Settings:
    value = settings.get(key) or {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise cannot_size(f"its {key[:40]!r} is not an object")
    return value


# For each quant_method: its reader, and the keys under which it lists the unquantized modules.
_METHODS: dict[str, tuple[Callable[[Settings], _Reading], tuple[str, ...]]] = {
    "awq": (_awq, ("modules_to_not_convert",)),
    "bitsandbytes": (_bitsandbytes, ("llm_int8_skip_modules",)),
    "compressed-tensors": (_compressed_tensors, ("ignore",)),
    "fbgemm_fp8": (_fbgemm_fp8, ("modules_to_not_convert",)),
    "fp8": (_fp8, ("modules_to_not_convert", "ignored_layers")),
    "gptq": (_gptq, ("modules_to_not_convert",)),
    "mxfp4": (_mxfp4, ("modules_to_not_convert",)),
}


def read_weight_format(settings: Settings) -> WeightFormat:
    """Takes a `quantization_config`. Raises BadConfig if it is not one that can be sized."""
    method = settings.get("quant_method") or "bitsandbytes"
    method = str(getattr(method, "value", method)).strip().lower()  # transformers has an enum.
    if method not in _METHODS:
        raise cannot_size(f"its quant_method {method[:40]!r} is not one of {', '.join(_METHODS)}")
    read, keys = _METHODS[method]
    key = next((key for key in keys if settings.get(key)), keys[0])
    has_fp8_cache = method == "compressed-tensors" and bool(settings.get("kv_cache_scheme"))
    skipped = ModulePatterns(key, settings.get(key))
    return WeightFormat(method, *read(settings), skipped, has_fp8_cache)
