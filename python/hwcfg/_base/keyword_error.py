"""A ValueError that names keywords, which the command line can show as flags instead."""

from collections.abc import Callable


class KeywordError(ValueError):
    """Its message is a format string, in which a field with no value is the name of a keyword.

    `KeywordError("{seq_len} is {n}", n=0)` reads "seq_len is 0" in Python, and "--seq-len is 0"
    on the command line.
    """

    def __init__(self, template: str, **values: object) -> None:
        self._template, self._values = template, values
        super().__init__(self.message(str))

    def message(self, spell_keyword: Callable[[str], str]) -> str:
        """Returns the message, with each keyword spelled by the given function."""

        class Fields(dict[str, object]):
            def __missing__(self, keyword: str) -> str:
                return spell_keyword(keyword)

        return self._template.format_map(Fields(self._values))

    def __reduce__(self) -> tuple[type[ValueError], tuple[str]]:
        return ValueError, (str(self),)


def field(keyword: str) -> str:
    """Returns the field for a keyword, for a template that is built at run time."""
    return f"{{{keyword}}}"
