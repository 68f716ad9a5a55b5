"""Times the commands `hwcfg check` and `hwcfg compare`, and the summary of a large job."""

import gc
import io
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import hwcfg
from bench.harness import Row, alternate, at_most, timed
from hwcfg._base.stored import from_json, to_json
from hwcfg._cli.render.preflight import show_check
from hwcfg._gpu.card_health import CardHealth
from hwcfg._machine.rdma import RdmaPort
from hwcfg._measure.series import measurement
from hwcfg._preflight.bench import links, matmul
from hwcfg._preflight.bench.collectives import Outcome
from hwcfg._preflight.job import entry, summary
from hwcfg._preflight.job.bench_plan import BenchPlan
from hwcfg._preflight.job.identity import RankIdentity
from hwcfg.report import collect

SCREEN_LINES = 24


def _hwcfg(*arguments: object, env: dict[str, str] | None = None) -> str:
    command = [sys.executable, "-m", "hwcfg", *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.stderr:
        raise RuntimeError(done.stderr)
    return done.stdout


def _cluster(folder: Path, nodes: int) -> Path:
    """Writes a report for each node. Every hundredth lacks a GPU, and their RAM varies slightly."""
    folder.mkdir()
    report = collect(fast=True)
    for node in range(nodes):
        report["gpus"] = [{"name": "H100", "driver_version": "580"}] * (8 - (node % 100 == 7))
        report["memory"]["total_gb"] = 2000 + node / 1000
        (folder / f"node{node}.json").write_text(json.dumps(report, indent=2), encoding="utf-8")
    return folder


def _one_node() -> Iterator[Row]:
    """The simulated drivers answer instantly, so this times hwcfg's own work and not a GPU."""
    from support import health, process, sim

    with tempfile.TemporaryDirectory() as folder:
        cards = sim.environment([sim.H100] * 8) | health.of_cards(*[health.HEALTHY] * 8)
        env = process.environment(cards | sim.torch_build(folder, archs="sm_80 sm_90"))
        if "CUDA works on 8 GPUs" not in _hwcfg("check", env=env):
            raise RuntimeError("the simulated cards did not pass the CUDA test")
        runs = partial(_hwcfg, "check"), partial(_hwcfg, "check", env=env)
        none, eight = alternate(*map(timed, runs), rounds=15)
    has_none = not hwcfg.gpus()
    met = none < 0.3 if has_none else None
    yield Row("`hwcfg check`", f"{none:.2f} s", "", "", "under 0.3 s with no GPU", met)
    yield Row(
        "hwcfg's own work in `hwcfg check`, 8 simulated cards",
        f"{eight:.2f} s",
        f"no GPU {none:.2f} s",
        f"{eight - none:.2f} s more",
        "under 0.2 s more",
        eight - none < 0.2 if has_none else None,
    )


def _evidence(ranks: int) -> summary.Evidence:
    """Makes up the evidence of a job after --bench, with eight GPUs and eight ports per node.

    Every hundredth node has a card with memory errors, a different driver and a slow link.
    """
    from support.preflight import rank_of, snapshot

    nodes = -(-ranks // 8)
    ports = [
        RdmaPort(adapter=f"mlx5_{n}", port=1, state="ACTIVE", rate_mbps=400_000) for n in range(8)
    ]

    def message(local_rank: int, is_odd: bool) -> str:
        cards = [CardHealth(index=n, name="H100", ecc_uncorrected=int(is_odd)) for n in range(8)]
        facts = {"gpu": {"driver_version": "570" if is_odd else "580"}, "cards": cards}
        own = snapshot(rank_of(local_rank, nodes=nodes, per_node=8), gpus=8, ports=ports, **facts)
        rate = measurement(700.0, "TFLOP/s", "made up")
        own.report["probes"] = {matmul.probe_name(local_rank): rate}
        with mock.patch.object(entry, "sample_again", lambda same: same):
            return json.dumps(to_json(entry.check_rank(own)))

    messages = {(n, is_odd): message(n, is_odd) for n in range(8) for is_odd in (False, True)}
    entries, outcomes = [], {}
    for rank in range(ranks):
        node, is_odd = rank // 8, rank // 8 % 100 == 7
        # Parsing a message for each rank gives rank 0 as many objects as a real job would.
        received = from_json(entry.RankEntry, json.loads(messages[rank % 8, is_odd]))
        entries.append(
            received._replace(identity=RankIdentity(rank, rank % 8, node, f"host{node}"))
        )
        outcomes[rank] = [Outcome(seconds=0.01 if is_odd else 0.001)] * (1 + links.PAIR_ROUNDS)
    layout = [[*range(first, min(first + 8, ranks))] for first in range(0, ranks, 8)]
    plan = BenchPlan("nccl", layout, host_measurers=[])
    return summary.Evidence(entries=entries, plan=plan, outcomes=outcomes)


def _page(evidence: summary.Evidence) -> str:
    with mock.patch.dict(os.environ, COLUMNS="80"), redirect_stdout(io.StringIO()) as page:
        show_check(summary.summarize(evidence, strict=False))
    return page.getvalue()


def _large_job() -> Iterator[Row]:
    runs = [partial(_page, _evidence(ranks)) for ranks in (16384, 1638)]
    # timeit turns the garbage collector off, and a real check runs with it.
    timers = [partial(timeit.timeit, run, gc.enable, number=1) for run in runs]
    many, few = alternate(*timers, rounds=7)
    yield at_most(
        "Summarising 16,384 made-up ranks", f"{many:.2f} s", f"1,638: {few:.2f} s", many / few, 12
    )
    lines = len(runs[0]().splitlines())
    yield Row("Their page", f"{lines} lines", "", "", "a screen", lines <= SCREEN_LINES)


def rows() -> Iterator[Row]:
    yield from _one_node()
    yield from _large_job()
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            partial(_hwcfg, "compare", _cluster(Path(folder, str(n)), n)) for n in (10000, 1000)
        ]
        many, few = alternate(*map(timed, runs), rounds=5)
        lines = len(runs[0]().splitlines())
    yield at_most(
        "`hwcfg compare`, 10,000 reports", f"{many:.2f} s", f"1,000: {few:.2f} s", many / few, 12
    )
    yield Row("Its output", f"{lines} lines", "", "", "a screen", lines <= SCREEN_LINES)
