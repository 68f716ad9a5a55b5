"""What all of detection builds on. One module, as each import adds a tenth to a cold start."""

import _thread
import os
import time

# A driver can hang, and that must not stop the program from forking.
_PATIENCE_SECONDS = 5.0


class _Guard:
    """Holds a fork back while another thread imports part of hwcfg or is in a vendor's library.

    The child would inherit that thread's locks with nobody to release them. Use `with no_fork:`.
    """

    def __init__(self) -> None:
        self._gate = _thread.RLock()
        self._depths: dict[int, int] = {}

    def __enter__(self) -> None:
        thread = _thread.get_ident()
        if thread in self._depths:
            self._depths[thread] += 1
        else:
            with self._gate:
                self._depths[thread] = 1

    def __exit__(self, *exception: object) -> None:
        thread = _thread.get_ident()
        self._depths[thread] -= 1
        if not self._depths[thread]:
            del self._depths[thread]

    def _before_fork(self) -> None:
        self._gate.acquire()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._depths.copy().keys() - {_thread.get_ident()} and time.monotonic() < deadline:
            time.sleep(0.001)

    def _in_child(self) -> None:
        thread = _thread.get_ident()
        self._depths = {thread: self._depths[thread]} if thread in self._depths else {}
        self._gate = _thread.RLock()

    def _in_parent(self) -> None:
        # A fork that began before this module was imported took nothing.
        if self._gate._is_owned():  # type: ignore[attr-defined]
            self._gate.release()


no_fork = _Guard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork._before_fork,
        after_in_parent=no_fork._in_parent,
        after_in_child=no_fork._in_child,
    )


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**options: bool) -> object:
        return lambda cls: cls


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """Immutable named fields, typed as a frozen dataclass is, without the cost of that import.

    A subclass annotates its fields and inherits its parents'. A field that is not given, or is
    newer than a pickle, has its default, which is None unless the class gives another.
    """

    _fields: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        own = [name for name in cls.__annotations__ if not name.startswith("_")]
        for name in own:
            setattr(cls, name, getattr(cls, name, None))
        cls._fields = tuple(dict.fromkeys((*cls._fields, *own)))

    def __init__(self, **fields: object) -> None:
        if unknown := fields.keys() - self._fields:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        self.__dict__.update(fields)

    def to_dict(self) -> "dict[str, Any]":
        """Every field by name, ready for JSON: records become dicts, and tuples and sets lists."""
        return {name: _for_json(getattr(self, name)) for name in self._fields}

    def _asdict(self) -> "dict[str, Any]":
        return {name: getattr(self, name) for name in self._fields}

    def _replace(self, **changes: object) -> "Self":
        return type(self)(**self._asdict() | changes)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record) or type(other) is not type(self):
            return NotImplemented
        return self._asdict() == other._asdict()

    def __hash__(self) -> int:
        return hash(tuple(self._asdict().values()))

    def __repr__(self) -> str:
        fields = (f"{name}={_show(value)}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({', '.join(fields)})"


def _show(value: object) -> str:
    if isinstance(value, frozenset) and value:
        return f"frozenset({{{', '.join(map(repr, sorted(value)))}}})"
    return repr(value)


def _for_json(value: object) -> object:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list | frozenset):
        return [*map(_for_json, sorted(value) if isinstance(value, frozenset) else value)]
    return value
