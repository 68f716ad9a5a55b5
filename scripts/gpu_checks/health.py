"""Compares each GPU's health, as `hwcfg check` reads it, with what nvidia-smi reports."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from bench.harness import Row
from gpu_checks._runner import Checks, Skipped

# Maps each key of the report to the field of `nvidia-smi --query-gpu` that should agree with it.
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
# Maps nvidia-smi's values to the report's, where the two differ.
_REPORT_VALUES: dict[str, object] = {"reset": "gpu-reset", "reboot": "node-reboot"}
_REPORT_VALUES |= dict.fromkeys(("enabled", "yes", "active"), True)
_REPORT_VALUES |= dict.fromkeys(("disabled", "no", "not-active"), False)


def nvidia_smi(address: str, field: str) -> str | None:
    """Returns one field of the GPU at a PCI address, or None if nvidia-smi lacks that field."""
    query = ["-i", address, f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise Skipped("nvidia-smi is not installed") from None
    output = (done.stdout + done.stderr).strip()
    if "not a valid field" in output:
        return None
    if done.returncode:
        raise RuntimeError(f"nvidia-smi ended with status {done.returncode}: {output}")
    return done.stdout.strip()


def _as_report_value(output: str) -> object:
    """Converts a value that nvidia-smi printed to the value that the report should have."""
    word = "-".join(output.lower().replace("_", " ").split())
    if word in ("n/a", "not-supported") or word.startswith("["):
        return None
    return (
        int(float(word)) if word.replace(".", "", 1).isdecimal() else _REPORT_VALUES.get(word, word)
    )


def compare(card: dict[str, Any], name: str) -> Row:
    measure, ours, address = f"GPU {card['index']}: {name}", card[name], card["pci_bus_id"]
    output = nvidia_smi(address, FIELDS[name])
    if output is None:
        return Row(measure, str(ours), f"nvidia-smi has no {FIELDS[name]}", "", "", None)
    theirs = _as_report_value(output)
    if theirs == "completed":  # Fabric registration has finished, but it may have failed.
        status = nvidia_smi(address, "fabric.status") or "N/A"
        output = f"{output}, {status}"
        theirs = _as_report_value(status) and ("ready" if status == "Success" else "failed")
    met = theirs == (ours.lower() if isinstance(ours, str) else ours)
    return Row(measure, str(ours), f"nvidia-smi {output}", "", "equal", met)


def result_of_check(command: list[str]) -> dict[str, Any]:
    """Runs the check, logs its JSON and returns it. The caller judges it by its findings."""
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout)
    if not done.stdout.strip():
        raise RuntimeError(f"the check ended with status {done.returncode} and gave no result")
    return dict(json.loads(done.stdout))


def finding_rows(result: dict[str, Any]) -> Iterator[Row]:
    for finding in (*result["findings"], *result["notes"]):
        met = False if finding["severity"] == "error" else None
        yield Row(f"{finding['severity']} {finding['id']}", finding["message"], "", "", "", met)


def _check() -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the result of a local check, and the entry of its only rank."""
    result = result_of_check([sys.executable, "-m", "hwcfg", "check", "--local", "--json"])
    (entry,) = result["ranks"]
    return result, entry


def check() -> Iterator[Row]:
    result, entry = _check()
    yield from finding_rows(result)
    proven, cards = entry["proven_gpus"], entry["report"]["health"]["gpus"]
    yield Row(
        "GPUs that passed the CUDA test", str(proven), "", "", "all", 0 < len(proven) == len(cards)
    )


def against_nvidia_smi() -> Iterator[Row]:
    for card in _check()[1]["report"]["health"]["gpus"]:
        yield from (compare(card, name) for name in FIELDS)
        for name, value in card.items():
            if name not in (*FIELDS, "index", "number"):
                yield Row(f"GPU {card['index']}: {name}", str(value), "", "", "", None)
    # The full output goes to the log, where it helps to explain a difference.
    subprocess.run(["nvidia-smi", "-q"], check=False)


def checks() -> Checks:
    return {row.__name__: row for row in (check, against_nvidia_smi)}
