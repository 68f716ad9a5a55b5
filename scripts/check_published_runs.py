"""Prints the error of estimate_memory() against tests/planning/published_runs.json.

With --held-out, it uses held_out_runs.json instead, and also compares plans with what happened.
That needs the trace extra.
"""

import argparse
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import hwcfg

TABLE = Path(__file__).resolve().parents[1] / "tests" / "planning" / "published_runs.json"
HELD_OUT = TABLE.with_name("held_out_runs.json")
# The keys are whether the plan fits, and whether the run completed.
OUTCOMES = {
    (True, True): "Fits, and ran",
    (True, False): "Fits, but failed",
    (False, True): "Does not fit, but ran",
    (False, False): "Does not fit, and failed",
}
TIGHT = 0.9  # a plan that takes this share of its budget says something about the headroom


class PublishedRun(NamedTuple):
    """A training run on a real GPU. `allocated_bytes` is its peak, if that was measured."""

    config: dict[str, Any]
    settings: dict[str, Any]  # keywords of estimate_memory()
    gpu: str
    gpu_mib: int | None = None
    group: str = ""
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    device_bytes: int | None = None
    completed: bool = True

    def error(self) -> float:
        """Returns the estimate's relative error, which is negative if the estimate is too low."""
        assert self.allocated_bytes
        estimate = hwcfg.estimate_memory(self.config, **self.settings)
        return estimate.peak_bytes / self.allocated_bytes - 1

    def plan(self) -> hwcfg.Plan:
        """Returns the plan for this run's card, with the run's settings pinned."""
        pins: dict[str, Any] = {"checkpointing": False, "zero": 0, "world_size": 1} | self.settings
        pins.pop("fsdp_version", None)  # plans always use FSDP2
        pins |= {"gpu_memory_gib": self.gpu_mib / 1024} if self.gpu_mib else {"gpu": self.gpu}
        return hwcfg.plan(self.config, gpu_count=1, **pins)

    def quantizes_experts(self) -> bool:
        """transformers 4 could quantize experts. Estimates are for version 5, which cannot."""
        return "quantization" in self.settings and "num_local_experts" in self.config


def read_runs(path: Path = TABLE) -> list[PublishedRun]:
    table = json.loads(path.read_text(encoding="utf-8"))
    runs = []
    for source in table["sources"]:
        for row in source["runs"]:
            del row["at"]
            config = table["configs"][row.pop("model")]
            facts = {name: source[name] for name in ("gpu", "gpu_mib") if name in source}
            facts |= {name: row.pop(name) for name in PublishedRun._fields if name in row}
            settings = source["settings"] | (source["lora"] if "lora_rank" in row else {}) | row
            runs.append(PublishedRun(config, settings, **facts))
    return runs


def error_table(errors: Iterable[tuple[str, float]]) -> list[str]:
    """Returns the lines of a table that sums up pairs of a group's name and an error."""
    groups = defaultdict(list)
    for name, error in errors:
        groups[name].append(error)
    lines = ["| Runs | Count | Median absolute error | Lowest | Highest |", "|---|---|---|---|---|"]
    for name, group in sorted(groups.items()):
        median, lowest, highest = statistics.median(map(abs, group)), min(group), max(group)
        lines.append(f"| {name} | {len(group)} | {median:.1%} | {lowest:+.1%} | {highest:+.1%} |")
    return lines


def verdict_table(plans: Iterable[tuple[PublishedRun, hwcfg.Plan]]) -> list[str]:
    """Returns the lines of a table that counts each group's right and wrong verdicts."""
    groups: dict[str, Counter[tuple[bool, bool]]] = defaultdict(Counter)
    for run, plan in plans:
        groups[run.group][plan.fits, run.completed] += 1
    lines = [f"| Runs | {' | '.join(OUTCOMES.values())} |", "|---|---|---|---|---|"]
    for name, counts in sorted(groups.items()):
        lines.append(f"| {name} | {' | '.join(str(counts[key]) for key in OUTCOMES)} |")
    return lines


def headroom_table(plans: Iterable[tuple[PublishedRun, hwcfg.Plan]]) -> list[str]:
    """Returns the lines of a table of the completed runs whose plans are near or over budget."""
    groups = defaultdict(list)
    for run, plan in plans:
        planned = plan.memory.peak_bytes / plan.budget_bytes
        if planned >= TIGHT and (peak := run.device_bytes or run.reserved_bytes):
            name = f"Fits, at {TIGHT:.0%} of the budget or more" if plan.fits else "Does not fit"
            groups[name].append((planned, peak / plan.capacity_bytes))
    lines = ["| Verdict | Count | Estimate / budget | Measured peak / card |", "|---|---|---|---|"]
    for name, group in sorted(groups.items(), reverse=True):
        spans = (f"{min(shares):.1%} to {max(shares):.1%}" for shares in zip(*group, strict=True))
        lines.append(f"| {name} | {len(group)} | {' | '.join(spans)} |")
    return lines


def published_tables() -> list[list[str]]:
    errors = []
    for run in read_runs():
        if run.allocated_bytes:
            loss = run.settings.get("loss", "plain")
            kind = "Mixtral in NF4" if run.quantizes_experts() else f"{loss} loss"
            overall = "all, plain loss" if loss == "plain" else "all, other losses"
            errors += [(group, run.error()) for group in (f"{run.gpu}, {kind}", overall)]
    return [error_table(errors)]


def held_out_tables() -> list[list[str]]:
    runs = read_runs(HELD_OUT)
    errors = [(run.group, run.error()) for run in runs if run.allocated_bytes]
    plans = [(run, run.plan()) for run in runs if not run.allocated_bytes]
    return [error_table(errors), verdict_table(plans), headroom_table(plans)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="use the held-out runs")
    tables = held_out_tables() if parser.parse_args().held_out else published_tables()
    print("\n\n".join("\n".join(lines) for lines in tables))


if __name__ == "__main__":
    main()
