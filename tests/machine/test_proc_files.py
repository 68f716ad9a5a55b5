"""Python reads /proc and /sys through the C root, like the rest of detection."""

import ast
import os
import re
import subprocess
import sys

import pytest

from hwcfg import _core
from support import REPOSITORY


@pytest.mark.linux
def test_a_large_environment_is_read_whole_with_its_nul_bytes():
    variables = {f"LARGE_{n}": str(n) * 100_000 for n in range(5)}
    command = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as child:
        child.stdout.readline()
        contents = _core.read_file(None, f"proc/{child.pid}/environ")
        child.communicate(b"\n")
    entries = {f"{name}={value}".encode() for name, value in variables.items()}
    assert entries <= set(contents.split(b"\0"))


@pytest.mark.linux
def test_a_link_is_read_and_not_followed():
    assert _core.read_link(None, "proc/self/ns/pid") == os.readlink(b"/proc/self/ns/pid")
    assert _core.read_link(None, "proc/self/status") is None


def test_an_empty_file_differs_from_one_that_cannot_be_read(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/empty").touch()
    (tmp_path / "proc/%s").write_bytes(b"not a format")
    root = os.fsencode(tmp_path)
    assert _core.read_file(root, "proc/empty") == b""
    assert _core.read_file(root, "proc/%s") == b"not a format"
    for path in ("proc/absent", "proc", "proc/../proc/empty", "/proc/empty"):
        assert _core.read_file(root, path) is None


def paths_opened(source):
    """Returns the literal /proc and /sys paths that the code passes to any call but a regex's."""
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    return [
        node.value
        for call in calls
        if not ast.unparse(call.func).startswith("re.")
        for node in ast.walk(call)
        if isinstance(node, ast.Constant) and re.match(r"/(proc|sys)(/|$)", str(node.value))
    ]


@pytest.mark.parametrize(
    "code", ['open(f"/proc/{pid}/stat")', 'Path("/sys", name)', 'os.readlink("/proc/self/ns/pid")']
)
def test_the_search_for_direct_reads_finds_them(code):
    assert paths_opened(code)


def test_no_python_module_opens_proc_or_sys_itself():
    sources = sorted((REPOSITORY / "python").rglob("*.py"))
    found = [(path.name, opened) for path in sources for opened in paths_opened(path.read_bytes())]
    assert sources and found == []
