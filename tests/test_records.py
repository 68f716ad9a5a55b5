"""The base class of every result, and the guard that holds a fork back."""

import ast
import copy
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


def test_wrong_use_is_named():
    with pytest.raises(TypeError, match="Rack has no field 'size'"):
        Rack(size=1)
    with pytest.raises(TypeError, match="Rack takes its fields by keyword"):
        Rack(1)
    with pytest.raises(AttributeError, match="Rack is immutable"):
        del Rack(label="a").label


def test_to_dict_is_json_all_the_way_down():
    cpu = hwcfg.Cpu(features=frozenset(["fma", "avx"]), caches=(hwcfg.Cache(kind="l2"),))
    described = Rack(cpus=(cpu, {"pair": (1, 2)})).to_dict()
    assert described == json.loads(json.dumps(described))
    assert described["cpus"][0]["features"] == ["avx", "fma"]
    assert described["cpus"][0]["caches"][0]["kind"] == "l2"
    assert "features=frozenset({'avx', 'fma'})" in repr(cpu)


def test_a_list_that_holds_itself_is_an_error_and_no_crash():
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
    stated = {field.target.id: ast.unparse(field.annotation) for field in cls.body}
    assert stated == getattr(hwcfg, name).__annotations__
    assert typing.get_type_hints(getattr(hwcfg, name)).keys() == stated.keys()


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
