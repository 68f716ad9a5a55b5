"""Finding a checkpoint's files, and opening them without reading any weights."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hwcfg import _tensor
from hwcfg._base import user_files
from hwcfg._base.units import short_list
from hwcfg.device import _descriptors, _dtypes, _safetensors
from hwcfg.device._folders import Folder, Location
from hwcfg.device._safetensors import quoted

_MAX_INDEX_MIB = 100
# save_pretrained(variant="fp16") writes model.safetensors.index.fp16.json, beside shards such as
# model.fp16-00001-of-00002.safetensors. Older diffusers put the variant after the shard's number.
_VARIANT_INDEX = re.compile(r"\.safetensors\.index\..+\.json$", re.IGNORECASE)
# Matches one shard of several. A name with "-00001-of-00001" is a whole checkpoint.
_SHARD_NAME = re.compile(r"-\d+-of-(?!0*1\.)\d+(\..+)?\.safetensors$", re.IGNORECASE)
_PICKLE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt")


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


def _no_safetensors(folder: Folder, names: list[str]) -> ValueError:
    message = f"{folder.name}: has no .safetensors file"
    pickles = [n for n in names if n.lower().endswith(_PICKLE_ENDINGS) and n != "training_args.bin"]
    if pickles:
        message += (
            f". hwcfg does not read pickles such as {quoted(pickles[0])}, because they can run "
            "code. If you trust it, load it with transformers' from_pretrained, and convert it "
            "with save_pretrained"
        )
    return ValueError(message)


def find_in_folder(folder: Folder) -> str:
    """Returns the name of the folder's index, or of its only .safetensors file.

    The standard names are tried first, in the same order as transformers tries them.
    """
    names = sorted(name for name in folder.names() if not name.startswith("."))
    for standard in ("model.safetensors", "model.safetensors.index.json"):
        if standard in names:
            return standard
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
            name: {*read_index(folder.fetch(name))["weight_map"].values()} for name in variants
        }
        present = [name for name in variants if not shards[name].isdisjoint(files)]
        found = present + sorted({*unsharded}.difference(*shards.values())) or variants
    elif unsharded == files:
        found = files
    else:
        raise ValueError(f"{folder.name}: has shards, but not their model.safetensors.index.json")
    if not found:
        raise _no_safetensors(folder, names)
    if len(found) > 1:
        listed = short_list([*map(quoted, found)], 3)
        raise ValueError(
            f"{folder.name}: has several checkpoints, so pass the path of one: {listed}"
        )
    return found[0]


def name_within(folder: Folder, name: str, named_by: str) -> str:
    """Checks that the folder has a file that the file `named_by` names, and normalizes the name.

    Only the name is checked, not the target of a symlink, because the Hugging Face cache consists
    of symlinks that point outside the folder.
    """
    relative = PureWindowsPath(name)  # understands both kinds of slash, and drive letters
    if relative.anchor or ".." in relative.parts or not relative.parts or not name.isprintable():
        raise ValueError(f"{named_by}: the shard {quoted(name)} is not a file within this folder")
    if not folder.has(relative.as_posix()):
        raise ValueError(f"{named_by}: the shard {quoted(name)} is missing")
    return relative.as_posix()


def is_index(name: str) -> bool:
    return name.lower().endswith(".json")


def read_index(path: str) -> dict[str, Any]:
    """Returns the contents of an index, whose "weight_map" is known to be valid."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path}: not a regular file")
    index = user_files.read_json_object(path, limit_mib=_MAX_INDEX_MIB)
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise ValueError(f"{path}: needs a weight_map that maps tensor names to file names")
    return index


def find_shards(
    location: Location, is_wanted: Callable[[str], bool] = lambda name: True
) -> list[Shard]:
    """Lists a checkpoint's files, and downloads those that are on the Hub.

    A shard is not downloaded if `is_wanted` refuses every tensor that the index lists for it.
    """
    folder = location.folder
    file = find_in_folder(folder) if location.file is None else location.file
    path = folder.fetch(file)
    if not is_index(file):
        return [Shard(path, [])]
    weight_map = read_index(path)["weight_map"]
    if not folder.is_local:
        needed = {name for tensor, name in weight_map.items() if is_wanted(tensor)}
        weight_map = {tensor: name for tensor, name in weight_map.items() if name in needed}
    label = path if folder.is_local else f"{folder.name}: {file}"
    files = {name: name_within(folder, name, label) for name in dict.fromkeys(weight_map.values())}
    shards = {file: Shard(folder.fetch(file), []) for file in sorted({*files.values()})}
    for tensor, name in weight_map.items():
        shards[files[name]].indexed_names.append(tensor)
    return list(shards.values())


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
