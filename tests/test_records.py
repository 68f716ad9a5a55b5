"""The base class of every result, and the guard that delays a fork."""

import ast
import copy
import copyreg
import inspect
import json
import pickle
import sys
import typing
from pathlib import Path

import pytest

import hwcfg
from hwcfg import _core
from support.process import evaluate


class Rack(hwcfg.Memory):
    label: str = "unnamed"
    cpus: tuple = ()


def test_a_subclass_inherits_fields_and_adds_its_own():
    rack = Rack(total_bytes=8, label="a")
    assert (rack.total_bytes, rack.shm_bytes, rack.label, Rack().label) == (8, None, "a", "unnamed")
    assert list(inspect.signature(Rack).parameters)[-3:] == ["shm_bytes", "label", "cpus"]
    assert rack == copy.deepcopy(rack) != Rack(total_bytes=8) != hwcfg.Memory(total_bytes=8)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(rack, protocol)) == rack


def test_misuse_raises_an_error_that_names_the_class():
    with pytest.raises(TypeError, match="Rack has no field 'size'"):
        Rack(size=1)
    with pytest.raises(TypeError, match="Rack takes its fields by keyword"):
        Rack(1)
    with pytest.raises(AttributeError, match="Rack is immutable"):
        del Rack(label="a").label


def test_a_field_without_a_default_is_required():
    class Shelf(Rack):
        row: int
        column: int | None

    with pytest.raises(TypeError, match=r"^Shelf is missing required fields: 'row', 'column'$"):
        Shelf(label="a")
    with pytest.raises(TypeError, match=r"fields: 'column'$"):
        Shelf(row=1)
    assert Shelf(row=1, column=None).label == "unnamed"
    parameters = inspect.signature(Shelf).parameters
    assert [name for name, p in parameters.items() if p.default is p.empty] == ["row", "column"]


@pytest.mark.parametrize("name", ["Binding", "Cache", "Gpu", "Launch"])
def test_a_public_record_cannot_be_made_empty(name):
    with pytest.raises(TypeError, match=f"{name} is missing required fields"):
        getattr(hwcfg, name)()


def test_a_pickle_that_is_older_than_a_field_gets_its_default():
    class Old:
        def __reduce__(self):
            return copyreg._reconstructor, (hwcfg.Gpu, object, None), {"index": 0, "vendor": "amd"}

    assert pickle.loads(pickle.dumps(Old())) == hwcfg.Gpu(index=0, vendor="amd", limit_bytes=None)


def test_to_dict_converts_nested_values_to_json():
    cpu = hwcfg.Cpu(
        features=frozenset(["fma", "avx"]), caches=(hwcfg.Cache(kind="l2", size_bytes=1 << 20),)
    )
    described = Rack(cpus=(cpu, {"pair": (1, 2)})).to_dict()
    assert described == json.loads(json.dumps(described))
    assert described["cpus"][0]["features"] == ["avx", "fma"]
    assert described["cpus"][0]["caches"][0]["kind"] == "l2"
    assert "features=frozenset({'avx', 'fma'})" in repr(cpu)


def test_a_list_that_contains_itself_raises_and_does_not_crash():
    circle = []
    circle.append(circle)
    with pytest.raises(RecursionError):
        Rack(cpus=circle).to_dict()


def test_no_method_leaks_a_reference():
    features = frozenset(["avx", "fma"])
    cpu = hwcfg.Cpu(features=features)
    before = sys.getrefcount(features)
    for _ in range(100):
        cpu.to_dict(), repr(cpu), hash(cpu), cpu == cpu._replace(usable=1)
    assert sys.getrefcount(features) == before


@pytest.mark.parametrize("name", ["Cache", "Cpu", "Memory"])
def test_the_stub_has_the_fields_that_c_makes(name):
    stub = ast.parse(Path(_core.__file__).with_name("_core.pyi").read_bytes())
    (cls,) = (node for node in stub.body if getattr(node, "name", None) == name)
    annotations = {field.target.id: ast.unparse(field.annotation) for field in cls.body}
    assert annotations == getattr(hwcfg, name).__annotations__
    defaults = {field.target.id: ast.unparse(field.value) for field in cls.body if field.value}
    parameters = inspect.signature(getattr(hwcfg, name)).parameters.values()
    assert defaults == {p.name: repr(p.default) for p in parameters if p.default is not p.empty}
    assert typing.get_type_hints(getattr(hwcfg, name)).keys() == annotations.keys()


@pytest.mark.linux
def test_a_fork_waits_for_a_thread_inside_the_guard_and_both_sides_go_on():
    code = """
        import os, threading, time
        from hwcfg._core import no_fork
        inside, done = threading.Event(), []
        def work():
            with no_fork, no_fork:
                inside.set()
                time.sleep(0.2)
                done.append(True)
        threading.Thread(target=work).start()
        inside.wait()
        with no_fork:
            child = os.fork()
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        if not child:
            os._exit(len(done))
        result = os.waitstatus_to_exitcode(os.wait()[1]), len(done)
    """
    assert evaluate(code) == [2, 2]
