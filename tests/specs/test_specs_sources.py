"""Specs from a stand-in amd-smi, from sysfs and from the simulated NVML."""

import json
import types

import pytest
import yaml

import hwcfg
from hwcfg import specs
from support import sim, stand_ins
from support.process import run_python
from support.roots import kfd

ENTRY = {
    "gpu": 1,
    "asic": {"device_id": "0x75a0", "market_name": "AMD Instinct MI350X"},
    "vbios": {"part_number": "113-M350-01"},
    "mem_usage": {"total_vram": {"value": 294896, "unit": "MB"}},
    "perf_level": "AMDSMI_DEV_PERF_LEVEL_AUTO",
    "clock": {"gfx_0": {"clk": {"value": 132, "unit": "MHz"}}, "mem_0": {"clk": 1877}},
}
OTHER = ENTRY | {"gpu": 0, "asic": {"device_id": "0x1", "market_name": "another"}}
FACTS = {
    "gpuid": "0x75a0",
    "market_name": "AMD Instinct MI350X",
    "vbios_version": "113-M350-01",
    "vram": 294896 << 20,
    "performance_level": "auto",
    "system_clk": "132Mhz",
    "memory_clk": "1877Mhz",
}
NOTHING = dict.fromkeys(FACTS)


@pytest.fixture
def amd_smi(tmp_path):
    def write(document, before=""):
        program = tmp_path / "amd smi"
        lines = ["#!/bin/sh", 'echo "$@" >> "$0.log"', before, f"echo '{json.dumps(document)}'"]
        program.write_text("\n".join(lines))
        program.chmod(0o755)
        return program

    return write


@pytest.mark.linux
@pytest.mark.parametrize(
    ("document", "before"),
    [
        (ENTRY, ""),
        ([OTHER, ENTRY], ""),
        ({"gpu_data": [ENTRY, OTHER]}, ""),
        ({"gpu_data": [ENTRY | {"ifwi": ENTRY["vbios"], "vbios": "N/A"}]}, ""),
        ([ENTRY | {"mem_usage": {"total_vram": "294896 MB"}}], ""),
        ([ENTRY], "echo '[WARNING] not in the render group {'"),
        ([ENTRY], f"echo '{json.dumps([OTHER])}'"),
    ],
    ids=["bare", "list", "gpu_data", "ifwi", "text", "warning first", "two documents"],
)
def test_every_layout_of_amd_smis_output(amd_smi, tmp_path, document, before):
    assert specs.get_amdsmi_specs(1, amd_smi(document, before)) == FACTS
    assert (tmp_path / "amd smi.log").read_text().splitlines() == [
        "static -g 1 --asic --vbios --json",
        "metric -g 1 --mem-usage --clock --perf-level --json",
    ]


@pytest.mark.linux
@pytest.mark.parametrize(
    ("document", "before"),
    [
        ([OTHER], ""),
        ([dict.fromkeys(ENTRY, "N/A") | {"gpu": 1}], ""),
        ([ENTRY], f"echo '{json.dumps(ENTRY)}'; exit 1"),
        ([ENTRY], "exec sleep 600"),
    ],
    ids=["another gpu", "n/a", "fails", "hangs"],
)
def test_all_values_are_none_when_amd_smi_gives_no_answer(amd_smi, monkeypatch, document, before):
    monkeypatch.setenv("HWCFG_GPU_TIMEOUT", "0.2" if "sleep" in before else "60")
    assert specs.get_amdsmi_specs(1, amd_smi(document, before)) == NOTHING


@pytest.mark.linux
def test_in_a_virtual_machine_only_the_performance_level_is_lost(amd_smi):
    guest = amd_smi([ENTRY | {"perf_level": None}], 'case "$*" in *--perf-level*) exit 2; esac')
    assert specs.get_amdsmi_specs(1, guest) == FACTS | {"performance_level": None}


@pytest.fixture
def patched(monkeypatch):
    def answer(output):
        done = types.SimpleNamespace(stdout=output, returncode=0)
        monkeypatch.setattr(specs.subprocess, "run", lambda *args, **keywords: done)

    return answer


