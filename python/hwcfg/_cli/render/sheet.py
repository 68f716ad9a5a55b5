"""A page of styled text that wraps to the terminal's width and has no trailing spaces."""

import re
import textwrap

from rich.text import Text

from hwcfg._base.printable import escaped
from hwcfg._cli.render.terminal import console, write

_MIN_WIDTH, _MAX_WIDTH = 16, 88
# If fewer columns than this remain beside a label, the text goes below the label.
_MIN_BODY_WIDTH = 20
_LABEL_WIDTH, _INDENT = 12, 4
_TO_ASCII = str.maketrans({"µ": "u", "·": "|", "•": "-", "\N{MULTIPLICATION SIGN}": "x", "±": "~"})
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[KMG]i?B|microseconds)")
_NBSP = "\N{NO-BREAK SPACE}"
# Text, or a pair of text and its Rich style.
Piece = str | tuple[str, str]


def keep_together(text: str) -> str:
    """Marks text so that Sheet.hanging() wraps inside it only if it is wider than a line."""
    return text.replace(" ", _NBSP)


class Sheet:
    """Collects a page line by line, and prints it in show(). All text is made safe to print."""

    def __init__(self) -> None:
        self._console = console()
        self.width = max(min(self._console.width, _MAX_WIDTH), _MIN_WIDTH)
        self._lines: list[Text] = []

    def line(self, *pieces: Piece) -> None:
        """Adds one line made of the pieces. It is wrapped only at the terminal's edge."""
        text = Text()
        for piece in pieces:
            content, style = (piece, "") if isinstance(piece, str) else piece
            if not self._console.encoding.startswith("utf"):
                content = content.translate(_TO_ASCII)
            text.append(escaped(content), style)
        text.rstrip()
        edge = max(self._console.width, self.width)
        for row in text.wrap(self._console, edge) if text.cell_len > edge else [text]:
            row.rstrip()
            self._lines.append(row)

    def heading(self, title: str, columns: str = "") -> None:
        """Adds a blank line and a title, with dimmed column headers after the title."""
        self.line()
        self.line((title, "bold cyan"), (columns, "dim"))

    def hanging(self, lead: str, body: str, style: str = "", lead_style: str = "dim") -> None:
        """Adds `body` as a paragraph with a hanging indent, to the right of the label `lead`."""
        if len(lead) > max(self.width - _MIN_BODY_WIDTH, _INDENT):
            if lead.strip():
                self.line((lead, lead_style))
            lead = " " * _INDENT
        body_width = self.width - len(lead)
        words = (
            word if len(word) <= body_width else word.replace(_NBSP, " ")
            for word in escaped(body).split(" ")
        )
        for row in textwrap.wrap(" ".join(words), body_width, break_on_hyphens=False):
            self.line((lead, lead_style), (row.replace(_NBSP, " "), style))
            lead = " " * len(lead)

    def field(self, label: str, *parts: object, style: str = "") -> None:
        """Adds a label and its comma-separated parts, without those that are false or empty."""
        shown = (keep_together(str(part)) for part in parts if part)
        lead = f"  {label} ".ljust(_LABEL_WIDTH)
        self.hanging(lead, ", ".join(shown) or "unknown", style)

    def bullet(self, sentence: str, style: str = "") -> None:
        self.hanging("  • ", _SPACE_BEFORE_UNIT.sub(_NBSP, sentence), style)

    def show(self) -> None:
        page = Text("\n").join(self._lines)
        if self._console.is_terminal:
            self._console.print(page, soft_wrap=True)
        else:
            write(f"{page.plain}\n")
