"""Lines of styled text that wrap to the terminal and carry no trailing blanks when pasted."""

import re
import textwrap

from rich.text import Text

from hwcfg._cli.render.terminal import console, plain, write

_NARROWEST, _WIDEST = 16, 88
_LEAST_ROOM = 20  # beside a label; with less, the text goes below it
_LABEL_WIDTH, _INDENT = 12, 4
_ASCII = str.maketrans({"µ": "u", "·": "|", "•": "-", "\N{MULTIPLICATION SIGN}": "x", "±": "~"})
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[KMG]i?B|microseconds)")
Piece = str | tuple[str, str]


class Sheet:
    def __init__(self) -> None:
        self._console = console()
        self.width = max(min(self._console.width, _WIDEST), _NARROWEST)
        self._lines: list[Text] = []

    def line(self, *pieces: Piece) -> None:
        """Each piece is text, or text and its style. It wraps only at the terminal's edge."""
        text = Text()
        for piece in pieces:
            content, style = (piece, "") if isinstance(piece, str) else piece
            if not self._console.encoding.startswith("utf"):
                content = content.translate(_ASCII)
            text.append(plain(content), style)
        text.rstrip()
        edge = max(self._console.width, self.width)
        for row in text.wrap(self._console, edge) if text.cell_len > edge else [text]:
            row.rstrip()
            self._lines.append(row)

    def heading(self, title: str, columns: str = "") -> None:
        self.line()
        self.line((title, "bold cyan"), (columns, "dim"))

    def hanging(self, lead: str, body: str, style: str = "", lead_style: str = "dim") -> None:
        """A no-break space in `body` keeps its neighbours on one line, if they fit on one."""
        if len(lead) > max(self.width - _LEAST_ROOM, _INDENT):
            if lead.strip():
                self.line((lead, lead_style))
            lead = " " * _INDENT
        room = self.width - len(lead)
        words = (w if len(w) <= room else w.replace("\xa0", " ") for w in plain(body).split(" "))
        rows = textwrap.wrap(" ".join(words), room, break_on_hyphens=False)
        for number, row in enumerate(rows):
            self.line(
                (" " * len(lead) if number else lead, lead_style), (row.replace("\xa0", " "), style)
            )

    def field(self, label: str, *parts: object, style: str = "") -> None:
        """Parts that are None, False or empty are left out."""
        shown = (str(part).replace(" ", "\xa0") for part in parts if part)
        lead = f"  {label} ".ljust(_LABEL_WIDTH)
        self.hanging(lead, ", ".join(shown) or "unknown", style)

    def bullet(self, sentence: str, style: str = "") -> None:
        self.hanging("  • ", _BEFORE_UNIT.sub("\xa0", sentence), style)

    def show(self) -> None:
        page = Text("\n").join(self._lines)
        if self._console.is_terminal:
            self._console.print(page, soft_wrap=True)
        else:
            write(f"{page.plain}\n")
