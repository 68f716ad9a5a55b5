"""Finds a model's config: in a file or folder, on the Hugging Face Hub, or behind an adapter.

Only JSON is fetched and read, so a repository's own code never runs.
"""

import errno
import os
from typing import Any

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_LIMIT_MIB = 16
_LONGEST_ADAPTER_CHAIN = 8
_REQUEST_SECONDS = 10.0
_DEADLINE_SECONDS = 20.0


def read_config(model: str | os.PathLike[str]) -> tuple[str, dict[str, Any]]:
    """The config, after the name that messages should give its source.

    Raises FileNotFoundError for an absent path or repository, PermissionError for a gated one,
    ConnectionError where the Hub cannot be asked, and ValueError for a damaged file.
    """
    # json takes longer to import than a plan.
    from hwcfg._base.user_files import STANDARD_INPUT, read_json_object

    adapter = None
    for _ in range(_LONGEST_ADAPTER_CHAIN):
        try:
            source, path = _locate(model)
        except OSError as error:
            if adapter is None:
                raise
            raise type(error)(f"the base model of the adapter {adapter}: {error}") from None
        config = read_json_object(path, limit_mib=_LIMIT_MIB)
        if "peft_type" not in config and os.path.basename(path) != _ADAPTER_CONFIG:
            return source, config
        base = config.get("base_model_name_or_path")
        if not isinstance(base, str) or not base.strip():
            raise ValueError(f"{source}: the adapter's 'base_model_name_or_path' names no model")
        adapter, model = source, os.path.join(os.curdir, base) if base == STANDARD_INPUT else base
    raise ValueError(f"{adapter}: more than {_LONGEST_ADAPTER_CHAIN} adapters lead to one another")


def _locate(model: str | os.PathLike[str]) -> tuple[str, str]:
    from hwcfg._base.user_files import STANDARD_INPUT, name_of

    name = os.fspath(model)
    if model == STANDARD_INPUT:
        return name_of(name), name
    if os.path.isdir(name):
        for file in (_CONFIG, _ADAPTER_CONFIG):
            if os.path.exists(path := os.path.join(name, file)):
                return path, path
        raise _no_such_file(os.path.join(name, _CONFIG))
    if os.path.lexists(name):
        return name, name
    if not isinstance(model, str) or not _could_name_a_repository(name):
        raise _no_such_file(name)
    try:
        return name, _fetch_in_time(name)
    except (FileNotFoundError, ConnectionError):
        if os.path.isdir(os.path.dirname(name)):  # more likely a slip in a path than a name
            raise _no_such_file(name) from None
        raise


def _no_such_file(path: str) -> FileNotFoundError:
    advice = "no such file; give a config.json, its folder, a Hub name or a size in billions"
    return FileNotFoundError(errno.ENOENT, advice, path)


def _could_name_a_repository(name: str) -> bool:
    import re

    word = r"\w([\w.-]{0,94}\w)?"
    if not re.fullmatch(f"({word}/)?{word}", name, re.ASCII):
        return False
    return not re.search(r"--|\.\.|\.(json|git)$", name, re.IGNORECASE)


def _fetch_in_time(name: str) -> str:
    """huggingface_hub retries, and lets the environment lift its time-outs, so it gets a thread."""
    import threading

    try:
        from huggingface_hub import constants, try_to_load_from_cache
    except ImportError:
        raise FileNotFoundError(
            f"{name!r} is no file or folder, and looking it up on the Hugging Face Hub needs "
            "huggingface_hub, which hwcfg's 'hub' extra installs"
        ) from None

    outcome: list[str | Exception] = []

    def work() -> None:
        try:
            outcome.append(_fetch(name))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=work, name="hwcfg-hub", daemon=True)
    thread.start()
    thread.join(_DEADLINE_SECONDS)
    result = outcome[0] if outcome else TimeoutError(f"no answer in {_DEADLINE_SECONDS:g} s")
    if isinstance(result, str):
        return result
    if type(result) is ValueError:
        raise result
    # As from_pretrained does, use the cache whatever kept the Hub from answering.
    for file in (_CONFIG, _ADAPTER_CONFIG):
        if isinstance(cached := try_to_load_from_cache(name, file), str):
            return cached
    raise _explained(name, result, constants.ENDPOINT) from None


def _fetch(name: str) -> str:
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return _download(name, _CONFIG)
    except EntryNotFoundError:
        return _download(name, _ADAPTER_CONFIG)


def _download(name: str, file: str) -> str:
    import huggingface_hub as hub

    # Unlike the download, this fails at once, and it gives the size before any byte is fetched.
    found = hub.get_hf_file_metadata(hub.hf_hub_url(name, file), timeout=_REQUEST_SECONDS)
    if found.size and found.size > _LIMIT_MIB << 20:
        raise ValueError(f"{name}: its {file} is larger than the limit of {_LIMIT_MIB} MiB")
    cached = hub.try_to_load_from_cache(name, file, revision=found.commit_hash)
    return cached if isinstance(cached, str) else str(hub.hf_hub_download(name, file))


def _explained(name: str, error: Exception, endpoint: str) -> OSError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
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
    cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return ConnectionError(
        f"{name!r} is no file or folder, it is not in the Hub's cache, "
        f"and {endpoint} could not be reached ({cause})"
    )
