"""The installed releases of transformers and accelerate, and the oldest that plans support."""

import functools
import os
from typing import Literal

from hwcfg._base import no_fork
from hwcfg._gpu.software import constants, find, version_numbers

Library = Literal["transformers", "accelerate"]
Version = tuple[int, ...]

# scripts/trainer_check.py and check_sharding.py run sharded plans with both of these pairs.
OLDEST: dict[Library, Version] = {"transformers": (5, 17), "accelerate": (1, 15)}
_NEWEST: dict[Library, Version] = {"transformers": (5, 27), "accelerate": (1, 16)}


def planned_for(library: Library) -> Version:
    """The installed release, read without importing it.

    If there is none, the plan is for a machine that has the newest.
    """
    with no_fork:
        spec = find(library)
    path = spec.origin if spec and spec.origin else ""
    found = _version_in(path, os.stat(path).st_mtime_ns) if os.path.exists(path) else ()
    return found or _NEWEST[library]


@functools.lru_cache(maxsize=8)
def _version_in(path: str, _modified_ns: int) -> Version:
    """Reading transformers' long __init__.py each time would take as long as the plan does."""
    return version_numbers(constants(path).get("__version__"))


def named(library: Library, version: Version) -> str:
    return f"{library} {'.'.join(map(str, version))}"


def too_old(*libraries: Library) -> str | None:
    """A clause that names the releases needed and those installed, unless they are new enough."""
    found = {library: planned_for(library) for library in libraries}
    old = [library for library in libraries if found[library] < OLDEST[library]]
    if not old:
        return None
    needed = " and ".join(f"{named(library, OLDEST[library])} or later" for library in old)
    have = " and ".join(named(library, found[library]) for library in old)
    return f"needs {needed}; {have} {'are' if old[1:] else 'is'} installed"
