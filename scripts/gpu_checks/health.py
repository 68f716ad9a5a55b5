"""Each card's health as `hwcfg check` reads it, against nvidia-smi."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from bench.harness import Row

# By the report's name: the field of `nvidia-smi --query-gpu` that should say the same.
FIELDS = {
    "ecc_enabled": "ecc.mode.current",
    "ecc_uncorrected": "ecc.errors.uncorrected.volatile.total",
    "remapped_uncorrectable_rows": "remapped_rows.uncorrectable",
    "remap_pending": "remapped_rows.pending",
    "remap_failed": "remapped_rows.failure",
    "retirement_pending": "retired_pages.pending",
    "recovery_action": "gpu_recovery_action",
    "hardware_slowdown": "clocks_event_reasons.hw_slowdown",
    "thermal_slowdown": "clocks_event_reasons.hw_thermal_slowdown",
    "power_brake": "clocks_event_reasons.hw_power_brake_slowdown",
    "power_limit_w": "enforced.power.limit",
    "default_power_limit_w": "power.default_limit",
    "pcie_width": "pcie.link.width.current",
    "pcie_max_width": "pcie.link.width.max",
    "pcie_max_generation": "pcie.link.gen.max",
    "fabric": "fabric.state",
    "compute_mode": "compute_mode",
    "persistence": "persistence_mode",
    "vbios": "vbios_version",
}
_WORDS: dict[str, object] = {"enabled": True, "yes": True, "active": True, "completed": "ready"}
_WORDS |= dict.fromkeys(("disabled", "no", "not active"), False)


def nvidia_smi(address: str, field: str) -> str:
    """A driver that does not know the field has no value for it."""
    query = ["-i", address, f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    done = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, check=False)
    return "N/A" if done.returncode else done.stdout.strip()


def _agree(ours: Any, theirs: str) -> bool:
    word = theirs.lower()
    if word == "n/a" or word.startswith("["):
        return ours is None
    if isinstance(ours, str) and word.replace("_", "-") == ours.lower():
        return True
    is_number = word.replace(".", "", 1).isdecimal()
    return bool(ours == (int(float(word)) if is_number else _WORDS.get(word, word)))


def verdict(result: dict[str, Any]) -> Iterator[Row]:
    for finding in (*result["findings"], *result["notes"]):
        met = False if finding["severity"] == "error" else None
        yield Row(f"{finding['severity']} {finding['id']}", finding["message"], "", "", "", met)


def rows() -> Iterator[Row]:
    command = [sys.executable, "-m", "hwcfg", "check", "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    (entry,) = result["ranks"]
    proven, cards = entry["proven_gpus"], entry["report"]["health"]["gpus"]
    yield Row("GPUs proven", str(proven), "", "", "all", 0 < len(proven) == len(cards))
    for card in cards:
        for name, value in card.items():
            measure = f"GPU {card['index']}: {name}"
            if name in FIELDS:
                theirs = nvidia_smi(card["pci_bus_id"], FIELDS[name])
                peer = f"nvidia-smi {theirs}"
                yield Row(measure, str(value), peer, "", "equal", _agree(value, theirs))
            elif name not in ("index", "number"):
                yield Row(measure, str(value), "", "", "", None)
    yield from verdict(result)
