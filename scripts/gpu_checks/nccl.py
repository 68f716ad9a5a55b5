"""Runs `hwcfg check --bench` under torchrun, with one rank per GPU."""

import sys
from collections.abc import Iterator
from typing import Any

import hwcfg
from bench.harness import Row
from gpu_checks._runner import Checks, require
from gpu_checks.health import finding_rows, result_of_check


def torchrun(ranks: int, module: str, *arguments: str) -> list[str]:
    """Builds a torchrun command. --local-addr avoids resolving the host name, which may fail."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    return [*command, "--local-addr", "127.0.0.1", "-m", module, *arguments]


def rows_of(result: dict[str, Any]) -> Iterator[Row]:
    collectives = result["collectives"] or {"backend": None, "all_reduce": {"error": "not run"}}
    backend, whole_job = collectives["backend"], collectives["all_reduce"]
    yield Row("Backend", str(backend), "", "", "nccl", backend == "nccl")
    outcome = (
        whole_job["error"]
        or f"{whole_job['ranks']} ranks, bus bandwidth {whole_job['bus_gbps']} GB/s"
    )
    yield Row("All-reduce", outcome, "", "", "correct sums", not whole_job["error"])
    for entry in filter(lambda entry: entry["answered"], result["ranks"]):
        probes = entry["report"].get("probes", {})
        rates = [probe["value"] for key, probe in probes.items() if key.endswith("_matmul")]
        measured = bool(rates) and all(rates)
        measure = f"Rank {entry['rank']}: matmul"
        yield Row(measure, f"{rates} TFLOP/s", "", "", "measured", measured)
    yield from finding_rows(result)


def bench() -> Iterator[Row]:
    require("torch")
    count = len(hwcfg.require_gpus())
    flags = ("--bench", "--json", "--expect-gpus", str(count))
    yield from rows_of(result_of_check(torchrun(count, "hwcfg", "check", *flags)))


def checks() -> Checks:
    return {"bench": bench}