def test_callers_may_patch_subprocess_alone(patched):
    patched(json.dumps([ENTRY]).encode())
    assert specs.get_amdsmi_specs(1, "absent-amd-smi") == FACTS


def test_an_amd_smi_that_is_not_installed_is_not_run(monkeypatch):
    monkeypatch.setattr(specs.shutil, "which", lambda name: None)
    monkeypatch.setattr(specs.subprocess, "run", lambda *_, **__: pytest.fail("it was run"))
    assert specs.get_machine_specs(999).deviceinfo == "no amd-smi"


def test_callers_may_patch_subprocess_and_shutil(patched, monkeypatch):
    patched(json.dumps([ENTRY]).encode())
    monkeypatch.setattr(specs.shutil, "which", lambda name: name)
    monkeypatch.setenv("NODE_NAME", "node-7")
    found = specs.get_machine_specs(1)
    assert (found.hostname, found.vram, found.sclk) == ("node-7", "287.98 GiB", "132Mhz")
    assert found.cpu == hwcfg.cpu().name
    assert found.ram == f"{hwcfg.memory().total_bytes / 2**30:.2f} GiB"


def test_real_output(patched, machines):
    patched((machines / "amd" / "amd-smi" / "mi210-static.json").read_bytes())
    known = {"gpuid": "0x740f", "market_name": "AMD Instinct MI210"}
    assert specs.get_amdsmi_specs(0) == NOTHING | known


@pytest.mark.linux
def test_without_amd_smi_the_specs_come_from_sysfs(monkeypatch, tmp_path):
    files = {"vbios_version": "113-D67301", "product_name": "Instinct MI210"}
    files |= {"pp_dpm_sclk": "S: 95Mhz *\n0: 500Mhz", "pp_dpm_mclk": "0: 400MHz\n1: 1600MHz *"}
    files |= {"power_dpm_force_performance_level": "profile_standard"}
    drm = {f"sys/class/drm/renderD128/device/{name}": text for name, text in files.items()}
    stand_ins.amd(monkeypatch, tmp_path, kfd({}) | drm)
    found = specs.get_machine_specs(0, tmp_path / "absent")
    assert (found.gpuid, found.deviceinfo, found.vbios) == (
        "0x740f",
        "Instinct MI210",
        "113-D67301",
    )
    assert (found.vram, found.perflevel) == ("64.00 GiB", "std")
    assert (found.sclk, found.mclk) == ("95Mhz", "1600Mhz")
    unknown = specs.get_machine_specs(1, tmp_path / "absent")
    assert {unknown.gpuid, unknown.deviceinfo, unknown.vbios, unknown.perflevel} == {"no amd-smi"}
    assert (unknown.vram, unknown.sclk, unknown.mclk) == ("0.00 GiB", "", "")


@pytest.mark.linux
def test_every_partition_of_an_mi300_has_the_cards_vbios(monkeypatch, tmp_path):
    """Partitions are PCI functions of one card, and only the first has the card's sysfs files."""
    partitions = [{"gfx_target_version": 90402, "location_id": 0x1000 + n} for n in range(2)]
    vbios = {"sys/class/drm/renderD128/device/vbios_version": "113-M3000100"}
    stand_ins.amd(monkeypatch, tmp_path, kfd(*partitions) | vbios)
    found = [specs.get_machine_specs(n, tmp_path / "absent").vbios for n in range(2)]
    assert found == ["113-M3000100"] * 2


def test_the_module_prints_gpu_0_from_nvml():
    done = run_python("-m", "hwcfg.specs", env=sim.environment([sim.H100], PATH=""))
    assert (done.returncode, done.stderr) == (0, "")
    found = yaml.safe_load(done.stdout)
    assert (found.deviceinfo, found.gpuid, found.vram) == (sim.H100.name, "0x2330", "79.20 GiB")
    assert (found.vbios, found.perflevel, found.mclk) == ("96.00.74.00.01", "p2", "2619Mhz")
