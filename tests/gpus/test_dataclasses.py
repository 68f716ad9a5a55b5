"""HardwareConfig and HardwareCapabilities behave as the real decorator would have made them."""

import copy
import dataclasses
import inspect
import json
import pickle
import typing

import pytest

import hwcfg
from hwcfg import HardwareCapabilities, HardwareConfig
from support import sim

CAPABLE = ("cuda:0", "card", (9, 0), 80.0, True, True, False, False, False, False)
both = pytest.mark.parametrize(
    ("cls", "arguments", "frozen"),
    [(HardwareConfig, (1.5, 1000), False), (HardwareCapabilities, CAPABLE, True)],
)


def outcome(action, instance):
    try:
        return action(instance)
    except (AttributeError, TypeError) as error:
        return type(error), str(error)


@both
def test_it_behaves_like_a_real_dataclass(cls, arguments, frozen):
    real = dataclasses.make_dataclass(
        cls.__name__, typing.get_type_hints(cls).items(), frozen=frozen
    )
    first = dataclasses.fields(real)[0].name
    actions = [
        *(repr, hash, dataclasses.is_dataclass, dataclasses.asdict, dataclasses.astuple),
        lambda one: [(f.name, f.type, f.init, f.kw_only) for f in dataclasses.fields(one)],
        lambda one: (one.__match_args__, repr(one.__dataclass_params__)),
        lambda one: str(inspect.signature(type(one))),
        lambda one: (one == copy.copy(one), one == copy.deepcopy(one), one == arguments),
        lambda one: (repr(other := dataclasses.replace(one, **{first: 2})), other == one),
        lambda one: repr(copy.replace(one, **{first: 2})),  # from Python 3.13
        lambda one: type(one)(),
        lambda one: one < copy.copy(one),
        lambda one: setattr(one, first, 3),
        lambda one: setattr(one, "new", 3),
        lambda one: delattr(one, first),
    ]
    for action in actions:
        assert outcome(action, cls(*arguments)) == outcome(action, real(*arguments))


@both
def test_subclasses(cls, arguments, frozen):
    class Plain(cls):
        pass

    @dataclasses.dataclass(frozen=frozen)
    class Wider(cls):
        label: str = "none"

    plain, wider = Plain(*arguments), Wider(*arguments, label="mine")
    plain.note = "a subclass may add attributes"
    assert dataclasses.astuple(plain) == arguments and plain != cls(*arguments)
    assert dataclasses.astuple(wider) == (*arguments, "mine")
    assert wider.to_dict() == cls(*arguments).to_dict() | {"label": "mine"}
    assert type(dataclasses.replace(plain)) is Plain and "Plain(" in repr(plain)
    with pytest.raises(TypeError, match="frozen"):
        dataclasses.dataclass(frozen=not frozen)(type("Other", (cls,), {}))


@both
def test_pickle_and_json(cls, arguments, frozen):
    one = cls(*arguments)
    assert vars(pickle.loads(pickle.dumps(one))) == vars(one)
    assert b"hwcfg._" not in pickle.dumps(one)
    assert json.loads(json.dumps(one.to_dict())) == one.to_dict()
    assert one.to_dict().keys() == vars(one).keys()


def test_match_and_a_subclass_that_adjusts_the_settings():
    class Halved(HardwareConfig):
        def __post_init__(self):
            super().__post_init__()
            self.grad_accum //= 2

    match Halved(1, 1024):
        case hwcfg.HardwareConfig(size, length, grad_accum=passes):
            assert (size, length, passes) == (1, 1024, HardwareConfig(1, 1024).grad_accum // 2)
        case _:
            pytest.fail("no match")


def test_nothing_slow_is_imported(on):
    code = """
        import sys
        before = set(sys.modules)
        config, found = hwcfg.HardwareConfig(1, 1), hwcfg.detect_hardware()
        config.summary(), repr(config), config == config, hash(found), hwcfg.select_kernels(found)
        result = config.n_gpus, [new for new in sys.modules.keys() - before if "hwcfg" not in new]
    """
    assert on([sim.H100] * 2, code, torch={"archs": "sm_90"}) == [2, []]
