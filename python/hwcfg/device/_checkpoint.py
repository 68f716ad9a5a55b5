"""Finding a checkpoint's files, and opening them without reading any weights."""

import os
import re
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hwcfg import _tensor
from hwcfg._base import user_files
from hwcfg._base.units import some_of
from hwcfg.device import _dtypes, _safetensors
from hwcfg.device._safetensors import quoted

_MAX_INDEX_MIB = 100
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", re.IGNORECASE)


class StoredTensor:
    """A tensor in a checkpoint's file. `ensure_on`, `ensure_on_cached` and `prefetch` read it."""

    __slots__ = ("entry", "file")

    def __init__(self, file: _tensor.File, entry: _safetensors.Entry) -> None:
        self.file = file
        self.entry = entry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtypes.numpy_dtype(self.entry.description[0])

    @property
    def nbytes(self) -> int:
        return self.entry.end - self.entry.start

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        """Without this, np.asarray would quietly make an array of one object."""
        raise TypeError("this tensor is still in its file; ensure_on(tensor, 'cpu') reads it")

    def __repr__(self) -> str:
        name, dtype = self.entry.name, self.entry.description[0]
        return f"StoredTensor({name!r}, shape={self.shape}, dtype={dtype})"


class Shard(NamedTuple):
    path: str
    promised: list[str]  # the tensors that the index places in it


def _choose_in(folder: str) -> str:
    """A folder's index or single file. The usual names are tried in transformers' order."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for usual in ("model.safetensors", "model.safetensors.index.json"):
        if usual in names:
            return os.path.join(folder, usual)
    indexes = [name for name in names if name.lower().endswith(".safetensors.index.json")]
    files = [name for name in names if name.lower().endswith(".safetensors")]
    if not indexes and any(map(_ONE_OF_SEVERAL.search, files)):
        raise ValueError(f"{folder}: has shards, but not their model.safetensors.index.json")
    found = indexes or files
    if not found:
        raise ValueError(f"{folder}: has no .safetensors file")
    if len(found) > 1:
        listed = some_of([*map(quoted, found)], 3)
        raise ValueError(f"{folder}: has several checkpoints, so name one: {listed}")
    return os.path.join(folder, found[0])


def _shard_path(index: str, name: str) -> str:
    """Judges the name and not where a link leads, as the Hugging Face cache is made of links."""
    relative = PureWindowsPath(name)  # takes both kinds of slash, and knows drives
    if relative.anchor or ".." in relative.parts or not relative.parts or not name.isprintable():
        raise ValueError(f"{index}: the shard {quoted(name)} is no file within this folder")
    path = os.path.join(os.path.dirname(index), *relative.parts)
    if not os.path.isfile(path):
        raise ValueError(f"{index}: the shard {quoted(name)} is missing")
    return path


def _read_index(index: str) -> list[Shard]:
    if os.path.exists(index) and not os.path.isfile(index):
        raise ValueError(f"{index}: not a regular file")
    places = user_files.read_json_object(index, limit_mib=_MAX_INDEX_MIB).get("weight_map")
    if not isinstance(places, dict) or set(map(type, places.values())) != {str}:
        raise ValueError(f"{index}: needs a weight_map from tensors' names to their files")
    paths = {name: _shard_path(index, name) for name in dict.fromkeys(places.values())}
    shards = {path: Shard(path, []) for path in sorted(paths.values())}
    for tensor, name in places.items():
        shards[paths[name]].promised.append(tensor)
    return list(shards.values())


def find_shards(path: user_files.StrPath) -> list[Shard]:
    """The files of a .safetensors file, an index, or a folder that has either."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    chosen = os.fsdecode(path)
    if os.path.isdir(chosen):
        chosen = _choose_in(chosen)
    return _read_index(chosen) if chosen.lower().endswith(".json") else [Shard(chosen, [])]


def _open_shard(shard: Shard, direct: bool) -> Iterator[StoredTensor]:
    file = _tensor.File(os.fsencode(shard.path), direct)
    try:
        entries = _safetensors.read_header(file.read, file.size)
    except ValueError as error:
        raise ValueError(f"{shard.path}: {error}") from None
    if absent := set(shard.promised).difference(entry.name for entry in entries):
        raise ValueError(f"{shard.path}: lacks {quoted(min(absent))}, which the index places in it")
    return (StoredTensor(file, entry) for entry in entries)


def open_shards(shards: list[Shard], *, direct: bool) -> dict[str, StoredTensor]:
    """Every tensor, in the files' order. A file stays open while any of its tensors lives."""
    tensors: dict[str, StoredTensor] = {}
    homes: dict[str, str] = {}
    for shard in shards:
        for tensor in _open_shard(shard, direct):
            name = tensor.entry.name
            if name in tensors:
                raise ValueError(f"{shard.path}: tensor {quoted(name)} is also in {homes[name]}")
            tensors[name], homes[name] = tensor, shard.path
    return tensors
