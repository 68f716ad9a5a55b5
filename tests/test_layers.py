"""Imports and includes point only down the layers, and never in a circle."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from support import REPOSITORY

# Lowest first. What is in none of them is an entry point, which nothing may import.
PYTHON_LAYERS = (
    *(
        "_core",
        "_base",
        "_machine",
        "_gpu",
        "_runtime",
        "_model",
        "_cost",
        "_plan",
        "_tensor",
        "device",
        "specs",
    ),
    *("_measure", "_inference", "_report", "_preflight", "_watch", "_cli"),
)
C_LAYERS = {
    "base": (),
    "os": ("base",),
    "decode": ("base",),
    "detect": ("base", "os", "decode"),
    "probe": ("base", "os", "decode"),
    "io": ("base", "os"),
    "cuda": ("base", "os", "io"),
    "watch": ("base", "os", "decode"),
    "py": ("base", "os", "decode", "detect", "probe", "io", "cuda", "watch"),
}
NAMES_A_MODULE = re.compile(r"(hwcfg[\w.]*):\w*|(hwcfg\.(?:\w+\.)*_[\w.]*\w)")
PYTHON, CSRC = REPOSITORY / "python", REPOSITORY / "csrc"
SOURCES = {
    ".".join(path.relative_to(PYTHON).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PYTHON.rglob("*.py"))
}
MODULES = {*SOURCES, "hwcfg._core", "hwcfg._tensor"}
C_FILES = {
    path.relative_to(CSRC).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(CSRC.rglob("*.[ch]"))
}


def layer_of(module):
    name = f"{module}.".split(".")[1]
    is_entry_point = name not in PYTHON_LAYERS or module.endswith("__main__")
    return len(PYTHON_LAYERS) if is_entry_point else PYTHON_LAYERS.index(name)


def imports_in(node, *, with_types=True):
    """Statements at any depth, and texts that name a module: "hwcfg._core:function"."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "a relative import hides its layer"
        for name in (f"{node.module}.{alias.name}" for alias in node.names):
            yield name if name in MODULES else node.module
    elif isinstance(node, ast.Constant) and (named := NAMES_A_MODULE.fullmatch(str(node.value))):
        yield named[1] or named[2]
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and not with_types:
        children = node.orelse
    for child in children:
        yield from imports_in(child, with_types=with_types)


@pytest.fixture(scope="module")
def trees():
    return {module: ast.parse(path.read_bytes()) for module, path in SOURCES.items()}


def test_the_reader_sees_every_kind_of_import():
    code = """
import hwcfg
def work():
    from hwcfg import _cli, cpu
    child.call("hwcfg._report.collect:live")
"""
    found = ["hwcfg", "hwcfg._cli", "hwcfg", "hwcfg._report.collect"]
    assert list(imports_in(ast.parse(code))) == found


def test_python_imports_point_down(trees):
    assert set(imports_in(trees["hwcfg"])) <= MODULES
    wrong = [
        (module, target)
        for module in trees.keys() - {"hwcfg"}
        for target in imports_in(trees[module])
        if target.partition(".")[0] == "hwcfg"
        and (target not in MODULES or layer_of(target) > min(layer_of(module), layer_of("._cli")))
    ]
    assert wrong == []


def test_python_imports_make_no_circle(trees):
    graph = {name: set(imports_in(tree, with_types=False)) - {name} for name, tree in trees.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_renderers_and_the_progress_bar_use_rich_and_matplotlib(trees):
    users = {
        module
        for module, tree in trees.items()
        if any(name.partition(".")[0] in ("rich", "matplotlib") for name in imports_in(tree))
    }
    users.remove("hwcfg.device._progress")
    assert {module.rpartition(".")[0] for module in users} == {"hwcfg._cli.render"}


def test_no_file_is_more_than_two_folders_below_the_package():
    depths = {path: len(path.relative_to(PYTHON / "hwcfg").parts) - 1 for path in SOURCES.values()}
    assert max(depths.values()) == 2


def test_a_private_packages_init_only_exports(trees):
    def is_export(statement):
        text = ast.unparse(statement)
        return isinstance(statement, ast.ImportFrom) or text.startswith("__all__ = ")

    private = [name for name in trees if "._" in name and SOURCES[name].name == "__init__.py"]
    assert "hwcfg._plan" in private
    assert [name for name in private if not all(map(is_export, trees[name].body[1:]))] == []


def test_nothing_above_the_model_asks_how_it_was_described(trees):
    """A model's `method` may be shown to the user, but no code may depend on its value."""
    above = [name for name in trees if layer_of(name) > layer_of("hwcfg._model")]
    comparisons = [
        (name, ast.unparse(node))
        for name in above
        for node in ast.walk(trees[name])
        if isinstance(node, ast.Compare) and re.search(r"'(formula|trace)'", ast.unparse(node))
    ]
    imports = [
        (name, target)
        for name in above
        for target in imports_in(trees[name])
        if target.startswith(("hwcfg._model.formulas", "hwcfg._model.tracing"))
    ]
    assert "hwcfg._cost.step" in above and comparisons + imports == []


def includes(name):
    return re.findall(r'^#include "(.*)"', C_FILES[name], re.MULTILINE)


def test_c_includes_point_down():
    wrong = []
    for name, text in C_FILES.items():
        layer = name.partition("/")[0]
        allowed = (layer, *C_LAYERS[layer])
        wrong += [(name, i) for i in includes(name) if i.partition("/")[0] not in allowed]
        wrong += [(name, "Python.h")] * (layer != "py" and "<Python.h>" in text)
        wrong += [(name, "hwcfg")] * bool(re.search(r'PyImport_\w+\("hwcfg', text))
    assert wrong == []


def test_c_files_do_not_call_each_other_in_a_circle():
    definition = re.compile(r"^(?!static|typedef)\w[^(;=\n]*\b(hw_\w+)\([^;{]*\{", re.MULTILINE)
    # One function may be defined once for each OS.
    portable = {n: text for n, text in C_FILES.items() if n.endswith(".c") and n[:3] != "os/"}
    homes = {function: name for name, t in portable.items() for function in definition.findall(t)}
    assert homes["hw_py_with_root"] == "py/root.c"
    graph = {
        name: {homes[word] for word in re.findall(r"\bhw_\w+", text) if word in homes} - {name}
        for name, text in portable.items()
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_no_c_name_is_defined_twice():
    definition = re.compile(
        r"^#define (HW_\w+)|^\} (hw_\w+);|^typedef [^;(\n]* \*?(hw_\w+);", re.MULTILINE
    )
    counts = Counter(
        defined
        for text in C_FILES.values()
        for defined in {"".join(groups) for groups in definition.findall(text)}
    )
    assert counts["hw_root"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
