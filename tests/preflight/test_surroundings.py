"""Tests the checks of a rank's CPUs, resource limits and environment variables."""

import json
import subprocess
import sys
import textwrap

import pytest

from hwcfg._cli.render.preflight import show_check
from hwcfg._machine.host import CpuLocation
from hwcfg._machine.rdma import RdmaPort
from hwcfg._preflight.checks.network import check_nccl_files, nccl_selects
from hwcfg._preflight.job import protocol, summary
from hwcfg._preflight.node import surroundings
from hwcfg._preflight.wording import put_in_words
from support.preflight import rank_of, snapshot
from support.process import evaluate, unshared

PORTS = [
    RdmaPort(adapter="mlx5_0", port=1, state="ACTIVE", link_layer="InfiniBand"),
    RdmaPort(adapter="mlx5_1", port=1, state="DOWN", link_layer="InfiniBand"),
]
ROCE = [PORTS[0]._replace(link_layer="Ethernet")]
TWO_NODES, ONE_NODE = rank_of(nodes=2), rank_of(per_node=4)


def pinned_to(node):
    return [CpuLocation(cpu=32 * node + n, node=node) for n in range(32)]


def setting(**variables):
    return {"environment": variables, "interfaces": ["lo", "eth0"], "ports": PORTS}


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({}, []),
        ({"shm_bytes": 64 << 20}, ["small-shm", "64 MiB", "--shm-size"]),  # pytorch/pytorch#5040
        ({"shm_bytes": 512 << 20, "memory_bytes": 2 << 30}, []),  # a quarter of the RAM is enough
        ({"shm_bytes": 511 << 20, "memory_bytes": 2 << 30}, ["warning small-shm"]),
        (setting(OMP_NUM_THREADS="64", MKL_NUM_THREADS="many"), []),
        (
            setting(OMP_NUM_THREADS="9,2") | {"cpu_share": 8},
            ["too-many-threads", "OMP_NUM_THREADS=8"],
        ),
        (
            setting(MKL_NUM_THREADS="17") | {"rank": ONE_NODE},
            ["too-many-threads", "MKL_NUM_THREADS=16"],
        ),
        ({"placement": pinned_to(1)}, []),
        (
            {"placement": pinned_to(0)},
            ["numa-mismatch", "CPUs 0-31", "hwcfg.bind()", "--cpunodebind=1"],
        ),
        (setting(CUDA_LAUNCH_BLOCKING="1"), ["warning cuda-launch-blocking"]),
        (setting(CUDA_LAUNCH_BLOCKING="0", NCCL_IB_DISABLE="0"), []),
        ({"open_files": 1024, "max_open_files": 4096}, []),
        ({"open_files": 256}, ["warning few-open-files", "256"]),
        ({"open_files": 1024, "max_open_files": 1024}, ["warning few-open-files", "ulimit -n"]),
        ({"open_files": 1024, "rank": rank_of(nodes=1000)}, ["warning few-open-files"]),
        ({"open_files": 1024, "rank": rank_of(1, nodes=1000)}, []),
        (
            {"lockable_bytes": 65536, "ports": PORTS, "rank": TWO_NODES},
            ["warning low-memlock", "64 KiB"],
        ),
        ({"lockable_bytes": 65536, "ports": PORTS, "rank": ONE_NODE}, []),
        ({"lockable_bytes": 65536, "ports": PORTS[1:], "rank": TWO_NODES}, []),
        ({"lockable_bytes": 1 << 40, "ports": PORTS, "rank": TWO_NODES}, []),
        (setting(NCCL_SOCKET_IFNAME="ib"), ["error nccl-no-interface", "'ib'", "lo, eth0"]),
        (setting(NCCL_SOCKET_IFNAME="eth0") | {"interfaces": []}, ["error nccl-no-interface"]),
        (setting(NCCL_SOCKET_IFNAME="z"), []),
        (setting(NCCL_SOCKET_IFNAME="^lo,docker", NCCL_IB_HCA="mlx5"), []),
        (
            setting(NCCL_IB_HCA="mlx5_1") | {"rank": TWO_NODES},
            ["error nccl-no-adapter", "mlx5_0:1"],
        ),
        (setting(NCCL_IB_HCA="mlx4"), ["warning nccl-no-adapter"]),
        (setting(NCCL_IB_DISABLE="1", NCCL_IB_HCA="mlx4"), ["warning infiniband-disabled"]),
        (
            setting(NCCL_NET="socket") | {"rank": TWO_NODES},
            ["warning infiniband-disabled", "NCCL_NET"],
        ),
        (setting(NCCL_IB_DISABLE="1") | {"rank": ONE_NODE}, []),
        (setting(NCCL_IB_DISABLE="1") | {"ports": ROCE}, []),
    ],
)
@pytest.mark.usefixtures("no_second_sample")
def test_findings(capsys, node, words):
    evidence = protocol.check_alone(snapshot(gpus=4, **node), bench=False)
    show_check(summary.summarize(evidence, strict=False))
    page = " ".join(capsys.readouterr().out.split())
    if words and words[0].startswith("error"):
        assert page.endswith("Failed: 1 error, 0 warnings.")
    else:
        assert page.endswith(f"Passed: 0 errors, {'1 warning' if words else '0 warnings'}.")
    assert [word for word in words if word in page] == words


