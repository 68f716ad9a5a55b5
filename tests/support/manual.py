"""Reads the manual's pages, and runs their code blocks (recipes) exactly as written.

`python -m support.manual PAGE.NAME ...` runs Python recipes, and asserts each one's outcome.
"""

import contextlib
import io
import os
import re
import runpy
import sys
import types
from collections import Counter
from typing import NamedTuple

from support import REPOSITORY

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in (
        *(REPOSITORY / name for name in ("README.md", "CHANGELOG.md")),
        *sorted((REPOSITORY / "docs").glob("*.md")),
    )
}
OUTCOMES = REPOSITORY / "tests" / "manual" / "outcomes"
_HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    name: str  # the heading in snake_case; later blocks under that heading end in _2, _3, ...
    language: str
    code: str

    def __str__(self):
        return f"{self.page}.{self.name}"

    def outcome(self):
        """Returns the function in outcomes/ that checks this recipe's variables, or None."""
        return outcomes_of(self.page).get(self.name)


def _snake_case(text):
    return "_".join(re.findall(r"[a-z0-9]+", text.lower().replace("'", "")))


def outcomes_of(page):
    path = OUTCOMES / f"{page}.py"
    return runpy.run_path(str(path)) if path.exists() else {}


def _blocks():
    for path, text in PAGES.items():
        heading, seen = "", Counter()
        for title, language, code in _HEADING_OR_BLOCK.findall(text):
            if title:
                heading = _snake_case(title)
                continue
            seen[heading, language] += 1
            number = seen[heading, language]
            name = heading if number == 1 else f"{heading}_{number}"
            yield Block(_snake_case(path.stem), name, language, code)


BLOCKS = list(_blocks())
RECIPES = {str(block): block for block in BLOCKS if block.language == "python"}


def run(recipe):
    """Runs a recipe as a script, and passes its variables and printed `output` to its outcome."""
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(recipe.code, str(recipe), "exec"), vars(script))
    if outcome := recipe.outcome():
        outcome(types.SimpleNamespace(**{"output": output.getvalue()} | vars(script)))


def run_in(folder, names):
    os.chdir(folder)
    for name in names:
        run(RECIPES[name])


if __name__ == "__main__":
    run_in(os.curdir, sys.argv[1:])
