"""Reads `tokens`, the length of a whole run."""

import re

from hwcfg._base.arguments import whole_number
from hwcfg._base.keyword_error import KeywordError

_MOST_TOKENS = 10**18
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_NUMBER = r"(?ai)(\d[\d,_]{0,30}(?:\.\d{0,15})?|\.\d{1,15})(e\+?\d\d?)? *([kmbt]?)"
_GROUPED = r"\d{1,3}(,\d{3})+(\.\d*)?"


def read_tokens(value: object) -> int | None:
    """Takes a whole number, a float such as 2e9, or text such as "2B" or "1.4T"."""
    if value is None:
        return None
    if isinstance(value, str | float):
        tokens = _from_text(str(value).strip())
    else:
        tokens = whole_number("tokens", value)
    if not 1 <= tokens <= _MOST_TOKENS:
        raise KeywordError(
            "{tokens} must be a whole number from 1 to 1e18, such as 2000000, 500M, 2B or 1.4T, "
            "not {given}",
            given=repr(value)[:40] if abs(tokens) < 1e30 else "a larger one",
        )
    return tokens


def _from_text(text: str) -> int:
    """Returns 0 for anything but a whole number. In "1,5B", the comma could mean two things."""
    parts = re.fullmatch(_NUMBER, text)
    if not parts or ("," in parts[1] and not re.fullmatch(_GROUPED, parts[1])):
        return 0
    whole, _, decimals = re.sub("[,_]", "", parts[1]).partition(".")
    scale = 10 ** int(parts[2][1:] if parts[2] else 0) * _SUFFIXES[parts[3].lower()]
    tokens, remainder = divmod(int(whole + decimals) * scale, 10 ** len(decimals))
    return 0 if remainder else int(tokens)
