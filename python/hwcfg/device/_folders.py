"""Finds a checkpoint in a local folder, or in a repository on the Hugging Face Hub."""

import errno
import os
from typing import NamedTuple, Protocol

from hwcfg._base.user_files import StrPath
from hwcfg._model import hub_access
from hwcfg._model.hub_repository import Repository


class Folder(Protocol):
    """A folder or a repository. A file's name may include subfolders, with forward slashes."""

    name: str  # for error messages
    is_local: bool

    def names(self) -> list[str]:
        """Lists the top level."""

    def has(self, file: str) -> bool: ...

    def fetch(self, file: str) -> str:
        """Returns the path from which the file can be read."""


class _LocalFolder:
    is_local = True

    def __init__(self, path: str) -> None:
        self._path, self.name = path, path or os.curdir

    def names(self) -> list[str]:
        return os.listdir(self.name)

    def has(self, file: str) -> bool:
        return os.path.isfile(self.fetch(file))

    def fetch(self, file: str) -> str:
        return os.path.join(self._path, *file.split("/"))


class Location(NamedTuple):
    folder: Folder
    file: str | None = None  # the .safetensors file or the index, if the user named one


def locate(path: StrPath, revision: str | None) -> Location:
    """Finds a file, a folder or, if nothing of that name is here, a repository."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be a string or None, not {type(revision).__name__}")
    name = os.fsdecode(path)
    try:
        os.lstat(name)
    except FileNotFoundError as error:
        no_such_file = error
    else:
        if revision is not None:
            raise ValueError(f"revision is only for a name on the Hub, but {name} is a local path")
        if os.path.isdir(name):
            return Location(_LocalFolder(name))
        return Location(_LocalFolder(os.path.dirname(name)), os.path.basename(name))
    try:
        found = hub_access.look_up(path, lambda name: Repository(name, revision), no_such_file)
    except ConnectionError as error:
        # The name may be meant as a path, and a missing path has this error with or without a Hub.
        raise FileNotFoundError(errno.ENOENT, str(error)) from None
    return Location(found)
