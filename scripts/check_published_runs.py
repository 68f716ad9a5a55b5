"""Prints the error of estimate_memory() against tests/planning/published_runs.json."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import hwcfg

TABLE = Path(__file__).resolve().parents[1] / "tests" / "planning" / "published_runs.json"


class PublishedRun(NamedTuple):
    """A training run on a real GPU. `allocated_bytes` is its peak, if that was measured."""

    gpu: str
    gpu_mib: int
    config: dict[str, Any]
    settings: dict[str, Any]  # keywords of estimate_memory()
    allocated_bytes: int | None
    completed: bool

    def error(self) -> float:
        """Returns the estimate's relative error, which is negative if the estimate is too low."""
        assert self.allocated_bytes
        estimate = hwcfg.estimate_memory(self.config, **self.settings)
        return estimate.peak_bytes / self.allocated_bytes - 1

    def quantizes_experts(self) -> bool:
        """transformers 4 could quantize experts. Estimates are for version 5, which cannot."""
        return "quantization" in self.settings and "num_local_experts" in self.config


def read_runs() -> list[PublishedRun]:
    table = json.loads(TABLE.read_text(encoding="utf-8"))
    runs = []
    for source in table["sources"]:
        for row in source["runs"]:
            del row["at"]
            config = table["configs"][row.pop("model")]
            outcome = row.pop("allocated_bytes", None), row.pop("completed", True)
            settings = source["settings"] | (source["lora"] if "lora_rank" in row else {}) | row
            runs.append(PublishedRun(source["gpu"], source["gpu_mib"], config, settings, *outcome))
    return runs


def main() -> None:
    groups = defaultdict(list)
    for run in read_runs():
        if run.allocated_bytes:
            loss = run.settings.get("loss", "plain")
            kind = "Mixtral in NF4" if run.quantizes_experts() else f"{loss} loss"
            overall = "all, plain loss" if loss == "plain" else "all, other losses"
            for group in (f"{run.gpu}, {kind}", overall):
                groups[group].append(run.error())
    print("| Runs | Count | Median absolute error | Lowest | Highest |\n|---|---|---|---|---|")
    for name, errors in sorted(groups.items()):
        median, lowest, highest = statistics.median(map(abs, errors)), min(errors), max(errors)
        print(f"| {name} | {len(errors)} | {median:.1%} | {lowest:+.1%} | {highest:+.1%} |")


if __name__ == "__main__":
    main()
