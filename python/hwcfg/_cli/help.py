"""An argument parser whose --help ends with examples."""

import argparse
import shutil
import textwrap

_COMMENT_PREFIX = "  # "
_MIN_WIDTH, _MAX_WIDTH = 24, 100


class ParserWithExamples(argparse.ArgumentParser):
    """Prints `examples`, which are (command line, what it does) pairs, at the end of its help."""

    examples: tuple[tuple[str, str], ...] = ()

    def format_help(self) -> str:
        formatted = "\n".join(_format_example(*example) for example in self.examples)
        return f"{super().format_help()}\nexamples:\n{formatted}"


def _format_example(command_line: str, description: str) -> str:
    """Formats the description as a shell comment above the command.

    Only the comment is wrapped. The command stays on one line so that it can be pasted into any
    shell.
    """
    # argparse also leaves two columns free.
    width = min(max(shutil.get_terminal_size().columns - 2, _MIN_WIDTH), _MAX_WIDTH)
    comment = textwrap.fill(
        description,
        width,
        initial_indent=_COMMENT_PREFIX,
        subsequent_indent=_COMMENT_PREFIX,
        break_on_hyphens=False,
    )
    return f"{comment}\n  {command_line}\n"
