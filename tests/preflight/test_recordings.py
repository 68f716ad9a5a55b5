"""Each recorded fault of a real node is found, and each healthy recording passes."""

import os
import re

import pytest

from hwcfg._machine.rdma import rdma_ports
from support import REPOSITORY, health, recordings, sim
from support.preflight import by_id, rank_of, run_job, snapshot

H100_VM, L40S = "h100-80gb-hbm3__590.48.01.txt", "l40s__595.80.txt"


@pytest.fixture
def smi(machines):
    return machines / "gpus" / "nvidia-smi"


@pytest.fixture
def check_strictly(check):
    """Asserts that every card passes the CUDA test, and returns {"severity id": GPUs}."""

    def run(cards, facts):
        sliced = {"CUDA_VISIBLE_DEVICES": sim.uuid_of(0, 0)} if cards[0].slices else {}
        settings = health.of_cards(*facts) | sliced
        result = check(cards, "--strict", "--expect-gpus", len(cards), cuda="11.8", **settings)
        assert result["ranks"][0]["proven_gpus"] == [*range(len(cards))]
        found = {}
        for finding in result["findings"]:
            found.setdefault(f"{finding['severity']} {finding['id']}", []).extend(finding["gpus"])
        return found, result["ranks"][0]["report"]["health"]["gpus"][0]

    return run


def occupied(*gpus, severity="warning"):
    return {f"{severity} gpu-occupied": [*gpus]}


# A plan leaves 3,446 MiB of an RTX 4090 free. Others use 2,520 and 2,064 MiB of cards 2 and 6.
BUSY_4090S = occupied(2, 6) | occupied(0, 1, 3, 4, 5, 7, severity="error")


# `facts` has a few of the first card's values, copied from the recording.
@pytest.mark.parametrize(
    ("name", "expected", "facts"),
    [
        (
            "8xh100-power-brake.txt",
            {"error gpu-slowdown": [*range(8)]},
            {"power_brake": True, "pcie_replays": 67, "fabric": "ready"},
        ),
        (
            "a10-remap-pending.txt",
            {"warning gpu-remap-pending": [0]},
            {"remapped_uncorrectable_rows": 4},
        ),
        (
            "a100-remap-pending.excerpt.txt",
            {"warning gpu-remap-pending": [0]},
            {"ecc_corrected": 177},
        ),
        ("4xk80-retired-pages.xml", occupied(0, 1), {"retired_pages": 2, "ecc_uncorrected": 0}),
        ("8x4090-idle.txt", BUSY_4090S, {"pcie_max_generation": 4, "processes": 1}),
        ("8x4090-unknown-error.txt", occupied(0, 3, 7, severity="error"), {"ecc_enabled": False}),
        ("tesla-t4.xml", occupied(0), {"pcie_width": 8, "pcie_max_width": 16}),
        ("a10g.xml", {}, {"pcie_width": 8, "persistence": False}),
        ("a100-sxm4-v12.xml", {}, {"remap_failed": None, "vbios": "92.00.36.00.02"}),
        ("rtx-3090-v12.xml", {}, {"power_limit_w": 200, "default_power_limit_w": 350}),
        ("geforce-rtx-2080-super__610.57.04.txt", {}, {"power_limit_w": 250}),
        (H100_VM, {}, {"active_links": 18, "thermal_margin_c": 46, "recovery_action": "none"}),
        ("h100-mig__590.48.01.txt", {}, {"remap_pending": None, "processes": None}),
        (L40S, {}, {"persistence": False, "power_limit_w": 350}),
    ],
)
def test_a_recorded_node(smi, check_strictly, name, expected, facts):
    found, card = check_strictly(*recordings.cards(smi / name))
    assert found == expected
    assert {name: card[name] for name in facts} == facts


@pytest.mark.parametrize("name", ["8x4090-idle.txt", "tesla-t4.xml", "4xk80-retired-pages.xml"])
def test_an_occupied_recording_passes_once_its_processes_are_removed(smi, check_strictly, name):
    cards, facts = recordings.cards(smi / name)
    empty = [card.but(used_mib=0) for card in cards], [own | {"processes": 0} for own in facts]
    assert check_strictly(*empty)[0] == {}


