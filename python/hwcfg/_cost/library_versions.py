"""The installed releases of the libraries that run a plan, and the oldest that plans support."""

import functools
import os
from typing import Literal

from hwcfg._base import no_fork
from hwcfg._base.keyword_error import KeywordError
from hwcfg._gpu.software import find_module, read_constants, version_numbers
from hwcfg._model.trainers import Trainer

Library = Literal["torch", "transformers", "accelerate", "trl", "vllm"]
Version = tuple[int, ...]

# scripts/trainer_check.py and check_sharding.py run sharded plans with both of these pairs.
_OLDEST: dict[Library, Version] = {"transformers": (5, 17), "accelerate": (1, 15)}
_NEWEST: dict[Library, Version] = {
    "torch": (2, 13),
    "transformers": (5, 27),
    "accelerate": (1, 16),
    "trl": (1, 21),
    "vllm": (),  # No release is assumed, since servers often keep an old one.
}
# Before this release of torch, SDPA on the CPU keeps the full scores if the keys are grouped.
CPU_SDPA_TAKES_GROUPED_KEYS = (2, 9)
# While older releases of transformers generate, they copy an expert's weights for each of its
# tokens, and grouped keys for each of their heads.
DECODES_WITHOUT_COPIES = (5, 27)
# Older releases of TRL compute the loss in other ways, some of them from the full logits.
_OLDEST_FOR_TRAINER: dict[Trainer, dict[Library, Version]] = {
    "trainer": {},
    "sft": {"trl": (1, 21), "transformers": _OLDEST["transformers"]},
    "dpo": {"trl": (1, 21), "transformers": _OLDEST["transformers"]},
    "grpo": {"trl": (1, 21), "transformers": DECODES_WITHOUT_COPIES},
}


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
    if library == "torch":
        path = os.path.join(os.path.dirname(path), "version.py")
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


def release_name(library: str, version: Version) -> str:
    return f"{library} {'.'.join(map(str, version))}"


def upgrade_needed(installed: InstalledVersions, *libraries: Library) -> str | None:
    """Returns a clause that names the needed and the installed releases, if any is too old."""
    return _clause_if_older(installed, {library: _OLDEST[library] for library in libraries})


def _clause_if_older(installed: InstalledVersions, oldest: dict[Library, Version]) -> str | None:
    old = [library for library in oldest if installed[library] < oldest[library]]
    if not old:
        return None
    needed = " and ".join(f"{release_name(name, oldest[name])} or later" for name in old)
    found = " and ".join(release_name(name, installed[name]) for name in old)
    return f"needs {needed}; {found} {'are' if len(old) > 1 else 'is'} installed"


def require_recent_trl(trainer: Trainer, installed: InstalledVersions) -> None:
    """Raises ValueError if a library is older than any that this trainer was measured with."""
    if needs := _clause_if_older(installed, _OLDEST_FOR_TRAINER[trainer]):
        raise KeywordError("{trainer}={name!r} {needs}", name=trainer, needs=needs)
