"""Cards that are shared between processes by NVIDIA's MPS or by HAMi."""

import sys

import pytest

from support import sim
from support.sim import MIB

L40S = sim.Card("NVIDIA L40S", (8, 9), 46068, 609)
LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
SIZES = "result = [[g.total_bytes, g.free_bytes, g.limit_bytes] for g in hwcfg.gpus()]"
PLAN = """
    plan = hwcfg.plan(1, seq_len=2048, global_batch=8)
    result = dict(fits=plan.fits, capacity=plan.capacity_bytes, page=" ".join(str(plan).split()))
"""


@pytest.fixture
def daemon(tmp_path):
    """Fakes an MPS daemon with the given reply for each device; returns its environment."""

    def start(replies):
        (tmp_path / "control").touch()
        if replies is not None:
            program = tmp_path / "nvidia-cuda-mps-control"
            program.write_text(
                f"#!{sys.executable} -S\n"
                "command, device = input().split()\n"
                "assert command == 'get_default_device_pinned_mem_limit'\n"
                f"print({replies!r}.get(device, '0M'))\n"
            )
            program.chmod(0o755)
        return {"CUDA_MPS_PIPE_DIRECTORY": tmp_path, "PATH": tmp_path}

    return start


def test_a_plan_stays_within_the_limit(on):
    """NVIDIA/k8s-device-plugin#764 shares an L40S among ten pods."""
    assert on([L40S], PLAN)["fits"]
    limited = on([L40S], PLAN, **{LIMIT: "0=4606M"})
    assert (limited["fits"], limited["capacity"]) == (False, 4606 * MIB)
    assert "4.5 GiB that MPS allows a process" in limited["page"]
    assert "free the card" not in limited["page"]


@pytest.mark.parametrize(
    ("setting", "limits_mib"),
    [
        ("0=1G,1=512MB", [1024, 512]),  # the example in NVIDIA's manual
        ("1=8192M", [None, 8192]),
        (f"{sim.uuid_of(1)[:12]}=2g, {sim.uuid_of(0)}=3GB", [3072, 2048]),
        ("'0=1G'", [1024, None]),
        ("0=100G,2=1G,10=1G", [None, None]),
        ("8192MB,0=,=1G,0=-1G,1=many,0=\N{ARABIC-INDIC DIGIT ONE}G", [None, None]),
    ],
)
def test_the_variable_names_each_card(on, setting, limits_mib):
    limits = [mib and mib * MIB for mib in limits_mib]
    expected = [[L40S.total_bytes, limit or L40S.total_bytes, limit] for limit in limits]
    assert on([L40S, L40S], SIZES, **{LIMIT: setting}) == expected


def test_an_index_in_the_variable_refers_to_the_visible_cards(on):
    found = on([L40S, L40S], SIZES, CUDA_VISIBLE_DEVICES="1", **{LIMIT: "0=1G,1=2G"})
    assert found == [[L40S.total_bytes, 1024 * MIB, 1024 * MIB]]


def test_ranks_that_share_a_card_each_have_the_whole_limit(on):
    ranks = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}
    assert on([L40S] * 2, PLAN, **ranks, **{LIMIT: "0=20G,1=20G"})["capacity"] == 20 << 30
    half = L40S.total_bytes // 2
    assert on([L40S] * 2, PLAN, **ranks, **{LIMIT: "0=30G,1=30G"})["capacity"] == half


@pytest.mark.parametrize(
    ("replies", "setting", "limit_mib"),
    [
        ({"0": "3G"}, None, 3072),  # the reply in the manual of NVIDIA's GPU Operator
        ({sim.uuid_of(0): "4606M"}, "0=8G", 4606),
        ({"0": "3G"}, "0=1G", 1024),
        ({}, None, None),
        ({"0": "Invalid command"}, None, None),
    ],
)
def test_the_daemons_limit_also_applies(on, daemon, replies, setting, limit_mib):
    ((_, _, limit),) = on([L40S], SIZES, **daemon(replies), **{LIMIT: setting})
    assert limit == (limit_mib and limit_mib * MIB)


def test_a_plan_says_when_the_daemon_cannot_be_asked(on, daemon):
    assert "MPS daemon" in on([L40S], PLAN, **daemon(None))["page"]
    assert "MPS daemon" not in on([L40S], PLAN, **daemon({}))["page"]


@pytest.mark.parametrize("used_mib", [0, 2000])
def test_hamis_share_is_the_total(on, used_mib):
    """HAMi gives its share as CUDA's total too, with nothing taken off for the driver."""
    found = on([L40S.but(used_mib=used_mib)], SIZES, SIM_HAMI_BYTES=3000 * MIB)
    assert found == [[3000 * MIB, (3000 - used_mib) * MIB, None]]


def test_free_memory_is_unknown_when_a_container_exceeds_hamis_share(on):
    found = on([L40S.but(used_mib=3001)], SIZES, SIM_HAMI_BYTES=3000 * MIB)
    assert found == [[3000 * MIB, None, None]]
