"""Matches the names of modules against the lists of them in a `quantization_config`."""

import fnmatch
import re
from collections.abc import Sequence

from hwcfg._model.formulas import BadConfig

# Matching takes very long for a pattern that repeats a group, or has many parts of varying length.
_MOST_REPETITIONS, _MOST_OPTIONAL_PARTS, _LONGEST_PATTERN = 4, 8, 10_000
_LOOKS_LIKE_A_REGEX = re.compile(r"^re:|[\\$^(\[+]|\w\.\*$|^\.\*")
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def cannot_size(cause: str) -> BadConfig:
    return BadConfig(f"its 'quantization_config' cannot be sized, because {cause}")


class ModulePatterns:
    """A config's list of modules: dotted parts of names, globs, or "re:" and a regex."""

    def __init__(self, key: str, patterns: object) -> None:
        patterns = patterns or []
        if not isinstance(patterns, list | tuple) or not all(type(p) is str for p in patterns):
            raise cannot_size(f"its {key!r} is not a list of names")
        self._parts: set[str] = set()
        self._expressions = []
        self._by_layer: dict[str, set[tuple[str, ...]]] = {}
        for pattern in patterns:
            if _LOOKS_LIKE_A_REGEX.search(pattern) and not pattern.startswith("*"):
                self._expressions.append(_compiled(key, pattern.removeprefix("re:")))
            elif "*" in pattern:
                globs = (fnmatch.translate(f"*{pattern}{inside}") for inside in ("", ".*"))
                self._expressions += map(re.compile, globs)
            else:
                # A stack of experts counts as listed if any one of them is.
                part = "".join(_plain_name(pattern.strip(".")).partition(".experts")[:2])
                self._parts.add(part)
                if number := _LAYER_NUMBER.search(part):
                    around = part[: number.start()], part[number.end() :]
                    self._by_layer.setdefault(number[0], set()).add(around)
        self._lengths = {part.count(".") + 1 for part in self._parts}
        self._may_count = any(re.search(r"\d|\\d|\.\.", e.pattern) for e in self._expressions)

    def about_layers(self, count: int) -> Sequence[object]:
        """Returns values that are equal for the layers that these patterns treat alike."""
        if self._may_count:
            return range(count)
        if not self._by_layer:
            return [None] * count
        return [frozenset(self._by_layer.get(str(index), ())) for index in range(count)]

    def __contains__(self, name: str) -> bool:
        name = _plain_name(name)
        pieces = name.split(".") if self._parts else []
        for length in self._lengths:
            for start in range(len(pieces) - length + 1):
                if ".".join(pieces[start : start + length]) in self._parts:
                    return True
        if not self._expressions:
            return False
        names = [f"{name}.0.{matrix}" for matrix in ("up_proj", "w1")] * name.endswith("experts")
        names.append(name)
        nested = [n.replace("model.", "model.language_model.", 1) for n in names]
        names += [*nested, *(f"language_model.{n}" for n in names)]
        return any(expression.match(n) for expression in self._expressions for n in names)


def _plain_name(name: str) -> str:
    """A multimodal checkpoint and its model put "language_model" at different places in a name."""
    return name.replace("language_model.", "").replace("block_sparse_moe", "mlp")


def _compiled(key: str, pattern: str) -> re.Pattern[str]:
    repetitions = max(len(re.findall(r"[*+{]", branch)) for branch in pattern.split("|"))
    optional_parts = len(re.findall(r"(?<!\()\?", pattern))
    is_slow = repetitions > _MOST_REPETITIONS or optional_parts > _MOST_OPTIONAL_PARTS
    if is_slow or re.search(r"\)[*+{]", pattern) or len(pattern) > _LONGEST_PATTERN:
        raise cannot_size(f"the pattern {pattern[:40]!r} in its {key!r} is too complex")
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise cannot_size(
            f"the pattern {pattern[:40]!r} in its {key!r} is malformed ({error})"
        ) from None
