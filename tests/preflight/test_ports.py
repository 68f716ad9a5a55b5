"""RDMA ports, from their files to findings."""

import os

import pytest

from hwcfg._facts.rdma import rdma_ports
from hwcfg._preflight import checks
from hwcfg._preflight.catalogue import severity_of
from support.health import port_files
from support.preflight import by_id, rank_of, run_job, snapshot
from support.roots import write_files

DOWN = {"state": "1: DOWN", "gbps": 40}


@pytest.fixture
def read(tmp_path_factory):
    def ports(*adapters, files=None):
        for number, own in enumerate(adapters):
            files = (files or {}) | port_files(f"mlx5_{number}", **own)
        return rdma_ports(os.fsencode(write_files(tmp_path_factory.mktemp("root"), files)))

    return ports


def said(own):
    return [f"{severity_of(finding)} {finding.id}" for finding in checks.run(own)]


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
    assert said(snapshot(ports=read(*adapters))) == expected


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
    later = own.first._replace(ports=read({counter: 200 + growth}), moment=2.0)
    assert said(own._replace(latest=later)) == expected


def test_an_efa_port_goes_by_its_interface(read):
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
def test_virtual_functions_of_other_jobs_are_no_difference(read):
    function = {"sys/class/infiniband/mlx5_1/device/physfn/vendor": "0x15b3"}
    nodes = [read({}), read({}, {}, files=function)]
    result, _ = run_job([snapshot(rank_of(n, nodes=2), ports=nodes[n]) for n in (0, 1)])
    assert len(nodes[1]) == 2 and result["findings"] == []
