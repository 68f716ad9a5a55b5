"""Tests the report's JSON, and checks its facts against Python, lscpu and /proc."""

import json
import os
import platform
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import hwcfg
from hwcfg import _core, report
from hwcfg._machine.host import Host
from hwcfg._report import sections
from support import DATA, sim
from support.arithmetic import cannot_be_measured
from support.process import evaluate, run_python

MEASUREMENT_KEYS = ["value", "unit", "spread", "method", "flags", "error", "setup"]


@pytest.fixture(scope="module")
def printed():
    done = run_python("-m", "hwcfg.report", "--json", "--fast")
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(scope="module")
def data(printed):
    return json.loads(printed)


def test_public_names():
    public = {name for name in vars(report) if not name.startswith("_")}
    assert public == set(report.__all__)
    assert public == {
        *("collect", "collect_platform", "collect_cpu_topology", "collect_isa", "collect_memory"),
        *("collect_virtualization", "cism_probe", "probe_bandwidth", "probe_thread_sync"),
        *("probe_compute", "verdict", "main"),
    }


def test_no_key_of_the_stored_sample_is_lost(data):
    stored = json.loads((DATA / "report-v1.json").read_text())
    assert data["schema_version"] == stored["schema_version"]
    assert data.keys() >= stored.keys() - {"sweep"}
    for section in ("platform", "cpu", "isa", "memory", "virtualization", "limits", "probes"):
        assert data[section].keys() >= stored[section].keys()
    assert data["cpu"]["cache"].keys() >= {"per_level_kb", "line_sizes", "shared_l3_note"}


def test_ladder_and_round_trip_repeat_the_probes(data):
    ladder, probes = data["bandwidth_ladder"], data["probes"]
    assert list(ladder) == ["l2_class", "l3_class", "dram_class"]
    for name, entry in ladder.items():
        probe = probes[f"bandwidth_{name.removesuffix('_class')}"]
        megabytes = round(probe["setup"]["buffer_bytes"] / 1e6, 2)
        assert entry == {"buffer_mb": megabytes, "gbps": round(probe["value"], 2)}
        assert probe["setup"]["threads"] == 1
    assert ladder["l2_class"]["buffer_mb"] < ladder["l3_class"]["buffer_mb"]
    assert ladder["dram_class"]["buffer_mb"] * 1e6 <= hwcfg.memory().usable_bytes / 4 + 1e4
    assert probes["bandwidth_dram_all_cores"]["setup"]["threads"] == hwcfg.cpu().usable
    assert data["thread_sync_us_per_round"] == probes["sync_block"]["value"] > 0
    assert data["interpretation"] == report.verdict(data)


def test_all_measurements_have_the_same_keys(data):
    for name, probe in data["probes"].items():
        assert list(probe) == MEASUREMENT_KEYS
        if cannot_be_measured(name):
            assert probe["value"] is None and "instructions" in probe["error"]
        elif name != "sync_spin" or hwcfg.cpu().usable > 1:
            assert probe["value"] > 0
            assert probe["spread"] >= 0
            assert probe["method"]


def test_skip_bench_measures_nothing(monkeypatch):
    for probe in ("probe_bandwidth", "probe_latency", "probe_ping_pong"):
        monkeypatch.delattr(_core, probe)
    data = report.collect(skip_bench=True)
    assert data.keys().isdisjoint({"bandwidth_ladder", "thread_sync_us_per_round"})
    assert data["probes"] == {}
    assert json.loads(json.dumps(data)) == data


