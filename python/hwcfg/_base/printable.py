"""Makes text from users and files safe to print."""

import re

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(value: object) -> str:
    """Returns str(value) with the control characters that a terminal would act on escaped."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value))
