"""Tests RDMA ports end to end, from their sysfs files to the findings."""

import json
import os

import pytest

from hwcfg._machine.rdma import rdma_ports
from hwcfg._preflight.checks.registry import run_checks
from hwcfg._preflight.wording import severity_of
from hwcfg._report import capture
from support.health import port_files
from support.preflight import by_id, rank_of, run_job, snapshot
from support.process import run_hwcfg
from support.roots import machine, write_files

DOWN = {"state": "1: DOWN", "gbps": 40}


@pytest.fixture
def read(tmp_path_factory):
    def ports(*adapters, files=None):
        for number, own in enumerate(adapters):
            files = (files or {}) | port_files(f"mlx5_{number}", **own)
        return rdma_ports(os.fsencode(write_files(tmp_path_factory.mktemp("root"), files)))

    return ports


def findings_of(own):
    return [f"{severity_of(finding)} {finding.id}" for finding in run_checks(own)]


@pytest.mark.parametrize(
    ("adapters", "expected"),
    [
        ([{}, {}, {"gbps": 100, "model": "MT4125", "layer": "Ethernet"}], []),
        ([{}, {}, DOWN], ["warning rdma-port-down"]),
        ([{}, {}, {"gbps": 200}], ["warning rdma-rate-low"]),
        ([{}, DOWN], ["note rdma-ports-unused"]),
        ([DOWN] * 8, ["note rdma-ports-unused"]),
    ],
)
def test_one_node(read, adapters, expected):
    assert findings_of(snapshot(ports=read(*adapters))) == expected


@pytest.mark.parametrize(
    ("counter", "growth", "ranks", "expected"),
    [
        ("counters/link_downed", 0, {"nodes": 2}, []),
        ("counters/link_downed", 1, {"nodes": 2}, ["error rdma-port-errors"]),
        ("counters/link_downed", 1, {"per_node": 2}, ["warning rdma-port-errors"]),
        ("counters/local_link_integrity_errors", 1, {}, ["error rdma-port-errors"]),
        ("counters/excessive_buffer_overrun_errors", 1, {}, ["error rdma-port-errors"]),
        ("hw_counters/rnr_nak_retry_err", 1, {}, ["error rdma-port-errors"]),
        ("counters/symbol_error", 120, {}, []),
        ("counters/symbol_error", 121, {}, ["error rdma-port-errors"]),
        ("counters/link_error_recovery", 6, {}, ["warning rdma-port-errors"]),
    ],
)
def test_only_a_counters_growth_is_a_fault(read, counter, growth, ranks, expected):
    own = snapshot(rank_of(**ranks), ports=read({counter: 200}))
    later = own.first._replace(ports=read({counter: 200 + growth}), taken_at=2.0)
    assert findings_of(own._replace(latest=later)) == expected


@pytest.mark.parametrize(("growth", "expected"), [(50, []), (51, ["warning rdma-port-errors"])])
def test_a_long_check_allows_more_link_recoveries(read, growth, expected):
    """NVSentinel allows 5 recoveries a minute, which makes 50 in ten minutes."""
    counter = "counters/link_error_recovery"
    own = snapshot(ports=read({counter: 0}))
    later = own.first._replace(ports=read({counter: growth}), taken_at=600.0)
    assert findings_of(own._replace(latest=later)) == expected


def verbs(*in_dev):
    """Returns files for two adapters, uverbs4 and uverbs5, and a /dev with the given numbers."""
    folder = "sys/class/infiniband/mlx5_{}/device/infiniband_verbs/uverbs{}/abi_version"
    files = {folder.format(n, n + 4): "1" for n in (0, 1)} | {"dev/null": ""}
    return files | {f"dev/infiniband/uverbs{n}": "" for n in in_dev}


