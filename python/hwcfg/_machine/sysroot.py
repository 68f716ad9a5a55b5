"""Turns the `sysroot` and `cpuid_dump` arguments into what the C code reads from."""

import os
from collections.abc import Callable
from typing import cast

from hwcfg import _core
from hwcfg._base.user_files import STANDARD_INPUT, StrPath, name_of, read_bytes, read_json_object

CAPTURE_FORMAT = "hwcfg-capture"
CAPTURE_VERSION = 1
_LIMIT_MIB = 64


class StoredFiles:
    """A capture's files in memory. Paths are only dict keys and never reach the file system."""

    def __init__(
        self,
        files: dict[str, str],
        folders: dict[str, list[str]],
        links: dict[str, str] | None = None,
    ) -> None:
        self._files = {path.encode(): text.encode() for path, text in files.items()}
        self._folders = {
            path.encode(): [name.encode() for name in names] for path, names in folders.items()
        }
        self._links = {path.encode(): to.encode() for path, to in (links or {}).items()}
        self.nvidia_gpus: list[dict[str, object]] = []
        self.gpu_problems: list[str] = []
        # Each row is two PCI addresses and their number of links. None if the capture has no data.
        self.nvlinks: list[tuple[str, str, int | None]] | None = None

    def read(self, path: bytes) -> bytes | None:
        return self._files.get(path)

    def link(self, path: bytes) -> bytes | None:
        return self._links.get(path)

    def list(self, path: bytes) -> list[bytes] | None:
        return self._folders.get(path)


EMPTY_ROOT = StoredFiles({}, {})


class ReadOnce:
    """A path together with its contents, because a pipe cannot be read a second time."""

    def __init__(self, path: StrPath, read: Callable[[StrPath], object]) -> None:
        self._path = path
        self.contents = read(path)

    def __fspath__(self) -> str:
        return os.fspath(self._path)


def _checked_path(name: str, value: StrPath) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str):
        raise TypeError(f"{name} must be a str or os.PathLike, not {type(value).__name__}")
    if value == STANDARD_INPUT:
        return path
    if not os.path.exists(path):
        raise ValueError(f"{name} {path!r} does not exist")
    # Path("-") is a file, so it must not become the string "-", which means standard input.
    return os.path.join(os.curdir, path) if path == STANDARD_INPUT else path


def _load_capture(path: str) -> StoredFiles:
    capture = read_json_object(path, limit_mib=_LIMIT_MIB)
    if capture.get("format") != CAPTURE_FORMAT:
        raise ValueError(f'its "format" is not "{CAPTURE_FORMAT}"')
    if capture.get("version") != CAPTURE_VERSION:
        raise ValueError(f"its version is {capture.get('version')!r}; a newer hwcfg may read it")
    try:
        stored = StoredFiles(capture["files"], capture["folders"], capture.get("links"))
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            'its "files" and "links" must hold texts, and its "folders" lists of names'
        ) from None
    gpus = capture.get("nvidia_gpus", [])
    if not isinstance(gpus, list) or not all(isinstance(gpu, dict) for gpu in gpus):
        raise ValueError('its "nvidia_gpus" must be a list of objects')
    stored.nvidia_gpus = gpus
    problems = capture.get("gpu_problems", [])
    if not isinstance(problems, list) or not all(isinstance(text, str) for text in problems):
        raise ValueError('its "gpu_problems" must be a list of texts')
    stored.gpu_problems = problems
    if (nvlinks := capture.get("nvlinks")) is not None:
        shapes = ([str, str, int], [str, str, type(None)])
        if not isinstance(nvlinks, list) or not all(
            isinstance(row, list) and [*map(type, row)] in shapes for row in nvlinks
        ):
            raise ValueError('its "nvlinks" must be a list of [address, address, count]')
        stored.nvlinks = [tuple(row) for row in nvlinks]
    return stored


def _message_without_path(error: Exception, path: str) -> str:
    return str(error).removeprefix(f"{name_of(path)}: ")


def resolve(sysroot: StrPath) -> bytes | StoredFiles:
    """Returns the root that _core takes: a folder's encoded path, or a loaded capture."""
    if isinstance(sysroot, ReadOnce):
        return cast("bytes | StoredFiles", sysroot.contents)
    path = _checked_path("sysroot", sysroot)
    if path != STANDARD_INPUT and os.path.isdir(path):
        if not any(os.path.isdir(os.path.join(path, top)) for top in ("proc", "sys")):
            raise ValueError(f"sysroot {path!r} holds neither proc/ nor sys/")
        return os.fsencode(path)
    try:
        return _load_capture(path)
    except (OSError, ValueError) as error:
        is_archive = ".tar" in os.path.basename(path) or path.endswith((".tgz", ".zip"))
        cause = "unpack an archive first" if is_archive else _message_without_path(error, path)
        raise ValueError(
            f"sysroot {path!r} is neither a folder nor a file from 'hwcfg capture': {cause}"
        ) from None


def read_cpuid_dump(cpuid_dump: StrPath) -> bytes:
    if isinstance(cpuid_dump, ReadOnce):
        return cast(bytes, cpuid_dump.contents)
    path = _checked_path("cpuid_dump", cpuid_dump)
    try:
        contents = read_bytes(path, limit_mib=_LIMIT_MIB).replace(b"\r", b"\n")
        if not contents.strip():
            raise ValueError("it is empty, so 'cpuid -r' wrote nothing")
        _core.check_cpuid_dump(contents)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cpuid_dump {path!r} cannot be used: {_message_without_path(error, path)}"
        ) from None
    return contents
