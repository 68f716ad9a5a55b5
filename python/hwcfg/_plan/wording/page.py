"""Lays a plan out for a person: as lines of text for a terminal, and as a notebook's table."""

import html
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from hwcfg._cost.step import MemoryEstimate
from hwcfg._plan.hardware.node import GIB
from hwcfg._plan.wording.reasons import Line

_WIDEST_BAR = 48
_NARROWEST_REASON = 28  # below this, a reason goes under its choice
_MOMENTS = {
    "forward": "in the forward pass",
    "loss": "in the loss's gradient",
    "backward": "in the backward pass",
    "embedding": "in the embedding's gradient",
    "optimizer": "in the optimizer's step",
    "loading": "in loading, before the weights are sharded",
}
_LISTS = {"remedy": "Any one of these would fit, cheapest first:", "assumption": "It assumes that:"}

Style = Literal["", "label", "strong", "part", "good", "bad", "warning"]
Row = list[tuple[str, Style]]
Bar = Callable[[float, int], str]  # of a fraction and a width


def _ascii_bar(fraction: float, width: int) -> str:
    return "#" * max(round(fraction * width), fraction > 0)


def _visible(text: str) -> str:
    """A config or a capture may hold characters that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def wrapped(lead: Row, text: str, width: int, indent: int, style: Style = "") -> Iterator[Row]:
    """`lead` and then `text`, whose later rows are indented. Nothing is cut off."""
    used = sum(len(piece) for piece, _ in lead)
    rows = textwrap.wrap(
        _visible(text),
        max(width, max(used, indent) + 1),
        initial_indent=" " * used,
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
    )
    yield [*lead, (rows[0][used:], style)]
    yield from ([(row, style)] for row in rows[1:])


class Page(NamedTuple):
    lines: Sequence[Line]
    memory: MemoryEstimate
    budget_bytes: int
    fits: bool

    def _of(self, *kinds: str) -> list[Line]:
        return [line for line in self.lines if line.kind in kinds]

    def _sizes(self) -> list[tuple[str, int, Style]]:
        return [
            *((name, size, "part") for name, size in self.memory.breakdown.items()),
            ("peak", self.memory.peak_bytes, "good" if self.fits else "bad"),
            ("budget", self.budget_bytes, "label"),
        ]

    def _memory_title(self) -> str:
        return f"Memory on each rank, at its peak {_MOMENTS[self.memory.peak_moment]}"

    def _conclusions(self) -> Iterator[tuple[str, Style, str]]:
        """Each as its label, the label's style, and its text."""
        for line in self._of("verdict"):
            yield (
                ("Fits: ", "good", line.text) if self.fits else ("Does not fit: ", "bad", line.text)
            )
        for line in self._of("fact", "warning"):
            label = line.name and f"{line.name}: "
            yield label, "warning" if line.kind == "warning" else "label", line.text

    def _lists(self) -> list[tuple[str, list[Line]]]:
        return [(title, lines) for kind, title in _LISTS.items() if (lines := self._of(kind))]

    def rows(self, width: int, bar: Bar = _ascii_bar) -> Iterator[Row]:
        for line in self._of("model"):
            yield from wrapped([(f"{line.name}: ", "strong")], line.text, width, 2)
            yield []
        yield from self._choice_rows(width)
        yield from wrapped([], self._memory_title(), width, 0, "strong")
        yield from self._memory_rows(width, bar)
        yield []
        for label, style, text in self._conclusions():
            yield from wrapped([(label, style)], text, width, 2)
        for title, lines in self._lists():
            yield []
            yield from wrapped([], title, width, 0, "strong")
            for line in lines:
                yield from wrapped([("  - ", "label")], line.text, width, 4)

    def _choice_rows(self, width: int) -> Iterator[Row]:
        choices = self._of("choice")
        if not choices:
            return
        names = max(len(line.name) for line in choices) + 2
        values = max(len(line.value) for line in choices) + 2
        for line in choices:
            if width - names - values >= _NARROWEST_REASON:
                lead: Row = [
                    (line.name.ljust(names), "label"),
                    (line.value.ljust(values), "strong"),
                ]
                yield from wrapped(lead, line.text, width, names + values)
                continue
            if len(line.name) + 1 + len(line.value) <= width:
                yield [(f"{line.name} ", "label"), (line.value, "strong")]
            else:
                yield [(line.name, "label")]
                yield [(f"  {line.value}", "strong")]
            yield from wrapped([("  ", "")], line.text, width, 2)
        yield []

    def _memory_rows(self, width: int, bar: Bar) -> Iterator[Row]:
        scale = max(self.memory.peak_bytes, self.budget_bytes)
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
            return html.escape(_visible(text))

        def table(rows: Iterator[Sequence[str]]) -> str:
            cell = '<td style="text-align:left">{}</td>'
            body = ("<tr>" + "".join(map(cell.format, row)) + "</tr>" for row in rows)
            return f"<table>{''.join(body)}</table>"

        def meter(size: int) -> str:
            scale = max(self.memory.peak_bytes, self.budget_bytes)
            return f'<meter value="{size / scale:.3f}" style="width:20em"></meter>'

        def items(lines: list[Line]) -> str:
            return "".join(f"<li>{safe(line.text)}</li>" for line in lines)

        parts = (
            *(f"<p><b>{line.name}:</b> {safe(line.text)}</p>" for line in self._of("model")),
            table((c.name, f"<b>{safe(c.value)}</b>", safe(c.text)) for c in self._of("choice")),
            f"<p><b>{self._memory_title()}</b></p>",
            table((name, f"{size / GIB:,.2f} GiB", meter(size)) for name, size, _ in self._sizes()),
            *(f"<p><b>{label}</b>{safe(text)}</p>" for label, _, text in self._conclusions()),
            *(f"<p><b>{title}</b></p><ol>{items(lines)}</ol>" for title, lines in self._lists()),
        )
        return "\n".join(parts)
