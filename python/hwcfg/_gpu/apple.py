"""Apple silicon's GPU, which is part of the processor."""

import os
from typing import Any

from hwcfg import _facts

# Darwin 23 is macOS 14. The kernel's number is used because macOS tells old programs it is 10.16.
_FIRST_DARWIN_WITH_BF16 = 23


def visible() -> list[dict[str, Any]]:
    """Nothing on an Intel Mac or under Rosetta, for which torch is no longer built."""
    system = os.uname()
    if system.machine != "arm64":
        return []
    memory = _facts.memory()
    return [
        {
            "name": _facts.cpu().name,
            "total_bytes": memory.total_bytes,
            "free_bytes": memory.available_bytes,
            "bf16": int(system.release.partition(".")[0]) >= _FIRST_DARWIN_WITH_BF16,
            "tf32": False,
            "fp8": False,
            "unified_memory": True,
            "mig": False,
        }
    ]
