"""Finding a checkpoint's files, and opening them without reading any weights."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hwcfg import _tensor
from hwcfg._base import user_files
from hwcfg._base.units import some_of
from hwcfg.device import _descriptors, _dtypes, _safetensors
from hwcfg.device._safetensors import quoted

_MAX_INDEX_MIB = 100
# save_pretrained(variant="fp16") writes model.safetensors.index.fp16.json, beside shards such as
# model.fp16-00001-of-00002.safetensors. Older diffusers put the variant after the shard's number.
_VARIANT_INDEX = re.compile(r"\.safetensors\.index\..+\.json$", re.IGNORECASE)
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+(\..+)?\.safetensors$", re.IGNORECASE)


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
    variants = [*filter(_VARIANT_INDEX.search, names)]
    whole = [name for name in files if not _ONE_OF_SEVERAL.search(name)]
    if indexes:
        found = indexes
    elif variants:
        # A variant whose shards are here is one checkpoint, and a file that none lists is another.
        shards = {name: {*_weight_map(os.path.join(folder, name)).values()} for name in variants}
        present = [name for name in variants if not shards[name].isdisjoint(files)]
        found = present + sorted({*whole}.difference(*shards.values())) or variants
    elif whole == files:
        found = files
    else:
        raise ValueError(f"{folder}: has shards, but not their model.safetensors.index.json")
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


def _weight_map(index: str) -> dict[str, str]:
    if os.path.exists(index) and not os.path.isfile(index):
        raise ValueError(f"{index}: not a regular file")
    places = user_files.read_json_object(index, limit_mib=_MAX_INDEX_MIB).get("weight_map")
    if not isinstance(places, dict) or set(map(type, places.values())) != {str}:
        raise ValueError(f"{index}: needs a weight_map from tensors' names to their files")
    return places


def _read_index(index: str) -> list[Shard]:
    places = _weight_map(index)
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


def _open_shard(shard: Shard, *, direct: bool, keep_open: bool) -> list[StoredTensor]:
    # A file that is opened again for each read must still be found after a chdir.
    path = shard.path if keep_open else os.fspath(Path(shard.path).absolute())
    file = _tensor.File(os.fsencode(path), direct)
    try:
        entries = _safetensors.read_header(file.read, file.size)
    except ValueError as error:
        raise ValueError(f"{shard.path}: {error}") from None
    if absent := set(shard.promised).difference(entry.name for entry in entries):
        raise ValueError(f"{shard.path}: lacks {quoted(min(absent))}, which the index places in it")
    if not keep_open:
        file.release()
    return [StoredTensor(file, entry) for entry in entries]


def open_shards(shards: list[Shard], *, direct: bool) -> dict[str, StoredTensor]:
    """Every tensor, in the files' order. Of a name in several files, the index's choice counts.

    As many files as `ulimit -n` allows stay open while any of their tensors lives.
    """
    indexed = {name: shard.path for shard in shards for name in shard.promised}
    kept = _descriptors.files_to_keep_open()
    tensors: dict[str, StoredTensor] = {}
    for number, shard in enumerate(shards):
        for tensor in _open_shard(shard, direct=direct, keep_open=number < kept):
            name = tensor.entry.name
            if indexed.get(name, shard.path) != shard.path:
                continue
            if name in tensors:
                raise ValueError(
                    f"{shard.path}: tensor {quoted(name)} is also in {tensors[name].file.path}, "
                    "and the index does not say which counts"
                )
            tensors[name] = tensor
    return tensors
