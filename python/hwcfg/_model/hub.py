"""Finds a model's config: in a file or folder, on the Hugging Face Hub, or behind an adapter.

Only JSON is fetched and read, so a repository's own code never runs.
"""

import contextlib
import errno
import os
import re
import threading
from typing import Any

from hwcfg._base import no_fork
from hwcfg._base.user_files import STANDARD_INPUT, name_of, read_json_object

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_LIMIT_MIB = 16
_LONGEST_ADAPTER_CHAIN = 8
_REQUEST_SECONDS = 10.0
_DEADLINE_SECONDS = 20.0

Config = dict[str, Any]


def read_config(model: str | os.PathLike[str]) -> tuple[str, Config, Config | None]:
    """The name that messages should give its source, the config, and that of any adapter given.

    Raises FileNotFoundError for an absent path or repository, PermissionError for a gated one,
    ConnectionError where the Hub cannot be asked, and ValueError for a damaged file.
    """
    adapter, adapter_config = None, None
    for _ in range(_LONGEST_ADAPTER_CHAIN):
        try:
            source, file, config = _find(model)
        except OSError as error:
            if adapter is None:
                raise
            raise type(error)(f"the base model of the adapter {adapter}: {error}") from None
        if "peft_type" not in config and file != _ADAPTER_CONFIG:
            return source, config, adapter_config
        base = config.get("base_model_name_or_path")
        if not isinstance(base, str) or not base.strip():
            raise ValueError(f"{source}: the adapter's 'base_model_name_or_path' names no model")
        adapter, model = source, os.path.join(os.curdir, base) if base == STANDARD_INPUT else base
        adapter_config = adapter_config or config
    raise ValueError(f"{adapter}: more than {_LONGEST_ADAPTER_CHAIN} adapters lead to one another")


def _read(path: str) -> tuple[str, Config]:
    return os.path.basename(path), read_json_object(path, limit_mib=_LIMIT_MIB)


def _find(model: str | os.PathLike[str]) -> tuple[str, str, Config]:
    """The name of the source, the file's own name, and what it holds."""
    name = os.fspath(model)
    if model == STANDARD_INPUT:
        return name_of(name), *_read(name)
    if os.path.isdir(name):
        for file in (_CONFIG, _ADAPTER_CONFIG):
            if os.path.exists(path := os.path.join(name, file)):
                return path, *_read(path)
        raise _no_such_file(os.path.join(name, _CONFIG))
    if os.path.lexists(name):
        return name, *_read(name)
    if not isinstance(model, str) or not _could_name_a_repository(name):
        raise _no_such_file(name)
    try:
        return name, *_fetch_in_time(name)
    except (FileNotFoundError, ConnectionError):
        if os.path.isdir(os.path.dirname(name)):  # more likely a slip in a path than a name
            raise _no_such_file(name) from None
        raise


def _no_such_file(path: str) -> FileNotFoundError:
    advice = "no such file; give a config.json, its folder, a Hub name or a size in billions"
    return FileNotFoundError(errno.ENOENT, advice, path)


def _could_name_a_repository(name: str) -> bool:
    word = r"\w([\w.-]{0,94}\w)?"
    if not re.fullmatch(f"({word}/)?{word}", name, re.ASCII):
        return False
    return not re.search(r"--|\.\.|\.(json|git)$", name, re.IGNORECASE)


def _fetch_in_time(name: str) -> tuple[str, Config]:
    """huggingface_hub retries, and lets the environment lift its time-outs, so it gets a thread."""
    try:
        with no_fork:
            from huggingface_hub import constants, try_to_load_from_cache
    except ImportError:
        raise FileNotFoundError(
            f"{name!r} is no file or folder, and looking it up on the Hugging Face Hub needs "
            "huggingface_hub, which hwcfg's 'hub' extra installs"
        ) from None

    outcome: list[tuple[str, Config] | Exception] = []
    answered = threading.Event()

    def work() -> None:
        try:
            file, commit = _look_up(name)
            answered.set()
            outcome.append(_download(name, file, commit))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=work, name="hwcfg-hub", daemon=True)
    thread.start()
    thread.join(_DEADLINE_SECONDS)
    result = outcome[0] if outcome else TimeoutError(f"no answer in {_DEADLINE_SECONDS:g} s")
    if not isinstance(result, Exception):
        return result
    if type(result) is ValueError:
        raise result
    if answered.is_set():  # the Hub has named a config that the cache lacks, so a cached one is old
        raise ConnectionError(
            f"{name}: its config could be fetched from {constants.ENDPOINT} neither into "
            f"{constants.HF_HUB_CACHE} nor into a temporary folder ({_cause(result)})"
        )
    # As from_pretrained does, use the cache whatever kept the Hub from answering.
    for file in (_CONFIG, _ADAPTER_CONFIG):
        if isinstance(cached := try_to_load_from_cache(name, file), str):
            return _read(cached)
    raise _explained(name, result, constants.ENDPOINT) from None


def _look_up(name: str) -> tuple[str, str | None]:
    """The file that the repository has, and its newest commit."""
    import huggingface_hub as hub

    def commit_of(file: str) -> str | None:
        # Unlike the download, this fails at once, and it gives the size before any byte is fetched.
        found = hub.get_hf_file_metadata(hub.hf_hub_url(name, file), timeout=_REQUEST_SECONDS)
        if found.size and found.size > _LIMIT_MIB << 20:
            raise ValueError(f"{name}: its {file} is larger than the limit of {_LIMIT_MIB} MiB")
        commit: str | None = found.commit_hash
        return commit

    try:
        return _CONFIG, commit_of(_CONFIG)
    except hub.errors.EntryNotFoundError:
        return _ADAPTER_CONFIG, commit_of(_ADAPTER_CONFIG)


def _download(name: str, file: str, commit: str | None) -> tuple[str, Config]:
    import tempfile

    import huggingface_hub as hub

    def cached() -> object:
        return hub.try_to_load_from_cache(name, file, revision=commit)

    with contextlib.suppress(OSError):  # the cache may be read-only, full or another user's
        if not isinstance(cached(), str):
            # What this returns may be an older file, which it falls back on if the Hub falters.
            hub.hf_hub_download(name, file)
        if isinstance(path := cached(), str):
            return _read(path)
    with tempfile.TemporaryDirectory() as folder:
        return _read(hub.hf_hub_download(name, file, cache_dir=folder))


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cause(error: Exception) -> str:
    status = _status(error)
    return f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__


def _explained(name: str, error: Exception, endpoint: str) -> OSError:
    from huggingface_hub import errors

    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"{name} is a gated repository: accept its terms at {endpoint}/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError) or (
        status == 404 and not isinstance(error, errors.EntryNotFoundError)
    ):
        return FileNotFoundError(
            f"{name!r} is no file or folder, and {endpoint} has no such repository. "
            "If it is private, run `hf auth login` or set HF_TOKEN"
        )
    if status == 404:
        return FileNotFoundError(f"the repository {name} has no {_CONFIG} or {_ADAPTER_CONFIG}")
    if status in (401, 403):
        return PermissionError(
            f"{name!r} is no file or folder, and {endpoint} refused access to that repository "
            f"(HTTP {status}): check the name, and the token of `hf auth login` or HF_TOKEN"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ConnectionError(
            f"{name!r} is no file or folder, it is not in the Hub's cache, "
            "and HF_HUB_OFFLINE forbids looking it up"
        )
    return ConnectionError(
        f"{name!r} is no file or folder, it is not in the Hub's cache, "
        f"and {endpoint} could not be reached ({_cause(error)})"
    )
