"""Finds a model's config in a file, in a folder or on the Hugging Face Hub.

For a saved adapter, it also finds the base model's config. Only JSON is fetched and read, so a
repository's own code never runs.
"""

import contextlib
import errno
import os
import re
from typing import Any, NamedTuple

from hwcfg._base import no_fork
from hwcfg._base.deadline import run_with_deadline
from hwcfg._base.user_files import STANDARD_INPUT, name_of, read_json_object

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_LIMIT_MIB = 16
_MAX_ADAPTER_CHAIN = 8
_REQUEST_SECONDS = 10.0
_DEADLINE_SECONDS = 20.0

Config = dict[str, Any]


class _ConfigFile(NamedTuple):
    file_name: str  # without its folder
    contents: Config


def read_config(model: str | os.PathLike[str]) -> tuple[str, Config, Config | None]:
    """Returns a name for error messages, the model's config, and the adapter's config.

    The last is None unless `model` is a saved adapter. The model is then the adapter's base model.

    Raises:
        FileNotFoundError: There is no such path or repository.
        PermissionError: The repository is gated, or the Hub refused access.
        ConnectionError: The Hub cannot be reached, and the config is not in its cache.
        ValueError: The file is damaged.
    """
    adapter_name, adapter_config = None, None
    # An adapter's base model may itself be an adapter. The plan is for the first one.
    for _ in range(_MAX_ADAPTER_CHAIN):
        try:
            source_name, (file_name, config) = _find_config(model)
        except OSError as error:
            if adapter_name is None:
                raise
            raise type(error)(f"the base model of the adapter {adapter_name}: {error}") from None
        if "peft_type" not in config and file_name != _ADAPTER_CONFIG:
            return source_name, config, adapter_config
        base = config.get("base_model_name_or_path")
        if not isinstance(base, str) or not base.strip():
            raise ValueError(
                f"{source_name}: the adapter's 'base_model_name_or_path' names no model"
            )
        # A name that comes from a file must not make this read standard input.
        model = os.path.join(os.curdir, base) if base == STANDARD_INPUT else base
        adapter_name, adapter_config = source_name, adapter_config or config
    raise ValueError(f"{adapter_name}: more than {_MAX_ADAPTER_CHAIN} adapters lead to one another")


def _read_file(path: str) -> _ConfigFile:
    return _ConfigFile(os.path.basename(path), read_json_object(path, limit_mib=_LIMIT_MIB))


def _find_config(model: str | os.PathLike[str]) -> tuple[str, _ConfigFile]:
    """Returns a name for error messages, and the config of this model or adapter."""
    name = os.fspath(model)
    if model == STANDARD_INPUT:
        return name_of(name), _read_file(name)
    if os.path.isdir(name):
        for file_name in (_CONFIG, _ADAPTER_CONFIG):
            if os.path.exists(path := os.path.join(name, file_name)):
                return path, _read_file(path)
        raise _no_such_file(os.path.join(name, _CONFIG))
    if os.path.lexists(name):
        return name, _read_file(name)
    if not isinstance(model, str) or not _is_valid_repository_name(name):
        raise _no_such_file(name)
    try:
        return name, _fetch_from_hub(name)
    except (FileNotFoundError, ConnectionError):
        if os.path.isdir(os.path.dirname(name)):  # The name is probably a path with a typo.
            raise _no_such_file(name) from None
        raise


def _no_such_file(path: str) -> FileNotFoundError:
    advice = "no such file; give a config.json, its folder, a Hub name or a size in billions"
    return FileNotFoundError(errno.ENOENT, advice, path)


def _is_valid_repository_name(name: str) -> bool:
    part = r"\w([\w.-]{0,94}\w)?"
    if not re.fullmatch(f"({part}/)?{part}", name, re.ASCII):
        return False
    return not re.search(r"--|\.\.|\.(json|git)$", name, re.IGNORECASE)


