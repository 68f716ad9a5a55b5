"""Tests the error messages for input files that are not valid JSON."""

import io
import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwcfg._base.user_files import read_json_object

REPORT = json.dumps({"cpu": {"name": "EPYC"}, "gpus": []}, indent=2)


def read_from_standard_input(contents):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(contents)))
        return read_json_object("-", limit_mib=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "the file is empty"),
        ("\ufeff \r\n", "the file is empty"),
        (f"WARNING: no GPU\r\n{REPORT}", "line 1 is 'WARNING: no GPU': there is text above"),
        (f"\n[W1226] slow\n{REPORT}", "line 2 is '[W1226] slow': there is text above"),
        (f"2026 started\n{REPORT}", "line 1 is '2026 started': there is text above"),
        ("".join(f" 0: {line}\n" for line in REPORT.splitlines()), "'0: {': each line starts with"),
        (f"{REPORT}\n{REPORT}", "line 7 is '{': a second JSON object"),
        (f"{REPORT}\nConnection closed.\n", "line 7 is 'Connection closed.': there is text below"),
        (REPORT[:-1], """line 5 is '"gpus": []': the JSON stops here"""),
        ('{"a": 1,\n"b": yes}', """line 2 is '"b": yes}': Expecting value"""),
        ('{"a": "' + "x" * 9000 + '", \x1b[0m}', "...'" + "x" * 52 + "\", \\x1b[0m}'"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_the_cause_is_named_and_the_line_quoted(text, words):
    with pytest.raises(ValueError, match=r"^standard input: not valid JSON: ") as raised:
        read_from_standard_input(text.encode())
    assert words in str(raised.value)


@given(st.text('{}[]":, \n01a', max_size=20))
def test_any_text_gives_an_object_or_a_short_error(text):
    try:
        assert read_from_standard_input(text.encode()) == json.loads(text)
    except ValueError as error:
        assert str(error).startswith("standard input: ") and len(str(error)) < 200


def test_a_path_object_named_dash_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("-").write_text(REPORT)
    assert read_json_object(Path("-"), limit_mib=1) == json.loads(REPORT)


def test_a_closed_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(ValueError, match="standard input is closed"):
        read_json_object("-", limit_mib=1)
