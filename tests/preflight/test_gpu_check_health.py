"""scripts/gpu_check.sh rarely meets a GPU, so its health and NCCL parts are kept working here."""

import csv

import pytest

from hwcfg._preflight.bench import matmul
from hwcfg._preflight.job import entry, summary
from support import REPOSITORY, health, recordings, sim
from support.preflight import snapshot


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")


@pytest.mark.parametrize("name", ["h100-80gb-hbm3__590.48.01.txt", "l40s__595.80.txt"])
def test_the_health_table_agrees_with_a_real_nvidia_smi(
    machines, machine, monkeypatch, tmp_path, name
):
    """The simulator is fed from `nvidia-smi -q`, and the peer is the same node's CSV."""
    from gpu_checks import health as table

    path = machines / "gpus" / "nvidia-smi" / name
    text = recordings.section(path.read_text(), "idle :: query-gpu (csv, what the exporter parses)")
    names, values = csv.reader(text.strip().splitlines(), skipinitialspace=True)
    said = {n.partition(" [")[0]: v.removesuffix(" W") for n, v in zip(names, values, strict=True)}
    monkeypatch.setattr(table, "nvidia_smi", lambda address, field: said[field])
    cards, facts = recordings.cards(path)
    machine(cards, **health.of_cards(*facts), **sim.torch_build(tmp_path))
    said["pcie.link.width.current"] = "4"
    judged = [row for row in table.rows() if row.met is not None]
    assert len(judged) == 1 + len(table.FIELDS)
    assert [row.measure for row in judged if not row.met] == ["GPU 0: pcie_width"]


@pytest.mark.parametrize(
    ("backend", "outcome", "missed"),
    [
        ("nccl", {"seconds": 1}, []),
        ("gloo", {"seconds": 1}, ["Backend"]),
        ("nccl", {"error": "its sums were wrong"}, ["All-reduce", "error collective-failed"]),
    ],
)
@pytest.mark.usefixtures("no_second_sample")
def test_the_nccl_table_can_fail(backend, outcome, missed):
    from gpu_checks import nccl

    own = snapshot(gpus=1)
    own.report["probes"] = {matmul.key_of(0): {"value": 700, "flags": [], "error": None}}
    plan = {"backend": backend, "layout": [[0]]}
    evidence = summary.Evidence(entries=[entry.of(own)], plan=plan, outcomes={0: [outcome]})
    rows = nccl.rows_of(summary.summarize(evidence, strict=False))
    assert [row.measure for row in rows if row.met is False] == missed