@pytest.mark.parametrize(("name", "severity"), [(H100_VM, "error"), (L40S, "warning")])
def test_a_healthy_card_under_load_is_only_reported_as_occupied(
    smi, check_strictly, name, severity
):
    """The recorded load uses 19,818 MiB of the H100, and 1,235 MiB of the L40S."""
    found, _ = check_strictly(*recordings.cards(smi / name, "load"))
    assert found == occupied(0, severity=severity)


def test_the_a100_with_no_active_link(smi, check_strictly):
    healthy = recordings.active_links((smi / "nvidia-smi.nvlink.status.a100").read_text())
    (bad,) = recordings.active_links((smi / "bad_nvlink_status.txt").read_text())
    assert (healthy, bad) == ([12] * 8, 0)
    facts = [{"links": 12, "links_down": 12 - up} for up in (*healthy[:6], bad, healthy[7])]
    assert check_strictly([sim.A100] * 8, facts)[0] == {"error gpu-links-down": [6]}
    assert check_strictly([sim.A100] * 2, facts[:2])[0] == {}


@pytest.mark.parametrize("name", [H100_VM, "geforce-rtx-2080-super__610.57.04.txt"])
def test_real_drivers_export_the_calls(smi, name):
    exported = recordings.section((smi / name).read_text(), "capabilities :: nvml-symbols").split()
    header = (REPOSITORY / "csrc/detect/health_abi.h").read_text()
    called = set(re.findall(r"X\((nvmlDevice\w+),", header))
    assert len(called) > 20 and called <= set(exported)


HEALTHY_ROCE, RAILS_DOWN = "ibstat-h100-roce.txt", "ibstat-h100-two-rails-down.txt"
UNUSED, GOOD = "ibstat-h100-unused-ports-down.txt", "learn_good.json"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([HEALTHY_ROCE] * 2, {}),
        ([UNUSED] * 2, {}),
        ([GOOD] * 2, {}),
        (["sys-class-infiniband-h100.tar.gz"] * 2, {}),  # Its link_downed of 255 is in the past.
        ([RAILS_DOWN], {"rdma-port-down": ("warning", [0], "mlx5_5:1, mlx5_11:1")}),
        (
            [HEALTHY_ROCE, RAILS_DOWN],
            {
                "rdma-ports-missing": ("error", [1], "6 Ethernet ports are up at 400 Gb/s"),
                "rdma-port-down": ("warning", [1], "mlx5_5:1"),
            },
        ),
        (
            [RAILS_DOWN, RAILS_DOWN, HEALTHY_ROCE],
            {
                "rdma-ports-missing": ("error", [0, 1], "but other nodes have 8"),
                "rdma-port-down": ("warning", [0, 1], "mlx5_5:1"),
            },
        ),
        (
            ["learn_ib_intf_bad_rate.json", GOOD, GOOD],
            {"rdma-rate-low": ("warning", [0], "0 InfiniBand ports reach 200 Gb/s")},
        ),
        (
            [GOOD, "learn_stuck_ib_intf.json"],
            {
                "rdma-ports-missing": ("error", [1], "6 InfiniBand ports"),
                "rdma-port-init": ("warning", [1], "mlx5_6:1, mlx5_8:1"),
            },
        ),
    ],
)
@pytest.mark.usefixtures("no_second_sample")
def test_recorded_ports(machines, tmp_path, names, expected):
    folder = machines / "gpus" / "infiniband"
    roots = {name: recordings.rdma_root(folder / name, tmp_path / name) for name in set(names)}
    ports = [rdma_ports(os.fsencode(roots[name])) for name in names]
    assert all(len(own) >= 8 for own in ports)
    result, _ = run_job(
        [snapshot(rank_of(n, nodes=len(names)), ports=own) for n, own in enumerate(ports)]
    )
    found = by_id(result)
    assert found.keys() == expected.keys()
    for name, (severity, ranks, words) in expected.items():
        assert (found[name]["severity"], found[name]["ranks"]) == (severity, ranks)
        assert words in found[name]["message"]
    unused = [note["message"] for note in result["notes"]]
    assert ["mlx5_2:1, mlx5_7:1, mlx5_8:1" in text for text in unused] == [True] * (UNUSED in names)
