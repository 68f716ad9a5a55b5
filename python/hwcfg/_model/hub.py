"""Finds a model's config in a file, in a folder or on the Hugging Face Hub.

For a saved adapter, it also finds the base model's config. Only JSON is fetched and read, so a
repository's own code never runs.
"""

import contextlib
import errno
import os
from typing import Any, NamedTuple

from hwcfg._base.deadline import run_with_deadline
from hwcfg._base.user_files import STANDARD_INPUT, name_of, read_json_object
from hwcfg._model import hub_access
from hwcfg._model.hub_access import ADAPTER_CONFIG, CONFIG, CONFIG_LIMIT_MIB

_MAX_ADAPTER_CHAIN = 8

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
        if "peft_type" not in config and file_name != ADAPTER_CONFIG:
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
    return _ConfigFile(os.path.basename(path), read_json_object(path, limit_mib=CONFIG_LIMIT_MIB))


def _find_config(model: str | os.PathLike[str]) -> tuple[str, _ConfigFile]:
    """Returns a name for error messages, and the config of this model or adapter."""
    name = os.fspath(model)
    if model == STANDARD_INPUT:
        return name_of(name), _read_file(name)
    if os.path.isdir(name):
        for file_name in (CONFIG, ADAPTER_CONFIG):
            if os.path.exists(path := os.path.join(name, file_name)):
                return path, _read_file(path)
        raise _no_such_file(os.path.join(name, CONFIG))
    if os.path.lexists(name):
        return name, _read_file(name)
    return name, hub_access.look_up(model, _fetch_from_hub, _no_such_file(name))


def _no_such_file(path: str) -> FileNotFoundError:
    advice = "no such file; give a config.json, its folder, a Hub name or a size in billions"
    return FileNotFoundError(errno.ENOENT, advice, path)


def _fetch_from_hub(name: str) -> _ConfigFile:
    """Returns the repository's newest config, or the cached one if the Hub does not answer."""
    from huggingface_hub import constants, errors, try_to_load_from_cache

    hub_has_answered = False

    def fetch() -> _ConfigFile:
        nonlocal hub_has_answered
        file_name, commit = _find_newest_commit(name)
        hub_has_answered = True
        return _download(name, file_name, commit)

    try:
        # huggingface_hub retries its requests, and the environment can lengthen its time-outs.
        return run_with_deadline(fetch, hub_access.DEADLINE_SECONDS)
    except Exception as error:
        # A plain ValueError means a damaged or oversized file. The Hub's errors are subclasses.
        if type(error) is ValueError:
            raise
        failure = error
    if hub_has_answered:
        # The newest commit's config is not in the cache, so any config that is there is outdated.
        cause = hub_access.short_cause(failure)
        raise ConnectionError(
            f"{name}: its config could not be downloaded from {constants.ENDPOINT}, either into "
            f"{constants.HF_HUB_CACHE} or into a temporary folder ({cause})"
        )
    # Like from_pretrained(), fall back on the cache whatever the reason for the failure.
    for file_name in (CONFIG, ADAPTER_CONFIG):
        if isinstance(cached_path := try_to_load_from_cache(name, file_name), str):
            return _read_file(cached_path)
    if isinstance(failure, errors.EntryNotFoundError) and hub_access.http_status(failure) == 404:
        raise FileNotFoundError(f"the repository {name} has no {CONFIG} or {ADAPTER_CONFIG}")
    raise hub_access.error_for_user(name, failure)


def _find_newest_commit(name: str) -> tuple[str, str | None]:
    """Returns the name of the repository's config file, and the hash of its newest commit."""
    import huggingface_hub as hub

    def commit_of(file_name: str) -> str | None:
        # Unlike a download, this request is not retried, and it gives the file's size in advance.
        url = hub.hf_hub_url(name, file_name)
        metadata = hub.get_hf_file_metadata(url, timeout=hub_access.REQUEST_SECONDS)
        if metadata.size and metadata.size > CONFIG_LIMIT_MIB << 20:
            raise ValueError(
                f"{name}: its {file_name} is larger than the limit of {CONFIG_LIMIT_MIB} MiB"
            )
        commit: str | None = metadata.commit_hash
        return commit

    try:
        return CONFIG, commit_of(CONFIG)
    except hub.errors.EntryNotFoundError:
        return ADAPTER_CONFIG, commit_of(ADAPTER_CONFIG)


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
