"""The installed releases of transformers, accelerate and TRL, and the oldest that plans support."""

import functools
import os
from typing import Literal

from hwcfg._base import no_fork
from hwcfg._base.keyword_error import KeywordError
from hwcfg._gpu.software import find_module, read_constants, version_numbers
from hwcfg._model.trainers import TRAITS, Trainer

Library = Literal["transformers", "accelerate", "trl"]
Version = tuple[int, ...]

# scripts/trainer_check.py and check_sharding.py run sharded plans with both of these pairs of
# transformers and accelerate. scripts/check_trl.py runs TRL.
_OLDEST: dict[Library, Version] = {"transformers": (5, 17), "accelerate": (1, 15), "trl": (1, 21)}
_NEWEST: dict[Library, Version] = {"transformers": (5, 27), "accelerate": (1, 16), "trl": (1, 21)}


def installed_version(library: Library) -> Version:
    """Reads the installed release without importing the library.

    If it is not installed, the plan must be for another machine, which is assumed to have the
    newest release.
    """
    with no_fork:
        spec = find_module(library)
    path = spec.origin if spec and spec.origin else ""
    found = _version_in(library, path, os.stat(path).st_mtime_ns) if os.path.exists(path) else ()
    return found or _NEWEST[library]


@functools.lru_cache(maxsize=8)
def _version_in(library: Library, path: str, _modified_ns: int) -> Version:
    """Reading transformers' long __init__.py each time would take as long as a whole plan."""
    if found := version_numbers(read_constants(path).get("__version__")):
        return found
    with no_fork:  # Newer releases of TRL have their version only in the package's metadata.
        import importlib.metadata
    try:
        return version_numbers(importlib.metadata.version(library))
    except importlib.metadata.PackageNotFoundError:
        return ()


class InstalledVersions(dict[Library, Version]):
    """Looks each library up only once. A lookup searches sys.path, and a plan needs several."""

    def __missing__(self, library: Library) -> Version:
        return self.setdefault(library, installed_version(library))


def release_name(library: Library, version: Version) -> str:
    return f"{library} {'.'.join(map(str, version))}"


def upgrade_needed(installed: InstalledVersions, *libraries: Library) -> str | None:
    """Returns a clause that names the needed and the installed releases, if any is too old."""
    old = [library for library in libraries if installed[library] < _OLDEST[library]]
    if not old:
        return None
    needed = " and ".join(f"{release_name(name, _OLDEST[name])} or later" for name in old)
    found = " and ".join(release_name(name, installed[name]) for name in old)
    return f"needs {needed}; {found} {'are' if len(old) > 1 else 'is'} installed"


def require_recent_trl(trainer: Trainer, installed: InstalledVersions) -> None:
    """Older releases of TRL build the full logits, and so need far more memory than is planned."""
    if TRAITS[trainer].library == "trl" and (needs := upgrade_needed(installed, "trl")):
        raise KeywordError("{trainer}={name!r} {needs}", name=trainer, needs=needs)