def test_a_failed_probe_does_not_stop_the_others(monkeypatch):
    def refuse(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(_core, "probe_bandwidth", refuse)
    data = report.collect(fast=True)
    assert list(data["bandwidth_ladder"].values()) == [{"error": "no room"}] * 3
    assert list(data["probes"]["bandwidth_l2"]) == MEASUREMENT_KEYS
    assert data["probes"]["latency_l2"]["value"] > 0


def test_each_collect_function_returns_its_section(data):
    assert report.collect_platform() == data["platform"]
    assert report.collect_isa() == data["isa"]
    assert report.collect_virtualization() == data["virtualization"]
    assert report.collect_memory()["total_gb"] == data["memory"]["total_gb"]
    ignore_clock = {"max_clock_mhz": None}
    assert report.collect_cpu_topology() | ignore_clock == data["cpu"] | ignore_clock


def test_windows_adds_its_keys(monkeypatch):
    caches = (
        hwcfg.Cache(kind="l2", size_bytes=2**20, line_bytes=64, instances=32),
        hwcfg.Cache(kind="l3", size_bytes=2**25, line_bytes=64, instances=4),
    )
    monkeypatch.setattr(
        hwcfg._machine.facts, "cpu", lambda: hwcfg.Cpu(caches=caches, packages=2, quota=1 / 3)
    )
    monkeypatch.setattr(sections, "host", lambda: Host(os="Windows", system_identity="Maker Model"))
    cache = report.collect_cpu_topology()["cache"]
    assert (cache["l2_per_package_kb"], cache["l3_total_kb"]) == (16384, 131072)
    assert report.collect_virtualization() == {
        "detected": None,
        "vcpu_quota": 0.33,
        "system_identity": "Maker Model",
    }


def test_json_imports_nothing_heavy():
    imported = evaluate("""
        import contextlib, io, sys
        with contextlib.redirect_stdout(io.StringIO()):
            assert hwcfg.report.main(["--json", "--fast"]) == 0
        result = list(sys.modules)
    """)
    assert {"rich", "numpy", "torch", "matplotlib", "yaml"}.isdisjoint(imported)


def test_platform_agrees_with_python(data):
    assert data["platform"]["os"] == platform.system()
    assert data["platform"]["python"] == platform.python_version()
    assert data["platform"]["machine"] == platform.machine()
    assert data["cpu"]["logical_processors"] == os.cpu_count()


def test_no_host_name(printed):
    name = socket.gethostname()
    assert f'"{name}"' not in printed
    # A short host name could appear by chance inside another word.
    assert len(name) < 8 or name not in printed.replace(platform.release(), "")


def lscpu(*arguments):
    if not shutil.which("lscpu"):
        pytest.skip("needs lscpu")
    return subprocess.check_output(
        ["lscpu", *arguments], text=True, env={"PATH": os.environ["PATH"]}
    )


@pytest.mark.linux
def test_agrees_with_lscpu(data):
    lines = lscpu("--parse=CPU,CORE,SOCKET").splitlines()
    rows = [tuple(line.split(",")) for line in lines if not line.startswith("#")]
    assert data["cpu"]["logical_processors"] == len(rows)
    if platform.machine() == "x86_64":  # on Arm, lscpu numbers cores and sockets by core design
        assert data["cpu"]["physical_cores"] == len({row[1:] for row in rows})
        assert data["cpu"]["packages"] == len({row[2] for row in rows})
        assert data["platform"]["cpu_model"].split() == next(
            line.split()[2:]
            for line in lscpu().splitlines()
            if line.strip().startswith("Model name")
        )
    for line in lscpu("--bytes", "--caches=NAME,ALL-SIZE,COHERENCY-SIZE").splitlines()[1:]:
        name, *numbers = line.split()
        ours = [cache for cache in data["cpu"]["caches"] if cache["kind"] == name.lower()]
        if len(numbers) == 2:
            assert sum(c["size_bytes"] * c["instances"] for c in ours) == int(numbers[0])
            if name != "L1i":
                level, cache = name[:2].lower(), data["cpu"]["cache"]
                assert cache["per_level_kb"][level] == max(c["size_bytes"] for c in ours) // 1024
                assert cache["line_sizes"][level] == int(numbers[1])


@pytest.mark.linux
def test_agrees_with_proc(data):
    def field(file, *keys):
        lines = (line.partition(":") for line in Path("/proc", file).read_text().splitlines())
        return next(value.split() for key, _, value in lines if key.strip() in keys)

    assert data["memory"]["total_gb"] == round(int(field("meminfo", "MemTotal")[0]) * 1024 / 1e9, 2)
    assert 0 < data["memory"]["available_gb"] <= data["memory"]["total_gb"]
    assert data["platform"]["os_release"] == Path("/proc/sys/kernel/osrelease").read_text().strip()
    assert data["limits"]["affinity"] == sorted(os.sched_getaffinity(0))
    flags = field("cpuinfo", "flags", "Features")
    for name in ("avx2", "fma", "avx512f", "avx512_vnni", "avx512_bf16", "asimddp"):
        assert data["isa"][name] is (name in flags)
    assert data["isa"]["neon"] is ("asimd" in flags)
    if "hypervisor" in flags:
        assert data["virtualization"]["detected"]


@pytest.mark.linux
class TestGpus:
    def test_listed_with_their_driver_and_without_uuids(self, tmp_path):
        env = sim.environment([sim.H100, sim.H100], **sim.torch_build(tmp_path))
        printed = run_python("-m", "hwcfg.report", "--json", "--skip-bench", env=env).stdout
        data = json.loads(printed)
        assert [gpu["index"] for gpu in data["gpus"]] == [0, 1]
        expected = {"name": sim.H100.name, "total_bytes": sim.H100.total_bytes, "bf16": True}
        expected |= {"compute_capability": [9, 0], "driver_version": "580.82.07"}
        assert data["gpus"][0].items() >= expected.items()
        assert data["gpu_problems"] == []
        assert sim.uuid_of(0)[4:] not in printed

    def test_a_hidden_gpu_is_a_problem_whose_text_has_no_uuid(self):
        env = sim.environment([sim.H100], CUDA_VISIBLE_DEVICES=sim.uuid_of(5))
        printed = run_python("-m", "hwcfg.report", "--json", "--skip-bench", env=env).stdout
        data = json.loads(printed)
        assert data["gpus"] == []
        assert "CUDA_VISIBLE_DEVICES" in data["gpu_problems"][0]
        assert sim.uuid_of(5)[4:12] not in printed
