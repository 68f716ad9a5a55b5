"""Lays a plan out for a person: as lines of text for a terminal, and as a notebook's table."""

import html
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from hwcfg._base.printable import escaped
from hwcfg._base.units import GIB
from hwcfg._plan.wording.reason import Reason

_WIDEST_BAR = 48
_NARROWEST_REASON = 28  # With fewer columns than this, a reason goes below its choice.
_MOMENTS = {
    "forward": "in the forward pass",
    "loss": "while computing the loss's gradient",
    "backward": "in the backward pass",
    "embedding": "while computing the embedding's gradient",
    "optimizer": "in the optimizer's step",
    "reference": "while computing the reference's log-probabilities",
    "generation": "while generating completions",
    "prompt": "in the prompt's forward pass",
    "decoding": "while generating the last token",
    "serving": "with every request at its full length",
    "loading": "while loading the model",
    "evaluation": "in an evaluation",
    "saving": "while saving a checkpoint",
}
_LIST_TITLES = {
    "remedy": "Any one of these changes would make it fit, cheapest first:",
    "assumption": "The plan assumes that:",
}

Style = Literal["", "label", "strong", "part", "good", "bad", "warning"]
StyledRow = list[tuple[str, Style]]
Bar = Callable[[float, int], str]  # It draws a fraction of a width.


def _ascii_bar(fraction: float, width: int) -> str:
    return "#" * max(round(fraction * width), fraction > 0)


def wrapped(
    lead: StyledRow, text: str, width: int, indent: int, style: Style = ""
) -> Iterator[StyledRow]:
    """Yields `lead` followed by `text`, wrapped into rows that are indented after the first."""
    used = sum(len(piece) for piece, _ in lead)
    rows = textwrap.wrap(
        escaped(text),
        max(width, max(used, indent) + 1),
        initial_indent=" " * used,
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
    )
    yield [*lead, (rows[0][used:] if rows else "", style)]
    yield from ([(row, style)] for row in rows[1:])


class Page(NamedTuple):
    """`where` and `peak_moment` say whose memory `breakdown` is, and when."""

    reasons: Sequence[Reason]
    where: str
    peak_moment: str
    breakdown: Mapping[str, int]
    peak_bytes: int
    budget_bytes: int
    fits: bool

    def _of_kind(self, kind: str) -> list[Reason]:
        return [reason for reason in self.reasons if reason.kind == kind]

    def _sizes(self) -> list[tuple[str, int, Style]]:
        return [
            *((name, size, "part") for name, size in self.breakdown.items()),
            ("peak", self.peak_bytes, "good" if self.fits else "bad"),
            ("budget", self.budget_bytes, "label"),
        ]

    def _memory_title(self) -> str:
        return f"Memory {self.where}, at its peak {_MOMENTS[self.peak_moment]}"

    def _verdict(self) -> tuple[str, str]:
        """Returns the verdict's label and its text."""
        label = "Fits" if self.fits else "Does not fit"
        texts = [reason.text for reason in self._of_kind("verdict")]
        return (f"{label}: ", texts[0]) if texts else (label, "")

    def _notes(self, kind: str) -> list[tuple[str, str]]:
        """Returns the label and the text of each reason of one kind."""
        prefix = "Warning about " if kind == "warning" else ""
        return [(r.name and f"{prefix}{r.name}: ", r.text) for r in self._of_kind(kind)]

    def rows(self, width: int, bar: Bar = _ascii_bar) -> Iterator[StyledRow]:
        """Yields the verdict first, and then the other sections with a blank row before each."""

        def notes(kind: str, style: Style) -> Iterator[StyledRow]:
            for label, text in self._notes(kind):
                yield from wrapped([(label, style)], text, width, 2)

        def bullets(kind: str) -> Iterator[StyledRow]:
            if reasons := self._of_kind(kind):
                yield from wrapped([], _LIST_TITLES[kind], width, 0, "strong")
            for reason in reasons:
                yield from wrapped([("  - ", "label")], reason.text, width, 4)

        label, text = self._verdict()
        yield from wrapped([(label, "good" if self.fits else "bad")], text, width, 2)
        for section in (
            bullets("remedy"),
            notes("warning", "warning"),
            notes("model", "strong"),
            self._choice_rows(width),
            self._memory_rows(width, bar),
            notes("fact", "label"),
            bullets("assumption"),
        ):
            if rows := list(section):
                yield from ([], *rows)

    def _choice_rows(self, width: int) -> Iterator[StyledRow]:
        choices = self._of_kind("choice")
        if not choices:
            return
        names = max(len(choice.name) for choice in choices) + 2
        values = max(len(choice.value) for choice in choices) + 2
        for choice in choices:
            if width - names - values >= _NARROWEST_REASON:
                lead: StyledRow = [
                    (choice.name.ljust(names), "label"),
                    (choice.value.ljust(values), "strong"),
                ]
                yield from wrapped(lead, choice.text, width, names + values)
                continue
            if len(choice.name) + 1 + len(choice.value) <= width:
                yield [(f"{choice.name} ", "label"), (choice.value, "strong")]
            else:
                yield [(choice.name, "label")]
                yield [(f"  {choice.value}", "strong")]
            yield from wrapped([("  ", "")], choice.text, width, 2)

    def _memory_rows(self, width: int, bar: Bar) -> Iterator[StyledRow]:
        yield from wrapped([], self._memory_title(), width, 0, "strong")
        scale = max(self.peak_bytes, self.budget_bytes)
        digits = len(f"{scale / GIB:,.2f}")
        for name, size, style in self._sizes():
            label = f"{name:<13}{size / GIB:>{digits},.2f} GiB"
            room = min(width - len(label) - 2, _WIDEST_BAR)
            drawn = bar(size / scale, room) if room > 0 else ""
            yield [(label, ""), (f"  {drawn}" if drawn else "", style)]

    def text(self, width: int) -> str:
        return "\n".join("".join(piece for piece, _ in row) for row in self.rows(width))

    def html(self) -> str:
        def safe(text: str) -> str:
            return html.escape(escaped(text))

        def table(rows: Iterator[Sequence[str]]) -> str:
            cell = '<td style="text-align:left">{}</td>'
            body = ("<tr>" + "".join(map(cell.format, row)) + "</tr>" for row in rows)
            return f"<table>{''.join(body)}</table>"

        def meter(size: int) -> str:
            scale = max(self.peak_bytes, self.budget_bytes)
            return f'<meter value="{size / scale:.3f}" style="width:20em"></meter>'

        def notes(pairs: list[tuple[str, str]]) -> str:
            return "".join(f"<p><b>{safe(label)}</b>{safe(text)}</p>" for label, text in pairs)

        def bullets(kind: str) -> str:
            items = "".join(f"<li>{safe(reason.text)}</li>" for reason in self._of_kind(kind))
            return items and f"<p><b>{_LIST_TITLES[kind]}</b></p><ol>{items}</ol>"

        choices = self._of_kind("choice")
        sections = (
            notes([self._verdict()]),
            bullets("remedy"),
            notes(self._notes("warning")),
            notes(self._notes("model")),
            table((c.name, f"<b>{safe(c.value)}</b>", safe(c.text)) for c in choices),
            f"<p><b>{self._memory_title()}</b></p>",
            table((name, f"{size / GIB:,.2f} GiB", meter(size)) for name, size, _ in self._sizes()),
            notes(self._notes("fact")),
            bullets("assumption"),
        )
        return "\n".join(filter(None, sections))
