"""scripts/gpu_check.sh rarely runs on a GPU, so its health and NCCL parts are tested here."""

import csv
import os

import pytest

from hwcfg._preflight.bench import matmul
from hwcfg._preflight.bench.collectives import Outcome
from hwcfg._preflight.job import entry, summary
from hwcfg._preflight.job.bench_plan import BenchPlan
from support import REPOSITORY, health, recordings, sim
from support.preflight import json_result, snapshot


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")


def fake_nvidia_smi(folder, commands):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{commands}\n")
    (folder / "nvidia-smi").chmod(0o755)
    return str(folder)


@pytest.mark.parametrize("name", ["h100-80gb-hbm3__590.48.01.txt", "l40s__595.80.txt"])
def test_the_health_table_agrees_with_a_real_nvidia_smi(
    machines, machine, monkeypatch, tmp_path, name
):
    """The simulator replays `nvidia-smi -q`, and the reference is the same node's CSV output."""
    from gpu_checks import health as table

    path = machines / "gpus" / "nvidia-smi" / name
    text = recordings.section(path.read_text(), "idle :: query-gpu (csv, what the exporter parses)")
    names, values = csv.reader(text.strip().splitlines(), skipinitialspace=True)
    smi_values = {
        n.partition(" [")[0]: v.removesuffix(" W") for n, v in zip(names, values, strict=True)
    }
    monkeypatch.setattr(table, "nvidia_smi", lambda address, field: smi_values[field])
    cards, facts = recordings.cards(path)
    machine(cards, **health.of_cards(*facts), **sim.torch_build(tmp_path))
    monkeypatch.setenv("PATH", f"{fake_nvidia_smi(tmp_path, 'true')}:{os.environ['PATH']}")
    smi_values["pcie.link.width.current"] = "4"
    compared = [row for row in table.against_nvidia_smi() if row.met is not None]
    assert len(compared) == len(table.FIELDS)
    assert [row.measure for row in compared if not row.met] == ["GPU 0: pcie_width"]


@pytest.mark.parametrize(
    ("name", "ours", "smi_value", "status"),
    [
        ("fabric", "in-progress", "In Progress", "N/A"),
        ("fabric", "not-started", "Not Started", "N/A"),
        ("fabric", "ready", "Completed", "Success"),
        ("fabric", "failed", "Completed", "Insufficient Resources"),
        ("fabric", None, "Completed", "Not Supported"),
        ("fabric", None, "N/A", "N/A"),
        ("recovery_action", "gpu-reset", "Reset", None),
        ("recovery_action", "node-reboot", "Reboot", None),
        ("recovery_action", "drain-and-reset", "Drain and Reset", None),
        ("compute_mode", "exclusive-process", "Exclusive_Process", None),
    ],
)
def test_each_nvidia_smi_value_matches_only_its_own_report_value(
    monkeypatch, name, ours, smi_value, status
):
    from gpu_checks import health as table

    answers = {table.FIELDS[name]: smi_value, "fabric.status": status}
    monkeypatch.setattr(table, "nvidia_smi", lambda address, field: answers[field])
    for value in (ours, None, "ready", "failed", "in-progress", "none", "default"):
        card = {"index": 0, "pci_bus_id": "0000:18:00.0", name: value}
        assert table.compare(card, name).met is (value == ours)


@pytest.mark.linux
def test_a_missing_or_failing_nvidia_smi_never_counts_as_a_match(monkeypatch, tmp_path):
    from gpu_checks import health as table

    card = {"index": 0, "pci_bus_id": "0000:18:00.0", "remap_pending": None}
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(table.Skipped, match="not installed"):
        table.compare(card, "remap_pending")
    fake_nvidia_smi(tmp_path, "echo 'Field \"x\" is not a valid field to query.'; exit 2")
    assert table.compare(card, "remap_pending").met is None
    fake_nvidia_smi(tmp_path, "echo No devices were found; exit 6")
    with pytest.raises(RuntimeError, match="No devices were found"):
        table.compare(card, "remap_pending")


@pytest.mark.parametrize(
    ("backend", "outcome", "missed"),
    [
        ("nccl", Outcome(seconds=1), []),
        ("gloo", Outcome(seconds=1), ["Backend"]),
        ("nccl", Outcome(error="the sums were wrong"), ["All-reduce", "error collective-failed"]),
    ],
)
@pytest.mark.usefixtures("no_second_sample")
def test_the_nccl_table_can_fail(backend, outcome, missed):
    from gpu_checks import nccl

    own = snapshot(gpus=1)
    own.report["probes"] = {matmul.probe_name(0): {"value": 700, "flags": [], "error": None}}
    plan = BenchPlan(backend, layout=[[0]], host_measurers=[0])
    evidence = summary.Evidence(entries=[entry.check_rank(own)], plan=plan, outcomes={0: [outcome]})
    rows = nccl.rows_of(json_result(evidence))
    assert [row.measure for row in rows if row.met is False] == missed
