"""Every public name documents its parameters and fields, and has an example that runs."""

import dataclasses
import doctest
import inspect
import re
import typing

import pytest

from support import sim
from support.interface import MODULES
from support.process import run_python

PUBLIC = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}


def methods(value):
    members = inspect.getmembers(value) if inspect.isclass(value) else ()
    return {
        name: member
        for name, member in members
        if not name.startswith("_")
        and (inspect.isroutine(member) or inspect.isdatadescriptor(member))
        and not hasattr(Exception, name)
    }


def parameters(value):
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    named = [p.name for p in found if p.name != "self" and p.kind != p.VAR_KEYWORD]
    return [*named, *getattr(value, "_fields", ())]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_parameter_and_field_has_an_entry(name):
    missing = []
    for label, value in {name: PUBLIC[name], **methods(PUBLIC[name])}.items():
        text = inspect.getdoc(value) or ""
        entries = re.findall(r"^ +(\w+(?:, \w+)*):", text, re.MULTILINE)
        described = {word for entry in entries for word in entry.split(", ")}
        missing += [f"{label}: {p}" for p in parameters(value) if p not in described]
        missing += [label] * (not text)
    assert missing == []


@pytest.mark.parametrize("name", PUBLIC)
def test_there_is_an_example(name):
    assert doctest.DocTestParser().get_examples(PUBLIC[name].__doc__ or "")


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_examples_run(module, tmp_path):
    """On two simulated H100s, with a CUDA build of torch on disk that cannot be imported."""
    code = f"""
import doctest, sys, hwcfg
module, runner = {module.__name__}, doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
for name in module.__all__:
    for test in doctest.DocTestFinder().find(getattr(module, name), name, module=False, globs={{}}):
        runner.run(test)
sys.exit(runner.failures)
"""
    env = sim.environment([sim.H100] * 2, runtime=True) | sim.torch_build(tmp_path)
    done = run_python("-c", code, env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isclass(PUBLIC[name])])
def test_a_records_annotations_resolve_at_run_time(name):
    """As pydantic, typeguard and documentation tools need."""
    fields = getattr(PUBLIC[name], "_fields", ())
    assert typing.get_type_hints(PUBLIC[name]).keys() >= set(fields)
