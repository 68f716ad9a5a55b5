"""Works out what a terminal shows after some output, for the few ANSI codes that hwcfg uses."""

import re
import unicodedata


def screen_after(output, columns, lines):
    """Returns the lines on the screen and above it, up to the cursor, which must be below them."""
    rows, row, column = [""], 0, 0
    for token in re.findall(r"\x1b\[\d*[AJK]|.", output, re.DOTALL):
        if token == "\r":
            column = 0
        elif token == "\n":
            row += 1
        elif token in ("\x1b[K", "\x1b[J"):
            rows[row] = rows[row][:column]
            if token.endswith("J"):
                del rows[row + 1 :]
        elif len(token) > 1:
            row = max(row - int(token[2:-1]), len(rows) - lines, 0)
        else:
            assert token.isprintable(), f"unexpected control character {token!r}"
            # A wide character fills a second cell, which a NUL stands for.
            cells = token + "\0" * (unicodedata.east_asian_width(token) == "W")
            if column + len(cells) > columns:
                row, column = row + 1, 0
                rows.append("")
            rows[row] = rows[row][:column].ljust(column) + cells + rows[row][column + len(cells) :]
            column += len(cells)
        rows += [""] * (row + 1 - len(rows))
    assert column == 0 and not any(rows[row:]), "the cursor is not below the text"
    return [text.replace("\0", "").rstrip() for text in rows[:row]]
