"""Decides whether a name is one on the Hugging Face Hub, and words the Hub's errors."""

import os
import re
from collections.abc import Callable
from typing import TypeVar

from hwcfg._base import no_fork

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
CONFIG_LIMIT_MIB = 16
REQUEST_SECONDS = 10.0
DEADLINE_SECONDS = 20.0

_Found = TypeVar("_Found")


def _is_valid_repository_name(name: str) -> bool:
    part = r"\w([\w.-]{0,94}\w)?"
    if not re.fullmatch(f"({part}/)?{part}", name, re.ASCII):
        return False
    return not re.search(r"--|\.\.|\.(json|git|safetensors)$", name, re.IGNORECASE)


def look_up(name: object, fetch: Callable[[str], _Found], no_such_file: OSError) -> _Found:
    """Returns `fetch(name)` for a name that is no local path. `fetch` may use huggingface_hub.

    Raises `no_such_file` if the name cannot be a repository's, or is probably a path with a typo.
    """
    if not isinstance(name, str) or not _is_valid_repository_name(name):
        raise no_such_file
    try:
        _import_client(name)
        return fetch(name)
    except (FileNotFoundError, ConnectionError):
        if os.path.isdir(os.path.dirname(name)):
            raise no_such_file from None
        raise


def _import_client(name: str) -> None:
    try:
        with no_fork:
            from huggingface_hub import constants, errors, try_to_load_from_cache  # noqa: F401
    except ImportError:
        raise FileNotFoundError(
            f"{name!r} is not a file or folder, and looking it up on the Hugging Face Hub needs "
            "huggingface_hub, which hwcfg's 'hub' extra installs"
        ) from None


def http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def short_cause(error: BaseException) -> str:
    status = http_status(error)
    return f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__


def error_for_user(name: str, error: Exception) -> OSError:
    """Converts an error from huggingface_hub into a built-in one that says what to do."""
    from huggingface_hub import constants, errors

    endpoint = constants.ENDPOINT
    status, not_local = http_status(error), f"{name!r} is not a file or folder"
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"{name} is a gated repository: accept its terms at {endpoint}/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(f"the repository {name} has no such branch, tag or commit")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return FileNotFoundError(
            f"{not_local}, and {endpoint} has no such repository. "
            "If it is private, run `hf auth login` or set HF_TOKEN"
        )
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
        f"and {endpoint} could not be reached ({short_cause(error)})"
    )
