"""Every command's --help groups its flags under titles and ends with examples that are valid."""

import importlib
import itertools
import re
import shlex
import subprocess
import sys

import pytest

from hwcfg import _cli
from hwcfg._cli.command import build_parser, with_default_command

COMMANDS = ("report", "check", "compare", "plan", "run", "explain", "specs", "capture")
TOP_LEVEL = None


def help_of(command, capsys):
    assert _cli.main([command, "--help"] if command else ["--help"]) == 0
    return capsys.readouterr().out


def examples_of(command):
    module = importlib.import_module(f"hwcfg._cli.{command or 'command'}")
    return module.EXAMPLES


def hwcfg_calls_in(command_line):
    """Yields the arguments of each call of hwcfg in a shell command, also inside `sh -c '...'`."""
    lexer = shlex.shlex(command_line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(lexer)
    for position, word in enumerate(words):
        if word == "hwcfg":
            rest = words[position + 1 :]
            yield list(itertools.takewhile(lambda word: word[0] not in "<>|&;)", rest))
        elif position > 0 and words[position - 1] == "-c":
            yield from hwcfg_calls_in(word)


@pytest.mark.parametrize("command", [TOP_LEVEL, *COMMANDS])
@pytest.mark.parametrize("columns", [30, 80, 200])
def test_help_ends_with_examples_that_fit_the_terminal(command, columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    examples, text = examples_of(command), help_of(command, capsys)
    assert text.startswith(f"usage: hwcfg {command}" if command else "usage: hwcfg")
    blocks = text.partition("\n\nexamples:\n")[2].split("\n\n")
    assert len(blocks) == len(examples) >= 2
    for block, (command_line, description) in zip(blocks, examples, strict=True):
        *comment, last_line = block.splitlines()
        assert last_line == f"  {command_line}"
        assert all(line.startswith("  # ") and len(line) <= columns for line in comment)
        assert "".join(line[4:] for line in comment).replace(" ", "") == description.replace(
            " ", ""
        )


@pytest.mark.parametrize("command", [TOP_LEVEL, *COMMANDS])
def test_the_parser_accepts_every_example(command):
    for command_line, _ in examples_of(command):
        calls = [with_default_command(arguments) for arguments in hwcfg_calls_in(command_line)]
        assert calls, f"{command_line!r} does not run hwcfg"
        for arguments in calls:
            try:
                build_parser(arguments[0]).parse_args(arguments)
            except SystemExit as exit_request:  # --help exits with 0, and a usage error with 2.
                assert exit_request.code == 0, command_line


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_but_help_is_in_a_titled_group(command, capsys):
    untitled = help_of(command, capsys).partition("\noptions:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^  (-[\w-]+)", untitled, re.MULTILINE) == ["-h"]


@pytest.mark.parametrize("command", ["report", "specs"])
def test_running_the_module_prints_the_same_help(command, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    arguments = [sys.executable, "-m", f"hwcfg.{command}", "--help"]
    printed = subprocess.check_output(arguments, text=True, timeout=120)
    assert printed == help_of(command, capsys)
