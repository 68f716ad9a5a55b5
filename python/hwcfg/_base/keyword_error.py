"""An error about plan()'s keywords, which the command words with its flags."""

from collections.abc import Callable


class KeywordError(ValueError):
    """In `template`, a field that is not among the `values` stands for the keyword of its name."""

    def __init__(self, template: str, **values: object) -> None:
        self._template, self._values = template, values
        super().__init__(self.worded(str))

    def worded(self, spell: Callable[[str], str]) -> str:
        """The message, with each keyword as `spell` gives it."""

        class Fields(dict[str, object]):
            def __missing__(self, keyword: str) -> str:
                return spell(keyword)

        return self._template.format_map(Fields(self._values))

    def __reduce__(self) -> tuple[type[ValueError], tuple[str]]:
        return ValueError, (str(self),)


def field(keyword: str) -> str:
    """A keyword's place in a template."""
    return f"{{{keyword}}}"
