"""A `dataclass` decorator that imports dataclasses only when someone inspects the fields.

That import takes longer than all of detection. This covers only what hwcfg's own two classes need:
fields without defaults, and `frozen`. Users' subclasses may use the real decorator.
"""

from hwcfg._core import no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from typing_extensions import dataclass_transform

    _Class = TypeVar("_Class", bound=type)
else:

    def dataclass_transform() -> object:
        return lambda function: function


def _dataclasses() -> "Any":
    with no_fork:
        import dataclasses
    return dataclasses


class _FromRealDataclass:
    """A descriptor that runs the real decorator on first access and copies one attribute."""

    def __init__(self, cls: type, name: str, frozen: bool) -> None:
        self._cls, self._name, self._frozen = cls, name, frozen

    def __get__(self, instance: object, owner: type | None = None) -> object:
        fields = self._cls.__annotations__.items()
        real = _dataclasses().make_dataclass(self._cls.__name__, fields, frozen=self._frozen)
        value = getattr(real, self._name)
        setattr(self._cls, self._name, value)
        return value


def _methods(cls: type, frozen: bool) -> "dict[str, Any]":
    names = tuple(cls.__annotations__)

    def values(self: object) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in names)

    def equals(self: object, other: object) -> "Any":
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    def represent(self: object) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__qualname__}({fields})"

    def check_mutable(self: object, name: str, action: str) -> None:
        if type(self) is cls or name in names:
            raise _dataclasses().FrozenInstanceError(f"cannot {action} field {name!r}")

    def assign(self: object, name: str, value: object) -> None:
        check_mutable(self, name, "assign to")
        object.__setattr__(self, name, value)

    def delete(self: object, name: str) -> None:
        check_mutable(self, name, "delete")
        object.__delattr__(self, name)

    def replace(self: object, /, **changes: object) -> object:
        return _dataclasses().replace(self, **changes)

    def hashed(self: object) -> int:
        return hash(values(self))

    methods = {"__eq__": equals, "__repr__": represent, "__replace__": replace}
    if frozen:
        return {**methods, "__hash__": hashed, "__setattr__": assign, "__delattr__": delete}
    return {**methods, "__hash__": None}


@dataclass_transform()
def dataclass(*, frozen: bool = False) -> "Callable[[_Class], _Class]":
    """Like dataclasses.dataclass, except that the class must define its own `__init__`."""

    def decorate(cls: "_Class") -> "_Class":
        attributes = _methods(cls, frozen) | {"__match_args__": tuple(cls.__annotations__)}
        for name in ("__dataclass_fields__", "__dataclass_params__"):
            attributes[name] = _FromRealDataclass(cls, name, frozen)
        for name, value in attributes.items():
            setattr(cls, name, value)
        return cls

    return decorate


def fields_for_json(instance: object, *more: str) -> "dict[str, Any]":
    """Returns the fields, including a subclass's, and the attributes in `more`, ready for JSON."""
    names = [*(field.name for field in _dataclasses().fields(instance)), *more]
    return {name: _to_json_value(getattr(instance, name)) for name in names}


def _to_json_value(value: "Any") -> object:
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_to_json_value(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's scalars are accepted