def _fetch_from_hub(name: str) -> _ConfigFile:
    """Returns the repository's newest config, or the cached one if the Hub does not answer."""
    try:
        with no_fork:
            from huggingface_hub import constants, try_to_load_from_cache
    except ImportError:
        raise FileNotFoundError(
            f"{name!r} is not a file or folder, and looking it up on the Hugging Face Hub needs "
            "huggingface_hub, which hwcfg's 'hub' extra installs"
        ) from None

    hub_has_answered = False

    def fetch() -> _ConfigFile:
        nonlocal hub_has_answered
        file_name, commit = _find_newest_commit(name)
        hub_has_answered = True
        return _download(name, file_name, commit)

    try:
        # huggingface_hub retries its requests, and the environment can lengthen its time-outs.
        return run_with_deadline(fetch, _DEADLINE_SECONDS)
    except Exception as error:
        # A plain ValueError means a damaged or oversized file. The Hub's errors are subclasses.
        if type(error) is ValueError:
            raise
        failure = error
    if hub_has_answered:
        # The newest commit's config is not in the cache, so any config that is there is outdated.
        raise ConnectionError(
            f"{name}: its config could not be downloaded from {constants.ENDPOINT}, either into "
            f"{constants.HF_HUB_CACHE} or into a temporary folder ({_short_cause(failure)})"
        )
    # Like from_pretrained(), fall back on the cache whatever the reason for the failure.
    for file_name in (_CONFIG, _ADAPTER_CONFIG):
        if isinstance(cached_path := try_to_load_from_cache(name, file_name), str):
            return _read_file(cached_path)
    raise _error_for_user(name, failure, constants.ENDPOINT)


def _find_newest_commit(name: str) -> tuple[str, str | None]:
    """Returns the name of the repository's config file, and the hash of its newest commit."""
    import huggingface_hub as hub

    def commit_of(file_name: str) -> str | None:
        # Unlike a download, this request is not retried, and it gives the file's size in advance.
        url = hub.hf_hub_url(name, file_name)
        metadata = hub.get_hf_file_metadata(url, timeout=_REQUEST_SECONDS)
        if metadata.size and metadata.size > _LIMIT_MIB << 20:
            raise ValueError(
                f"{name}: its {file_name} is larger than the limit of {_LIMIT_MIB} MiB"
            )
        commit: str | None = metadata.commit_hash
        return commit

    try:
        return _CONFIG, commit_of(_CONFIG)
    except hub.errors.EntryNotFoundError:
        return _ADAPTER_CONFIG, commit_of(_ADAPTER_CONFIG)


def _download(name: str, file_name: str, commit: str | None) -> _ConfigFile:
    import tempfile

    import huggingface_hub as hub

    def cached_path() -> object:
        return hub.try_to_load_from_cache(name, file_name, revision=commit)

    with contextlib.suppress(OSError):  # The cache may be read-only, full or another user's.
        if not isinstance(cached_path(), str):
            # The path that this returns is ignored: if the download fails, it is an older file's.
            hub.hf_hub_download(name, file_name)
        if isinstance(path := cached_path(), str):
            return _read_file(path)
    with tempfile.TemporaryDirectory() as folder:
        return _read_file(hub.hf_hub_download(name, file_name, cache_dir=folder))


def _http_status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _short_cause(error: Exception) -> str:
    status = _http_status(error)
    return f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__


def _error_for_user(name: str, error: Exception, endpoint: str) -> OSError:
    """Converts an error from huggingface_hub into a built-in one that says what to do."""
    from huggingface_hub import errors

    status, not_local = _http_status(error), f"{name!r} is not a file or folder"
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"{name} is a gated repository: accept its terms at {endpoint}/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError) or (
        status == 404 and not isinstance(error, errors.EntryNotFoundError)
    ):
        return FileNotFoundError(
            f"{not_local}, and {endpoint} has no such repository. "
            "If it is private, run `hf auth login` or set HF_TOKEN"
        )
    if status == 404:
        return FileNotFoundError(f"the repository {name} has no {_CONFIG} or {_ADAPTER_CONFIG}")
    if status in (401, 403):
        return PermissionError(
            f"{not_local}, and {endpoint} refused access to that repository (HTTP {status}): "
            "check the name, and the token from `hf auth login` or in HF_TOKEN"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ConnectionError(
            f"{not_local}, it is not in the Hub's cache, and HF_HUB_OFFLINE forbids looking it up"
        )
    return ConnectionError(
        f"{not_local}, it is not in the Hub's cache, "
        f"and {endpoint} could not be reached ({_short_cause(error)})"
    )