@pytest.mark.parametrize(
    ("files", "can_open"),
    [
        (verbs(4, 5), [True, True]),
        (verbs(5, 0), [False, True]),
        (verbs(), [False, False]),
        ({"dev/null": ""}, [False, False]),
        ({"dev/infiniband/uverbs0": ""}, [None, None]),
        ({}, [None, None]),
    ],
    ids=["a host", "one passed in", "none", "no ib_uverbs", "software adapters", "sysfs alone"],
)
def test_which_adapters_can_be_opened(read, files, can_open):
    assert [port.can_open for port in read({}, {}, files=files)] == can_open


@pytest.mark.linux
def test_a_capture_keeps_which_adapters_can_be_opened(tmp_path):
    files = machine(2) | port_files("mlx5_0") | port_files("mlx5_1") | verbs(5)
    saved = tmp_path / "node.json"
    saved.write_text(json.dumps(capture.record(write_files(tmp_path / "root", files), {})))
    replayed = json.loads(run_hwcfg("report", "--sysroot", saved, "--json").stdout)
    assert [port["can_open"] for port in replayed["health"]["rdma_ports"]] == [False, True]


TWO_NODES = {"rank": rank_of(nodes=2)}


@pytest.mark.parametrize(
    ("layer", "in_dev", "job", "expected"),
    [
        ("InfiniBand", [], TWO_NODES, ["error rdma-cannot-open"]),
        ("InfiniBand", [], {}, ["warning rdma-cannot-open"]),
        ("InfiniBand", [], {"rank": rank_of(per_node=2)}, []),
        ("InfiniBand", [4], TWO_NODES, []),
        ("InfiniBand", [4], TWO_NODES | {"has_verbs_library": False}, ["error rdma-cannot-open"]),
        (
            "InfiniBand",
            [4],
            TWO_NODES | {"environment": {"NCCL_IB_HCA": "mlx5_1"}},
            ["error nccl-no-adapter"],
        ),
        ("Ethernet", [], TWO_NODES, ["warning rdma-cannot-open"]),
        ("Ethernet", [], TWO_NODES | {"environment": {"NCCL_IB_DISABLE": "1"}}, []),
        ("Ethernet", [], {}, []),
    ],
)
def test_ports_that_nccl_cannot_open(read, layer, in_dev, job, expected):
    """NVIDIA/nccl#451: a container sees its host's sysfs, but not its device files."""
    ports = read(*[{"layer": layer}] * 2, files=verbs(*in_dev))
    assert findings_of(snapshot(ports=ports, **job)) == expected


def test_an_efa_port_is_active_unless_its_interface_is_down(read):
    device = "sys/class/infiniband/mlx5_{}/device/".format
    files = {f"{device(n)}uevent": "DRIVER=efa\nPCI_CLASS=20000" for n in range(3)}
    files |= {f"{device(0)}net/eth0/operstate": "up", f"{device(1)}net/eth1/operstate": "down"}
    ports = read(*[{"layer": "Unknown"}] * 3, files=files)
    assert [(port.link_layer, port.active) for port in ports] == [
        ("EFA", up) for up in (True, False, True)
    ]


@pytest.mark.parametrize(
    "odd", [[DOWN] * 4, [{}, DOWN] * 2, []], ids=["all down", "half down", "no adapter"]
)
@pytest.mark.usefixtures("no_second_sample")
def test_other_nodes_show_that_a_nodes_ports_are_missing(read, odd):
    nodes = [read(*odd) if odd else [], read(*[{}] * 4)]
    result, statuses = run_job([snapshot(rank_of(n, nodes=2), ports=nodes[n]) for n in (0, 1)])
    assert statuses == [1, 1]
    assert {name: f["ranks"] for name, f in by_id(result).items()} == {"rdma-ports-missing": [0]}


@pytest.mark.usefixtures("no_second_sample")
def test_virtual_functions_of_other_jobs_are_ignored(read):
    function = {"sys/class/infiniband/mlx5_1/device/physfn/vendor": "0x15b3"}
    nodes = [read({}), read({}, {}, files=function)]
    result, _ = run_job([snapshot(rank_of(n, nodes=2), ports=nodes[n]) for n in (0, 1)])
    assert len(nodes[1]) == 2 and result["findings"] == []
