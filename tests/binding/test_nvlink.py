"""NVLink peers, from the simulated NVML."""

import json

import pytest

from support import health, sim
from support.process import evaluate, run_hwcfg

TOPOLOGY = """
from hwcfg._gpu.topology import section
result = section(hwcfg.gpus())
"""
# On buses that no real machine's devices are likely to have.
CARDS = [sim.A100.but(bus=0xF0 + n) for n in range(4)]
SWITCHED = {"links": 12, "switch_links": 12}


def machine(*facts, **options):
    return sim.environment(CARDS[: len(facts)], **options) | health.of_cards(*facts)


def test_bridged_pairs_under_a_mask():
    pairs = [{"links": 12, "bridged_bus": 0xF0 + (n ^ 1)} for n in range(4)]
    found = evaluate(TOPOLOGY, env=machine(*pairs, CUDA_VISIBLE_DEVICES="3,0,2"))
    assert [gpu["peers"] for gpu in found["gpus"]] == [[2], [], [0]]
    assert found["matrix"][0][:3] == ["X", None, "NV12"]


def test_cards_behind_switches_and_their_capture(tmp_path):
    env = machine(SWITCHED, SWITCHED, SWITCHED | {"links_down": 2}, SWITCHED | {"links_down": 12})
    assert run_hwcfg("capture", tmp_path / "machine.json", env=env).returncode == 0
    live, replayed = (
        json.loads(run_hwcfg("report", "--json", *how, env=env).stdout)["topology"]
        for how in (["--skip-bench"], ["--sysroot", tmp_path / "machine.json"])
    )
    assert live["matrix"][0][:4] == ["X", "NV12", "NV10", None] and replayed == live


@pytest.mark.parametrize(
    ("options", "peers"),
    [
        ({}, []),
        ({"without": ("nvmlDeviceGetNvLinkRemoteDeviceType",)}, None),
        ({"faults": {"nvmlDeviceGetNvLinkState": "hang"}, "HWCFG_GPU_TIMEOUT": 1}, None),
    ],
    ids=["no-links", "old-driver", "hang"],
)
def test_no_links_and_unknown_links_are_distinguished(options, peers):
    assert evaluate(TOPOLOGY, env=machine({}, {}, **options))["gpus"][0]["peers"] == peers
