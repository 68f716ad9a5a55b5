"""Finding a checkpoint's files, and opening them without reading any weights."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hwcfg import _tensor
from hwcfg._base import user_files
from hwcfg._base.units import short_list
from hwcfg.device import _descriptors, _dtypes, _safetensors
from hwcfg.device._safetensors import quoted

_MAX_INDEX_MIB = 100
# save_pretrained(variant="fp16") writes model.safetensors.index.fp16.json, beside shards such as
# model.fp16-00001-of-00002.safetensors. Older diffusers put the variant after the shard's number.
_VARIANT_INDEX = re.compile(r"\.safetensors\.index\..+\.json$", re.IGNORECASE)
# Matches one shard of several. A name with "-00001-of-00001" is a whole checkpoint.
_SHARD_NAME = re.compile(r"-\d+-of-(?!0*1\.)\d+(\..+)?\.safetensors$", re.IGNORECASE)


class StoredTensor:
    """A tensor in a checkpoint's file. `ensure_on`, `ensure_on_cached` and `prefetch` read it."""

    __slots__ = ("file", "header")

    def __init__(self, file: _tensor.File, header: _safetensors.TensorHeader) -> None:
        self.file = file
        self.header = header

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtypes.numpy_dtype(self.header.dtype.name)

    @property
    def nbytes(self) -> int:
        return self.header.end - self.header.start

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        """Raises TypeError. Without this method, np.asarray would silently make an object array."""
        raise TypeError("this tensor is still in its file; ensure_on(tensor, 'cpu') reads it")

    def __repr__(self) -> str:
        name, dtype = self.header.name, self.header.dtype.name
        return f"StoredTensor({name!r}, shape={self.shape}, dtype={dtype})"


class Shard(NamedTuple):
    """One .safetensors file of a checkpoint."""

    path: str
    indexed_names: list[str]  # the tensors that the index lists for this file


def _find_in_folder(folder: str) -> str:
    """Returns the path of the folder's index, or of its only .safetensors file.

    The standard names are tried first, in the same order as transformers tries them.
    """
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for standard in ("model.safetensors", "model.safetensors.index.json"):
        if standard in names:
            return os.path.join(folder, standard)
    indexes = [name for name in names if name.lower().endswith(".safetensors.index.json")]
    files = [name for name in names if name.lower().endswith(".safetensors")]
    variants = [*filter(_VARIANT_INDEX.search, names)]
    unsharded = [name for name in files if not _SHARD_NAME.search(name)]
    if indexes:
        found = indexes
    elif variants:
        # Each variant whose shards are in the folder counts as one checkpoint, and so does each
        # unsharded file that no variant's index lists.
        shards = {
            name: {*_read_weight_map(os.path.join(folder, name)).values()} for name in variants
        }
        present = [name for name in variants if not shards[name].isdisjoint(files)]
        found = present + sorted({*unsharded}.difference(*shards.values())) or variants
    elif unsharded == files:
        found = files
    else:
        raise ValueError(f"{folder}: has shards, but not their model.safetensors.index.json")
    if not found:
        raise ValueError(f"{folder}: has no .safetensors file")
    if len(found) > 1:
        listed = short_list([*map(quoted, found)], 3)
        raise ValueError(f"{folder}: has several checkpoints, so pass the path of one: {listed}")
    return os.path.join(folder, found[0])


def _shard_path(index: str, name: str) -> str:
    """Returns the path of a shard that the index names, which must be in the index's folder.

    Only the name is checked, not the target of a symlink, because the Hugging Face cache consists
    of symlinks that point outside the folder.
    """
    relative = PureWindowsPath(name)  # understands both kinds of slash, and drive letters
    if relative.anchor or ".." in relative.parts or not relative.parts or not name.isprintable():
        raise ValueError(f"{index}: the shard {quoted(name)} is not a file within this folder")
    path = os.path.join(os.path.dirname(index), *relative.parts)
    if not os.path.isfile(path):
        raise ValueError(f"{index}: the shard {quoted(name)} is missing")
    return path


def _read_weight_map(index: str) -> dict[str, str]:
    if os.path.exists(index) and not os.path.isfile(index):
        raise ValueError(f"{index}: not a regular file")
    weight_map = user_files.read_json_object(index, limit_mib=_MAX_INDEX_MIB).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise ValueError(f"{index}: needs a weight_map that maps tensor names to file names")
    return weight_map


def _read_index(index: str) -> list[Shard]:
    weight_map = _read_weight_map(index)
    paths = {name: _shard_path(index, name) for name in dict.fromkeys(weight_map.values())}
    shards = {path: Shard(path, []) for path in sorted(paths.values())}
    for tensor, name in weight_map.items():
        shards[paths[name]].indexed_names.append(tensor)
    return list(shards.values())


def find_shards(path: user_files.StrPath) -> list[Shard]:
    """Lists a checkpoint's files. `path` is a .safetensors file, an index, or their folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    chosen = os.fsdecode(path)
    if os.path.isdir(chosen):
        chosen = _find_in_folder(chosen)
    return _read_index(chosen) if chosen.lower().endswith(".json") else [Shard(chosen, [])]


def _open_shard(shard: Shard, *, direct: bool, keep_open: bool) -> list[StoredTensor]:
    # A file that is opened again for each read must still be found after a chdir.
    path = shard.path if keep_open else os.fspath(Path(shard.path).absolute())
    file = _tensor.File(os.fsencode(path), direct)
    try:
        headers = _safetensors.read_header(file.read, file.size)
    except ValueError as error:
        raise ValueError(f"{shard.path}: {error}") from None
    if missing := set(shard.indexed_names).difference(header.name for header in headers):
        raise ValueError(
            f"{shard.path}: lacks {quoted(min(missing))}, which the index lists for it"
        )
    if not keep_open:
        file.release()
    return [StoredTensor(file, header) for header in headers]


def open_shards(shards: list[Shard], *, direct: bool) -> dict[str, StoredTensor]:
    """Reads the shards' headers, and returns every tensor by name, in file order.

    If several files contain the same name, the file that the index lists for it is used. As many
    files as `ulimit -n` allows stay open for as long as any of their tensors is referenced.
    """
    path_in_index = {name: shard.path for shard in shards for name in shard.indexed_names}
    max_open = _descriptors.max_files_kept_open()
    tensors: dict[str, StoredTensor] = {}
    for number, shard in enumerate(shards):
        for tensor in _open_shard(shard, direct=direct, keep_open=number < max_open):
            name = tensor.header.name
            if path_in_index.get(name, shard.path) != shard.path:
                continue
            if name in tensors:
                raise ValueError(
                    f"{shard.path}: tensor {quoted(name)} is also in {tensors[name].file.path}, "
                    "and the index does not say which one to load"
                )
            tensors[name] = tensor
    return tensors
