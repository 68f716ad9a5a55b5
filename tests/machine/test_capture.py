import json
import socket

import pytest

import hwcfg
from hwcfg._machine import host
from hwcfg._machine.rdma import rdma_ports
from hwcfg._machine.sysroot import resolve
from hwcfg._report.capture import record
from support import DATA, sim
from support.health import port_files
from support.process import evaluate, run_hwcfg
from support.roots import kfd, machine, write_files

SAMPLE = DATA / "capture-v1.json"


def steady(report):
    """Drops the values that fluctuate, and those that need a running Python or driver."""
    del report["memory"]["available_gb"], report["limits"]["usable_available_bytes"]
    del report["platform"]["python"]
    return [report[key] for key in ("platform", "cpu", "isa", "memory", "virtualization", "limits")]


@pytest.mark.linux
def test_a_capture_of_this_machine_gives_its_live_answers(tmp_path):
    file = tmp_path / "machine.json"
    assert run_hwcfg("capture", file).returncode == 0
    assert hwcfg.cpu(sysroot=file) == hwcfg.cpu()
    live, replayed = (
        json.loads(run_hwcfg("report", "--json", *how).stdout)
        for how in (["--skip-bench"], ["--sysroot", file])
    )
    assert steady(replayed) == steady(live)
    assert f'"{socket.gethostname()}' not in file.read_text().replace('"hwcfg', "")


@pytest.mark.linux
def test_names_and_serial_numbers_are_left_out_and_limits_kept(tmp_path):
    group = "/kubepods/secret-pod/secret-job"
    files = {
        "proc/cpuinfo": "processor : 0\nmodel name : Some CPU\nSerial : secret\n",
        "proc/self/cgroup": f"0::{group}",
        "proc/self/status": "Name:\tsecret\nCpus_allowed_list:\t0-2",
        "proc/self/mountinfo": "1 0 0:1 / /home/secret rw - nfs secret:/x rw\n"
        "2 0 0:2 / /sys/fs/cgroup rw - cgroup2 secret rw,context=secret",
        "run/.containerenv": 'name="secret"',
        f"sys/fs/cgroup{group}/cpu.max": "150000 100000",
        "sys/fs/cgroup/kubepods/secret-pod/memory.max": 1 << 30,
    }
    root = write_files(tmp_path / "root", machine(4) | kfd({"unique_id": 777000777}) | files)
    text = json.dumps(record(root, {}))
    assert "secret" not in text and "777000777" not in text
    (capture := tmp_path / "capture.json").write_text(text)
    assert hwcfg.cpu(sysroot=capture) == hwcfg.cpu(sysroot=root)
    assert hwcfg.cpu(sysroot=capture).quota == 1.5
    assert hwcfg.memory(sysroot=capture).limit_bytes == 1 << 30
    assert host.host(sysroot=capture).container == "Kubernetes"
    assert [(gpu.arch, gpu.uuid) for gpu in hwcfg.gpus(sysroot=capture)] == [("gfx90a", None)]


@pytest.mark.linux
def test_adapters_are_kept_without_their_guids_and_mac_addresses(tmp_path):
    names = ("rocex525400c0fe000455", "rocex525400c0fe111455")
    files = machine(2) | port_files(names[0], gbps=100) | port_files(names[1], layer="Unknown")
    device = f"sys/class/infiniband/{names[1]}/device"
    files[f"{device}/uevent"] = "DRIVER=efa\nSERIAL=525400c0"
    files[f"{device}/net/enx525400c0fe11/operstate"] = "down"
    text = json.dumps(record(write_files(tmp_path / "root", files), {}))
    assert "525400c0" not in text
    (capture := tmp_path / "capture.json").write_text(text)
    ports = [(port.rate_mbps, port.state) for port in rdma_ports(resolve(capture))]
    assert ports == [(100_000, "ACTIVE"), (400_000, "DOWN")]


def test_nvidia_gpus_are_kept_without_their_uuids(tmp_path):
    file, env = tmp_path / "machine.json", sim.environment([sim.H100] * 2)
    assert run_hwcfg("capture", file, env=env).returncode == 0
    live = evaluate("result = [repr(gpu) for gpu in hwcfg.gpus()]", env=env)
    anonymous = [text.replace(repr(sim.uuid_of(n)), "None") for n, text in enumerate(live)]
    assert [repr(gpu) for gpu in hwcfg.gpus(sysroot=file)] == anonymous
    assert len(live) == 2 and "GPU-" not in file.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_sample_of_version_1_opens(tmp_path, encoding):
    saved = tmp_path / "capture.json"
    saved.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    cpu = hwcfg.cpu(sysroot=saved)
    assert (cpu.vendor, cpu.model, cpu.logical, cpu.affinity) == ("GenuineIntel", 85, 2, (0, 1))
    assert [gpu.compute_capability for gpu in hwcfg.gpus(sysroot=saved)] == [(9, 0)]
    assert "avx512f" in cpu.features and cpu.caches[0].size_bytes == 32768
    assert hwcfg.memory(sysroot=saved).total_bytes == 25273536512


def test_a_capture_reads_and_writes_nothing_outside_itself(tmp_path):
    write_files(tmp_path, {"cpu.max": "1000 1000"})
    files = {
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": f"1 0 0:1 / {tmp_path.as_posix()} rw - cgroup2 none rw",
        "../escaped": "x",
        f"{tmp_path}/escaped": "x",
    }
    capture = tmp_path / "capture.json"
    capture.write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"files": files}))
    assert hwcfg.cpu(sysroot=capture).quota is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["capture.json", "cpu.max"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "newer hwcfg"),
        ({"format": None}, "format"),
        ({"files": {"proc/meminfo": 1}}, "texts"),
        ({"folders": []}, "lists of names"),
        ({"links": {"sys/class/infiniband/mlx5_0": 1}}, "texts"),
        ({"nvlinks": [["0000:01:00.0"]]}, "nvlinks"),
        ({"nvidia_gpus": [1]}, "list of objects"),
        ({"nvidia_gpus": [{"total_bytes": "80 GB"}]}, "total_bytes"),
    ],
)
def test_a_broken_capture_is_refused(tmp_path, changes, cause):
    capture = tmp_path / "capture.json"
    capture.write_text(json.dumps(json.loads(SAMPLE.read_text()) | changes))
    with pytest.raises(ValueError, match=cause):
        hwcfg.gpus(sysroot=capture)