@pytest.mark.parametrize(
    ("value", "selected"),
    [
        ("mlx5", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("=mlx5_1", "mlx5_1:1 mlx5_1:2"),
        ("=mlx5_1:2,mlx5_10:1:0", "mlx5_1:2 mlx5_10:1"),
        ("^=mlx5_1,mlx5_4", "mlx5_10:1"),
        ("^mlx5_1", ""),
        ("mlx4,,", ""),
        (" mlx5", ""),
    ],
)
def test_lists_are_read_as_nccl_reads_them(value, selected):
    ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1)]
    assert [f"{a}:{p}" for a, p in ports if nccl_selects(value, a, p)] == selected.split()


def test_nccls_file_applies_unless_an_environment_variable_overrides_it(tmp_path, monkeypatch):
    text = (
        "\ufeffNCCL_IB_DISABLE=1\r\n\r\n# NCCL_NET=Socket\r\nNCCL_IB_HCA==mlx5_0\r\nNCCL_ALGO=Ring"
    )
    (tmp_path / "nccl.conf").write_text(text, encoding="utf-8", newline="")
    monkeypatch.setattr(
        "os.environ", {"NCCL_CONF_FILE": f"{tmp_path}/nccl.conf", "NCCL_ALGO": "Tree"}
    )
    settings = surroundings.read().environment
    names = ("NCCL_IB_DISABLE", "NCCL_IB_HCA", "NCCL_ALGO")
    assert [settings[name] for name in names] == ["1", "=mlx5_0", "Tree"]
    assert "# NCCL_NET" not in settings


@pytest.fixture
def misread(tmp_path, monkeypatch):
    def findings(text, nccl, encoding="utf-8", **variables):
        (tmp_path / "nccl.conf").write_text(text, encoding=encoding, newline="")
        monkeypatch.setattr("os.environ", {"NCCL_CONF_FILE": f"{tmp_path}/nccl.conf", **variables})
        own = snapshot(surroundings=surroundings.read(), software={"nccl": nccl})
        return [*map(put_in_words, check_nccl_files(own))]

    return findings


@pytest.mark.parametrize(
    ("text", "variables", "expected"),
    [
        ("NCCL_ALGO=Ring\n\n#NCCL_NET=IB\r\n", {}, []),
        (
            "NCCL_SOCKET_IFNAME=lo\r\nNCCL_IB_TIMEOUT=22\r\n",
            {},
            ["error", "CRLF", "IFNAME, NCCL_IB"],
        ),
        ("NCCL_IB_TIMEOUT=22\r\nNCCL_ALGO=Ring", {}, ["warning", "CRLF", "of NCCL_IB_TIMEOUT."]),
        ("NCCL_ALGO=Ring\r\n", {"NCCL_ALGO": "Tree"}, []),
        ("\ufeffNCCL_IB_TIMEOUT=22\nNCCL_ALGO=Ring\n", {}, ["error", "ignores NCCL_IB_TIMEOUT."]),
        ("\ufeff# Settings\nNCCL_ALGO=Ring\n", {}, []),
    ],
)
def test_a_file_that_nccl_misreads(misread, text, variables, expected):
    findings = misread(text, "2.28.9", **variables)
    assert [finding.severity for finding in findings] == expected[:1]
    assert all(words in findings[0].message for words in expected[1:])


@pytest.mark.parametrize(
    ("nccl", "expected"), [("2.29.7", ["error"]), ("2.30.3", []), (None, ["warning"])]
)
def test_crlf_is_accepted_from_nccl_2_30(misread, nccl, expected):
    """With this file, ncclGetUniqueId of the real 2.29.7 fails, and that of 2.30.3 works."""
    assert [finding.severity for finding in misread("NCCL_SOCKET_IFNAME=lo\r\n", nccl)] == expected


def test_a_file_from_windows_powershell(misread):
    (finding,) = misread("NCCL_ALGO=Ring\r\n", "2.30.3", "utf-16")
    assert finding.severity == "error" and "UTF-16, so NCCL ignores NCCL_ALGO" in finding.message


def test_an_interface_counts_once_it_is_up_and_has_an_address():
    """This runs in its own network namespace, where lo starts down and with no address."""
    code = """
        import fcntl, json, os, socket, struct
        from hwcfg._preflight.node import surroundings
        seen = [surroundings.read().interfaces]
        SIOCSIFFLAGS, SIOCSIFADDR = 0x8914, 0x8916
        for call, value in (
            (SIOCSIFADDR, struct.pack("H2x4B", socket.AF_INET, 127, 0, 0, 1)),
            (SIOCSIFFLAGS, struct.pack("H", 1)),
        ):
            fcntl.ioctl(socket.socket(), call, struct.pack("16s24s", b"lo", value))
            seen.append(surroundings.read().interfaces)
        os.environ["NCCL_SOCKET_FAMILY"] = "AF_INET6"
        print(json.dumps([*seen, surroundings.read().interfaces]))
    """
    command = [*unshared("net"), sys.executable, "-c", textwrap.dedent(code)]
    assert json.loads(subprocess.check_output(command)) == [[], [], ["lo"], []]


@pytest.mark.linux
def test_the_real_limits_and_interfaces_are_read():
    code = """
        import resource
        from hwcfg._preflight.node import surroundings
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
        surroundings._may_lock_any_amount = lambda: False
        result = surroundings.read()._replace(environment={})._asdict()
    """
    read = evaluate(code)
    assert (read["open_files"], read["max_open_files"], read["lockable_bytes"]) == (100, 200, 4096)
    assert "lo" in read["interfaces"]
