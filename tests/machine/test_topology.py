"""Cores and caches, from made-up trees and from dumps of real machines."""

import json
import os

import pytest

import hwcfg
from hwcfg._machine.host import host
from hwcfg._report.capture import record
from support.roots import machine, unpack, write_files

CPUS = "sys/devices/system/cpu"
L4 = {"level": 4, "type": "Unified", "size": "99K", "shared_cpu_list": "2-3"}


@pytest.fixture
def cpu_of(tmp_path):
    return lambda files: hwcfg.cpu(sysroot=write_files(tmp_path, files))


def counts(cpu):
    return cpu.logical, cpu.physical, cpu.packages, cpu.numa_nodes, cpu.performance_cores


def test_more_than_1024_cpus(tmp_path):
    """As one capture, since a folder would take 24,000 files."""
    files = {path: f"{text}\n" for path, text in machine(1280, threads=4, packages=8).items()}
    folders = {"sys/devices/system/node": [f"node{n}" for n in range(8)]}
    folders |= {f"{CPUS}/cpu{n}/cache": ["index0", "index1", "index2"] for n in range(1280)}
    capture = {"format": "hwcfg-capture", "version": 1, "files": files, "folders": folders}
    (tmp_path / "capture").write_text(json.dumps(capture))
    cpu = hwcfg.cpu(sysroot=tmp_path / "capture")
    assert counts(cpu) == (1280, 320, 8, 8, 320)
    assert cpu.affinity == tuple(range(1280))
    assert [(c.kind, c.size_bytes, c.line_bytes, c.instances) for c in cpu.caches] == [
        ("l1d", 32 << 10, 64, 320),
        ("l2", 1 << 20, 64, 320),
        ("l3", 32 << 20, 64, 8),
    ]


def test_offline_cpus_do_not_count(cpu_of):
    """joblib/loky#415"""
    cpu = cpu_of(machine(8, threads=2) | {f"{CPUS}/online": "0-3,6-7"})
    assert counts(cpu) == (6, 3, 1, 1, 3)
    assert cpu.affinity == (0, 1, 2, 3, 6, 7)
    assert [cache.instances for cache in cpu.caches] == [3, 3, 1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"cpu2/cache/index1/size": "2048K"}, [("l1d", 32, 4), ("l2", 1024, 3), ("l2", 2048, 1)]),
        (
            {f"cpu{n}/cache/index1/shared_cpu_list": "2-3" for n in (2, 3)},
            [("l1d", 32, 4), ("l2", 1024, 3)],
        ),
        (
            {f"cpu2/cache/index3/{name}": text for name, text in L4.items()},
            [("l1d", 32, 4), ("l2", 1024, 4), ("l4", 99, 1)],
        ),
    ],
    ids=["a larger cache", "a shared one", "one more"],
)
def test_a_cpu_that_differs_from_those_before_it(cpu_of, changes, expected):
    cpu = cpu_of(
        machine(4, packages=2) | {f"{CPUS}/{name}": text for name, text in changes.items()}
    )
    found = [(c.kind, c.size_bytes >> 10, c.instances) for c in cpu.caches if c.kind != "l3"]
    assert found == expected


@pytest.mark.parametrize(
    "sign",
    [
        {"sys/devices/cpu_core/cpus": "0-7", "sys/devices/cpu_atom/cpus": "8-19"},
        {f"{CPUS}/cpu{n}/cpu_capacity": 1024 if n < 8 else 600 for n in range(20)},
    ],
    ids=["pmu", "capacity"],
)
def test_hybrid_cores_without_smt(cpu_of, sign):
    """ggml-org/llama.cpp#28625"""
    cpu = cpu_of(machine(20) | sign)
    assert (cpu.physical, cpu.performance_cores) == (20, 8)


@pytest.mark.parametrize(
    ("parts", "capacities", "performance", "name"),
    [
        ([0xD4F] * 4, [1024, 1010, 1000, 985], 4, "Neoverse-V2"),
        (
            [0xD05, 0xD05, 0xD41, 0xD44],
            [300, 300, 900, 1024],
            2,
            "Cortex-A55 + Cortex-A78 + Cortex-X1",
        ),
    ],
)
def test_arm_efficiency_cores_are_recognized_by_their_design(
    cpu_of, parts, capacities, performance, name
):
    entry = "processor\t: {}\nFeatures\t: fp asimd asimddp\nCPU implementer\t: 0x41\n"
    entry += "CPU architecture: 8\nCPU part\t: {:#x}\n"
    files = {"proc/cpuinfo": "\n".join(entry.format(*pair) for pair in enumerate(parts))}
    files |= {f"{CPUS}/cpu{n}/cpu_capacity": capacity for n, capacity in enumerate(capacities)}
    cpu = cpu_of(machine(4) | files)
    assert (cpu.arch, cpu.vendor, cpu.name) == ("aarch64", "ARM", name)
    assert (cpu.performance_cores, cpu.features) == (performance, {"fp", "asimd", "asimddp"})


def test_an_empty_root_takes_nothing_from_this_machine(tmp_path):
    (tmp_path / "proc").mkdir()
    assert hwcfg.cpu(sysroot=tmp_path) == hwcfg.Cpu(features=frozenset(), caches=())
    assert hwcfg.memory(sysroot=tmp_path) == hwcfg.Memory()
    assert hwcfg.gpus(sysroot=tmp_path) == ()


@pytest.mark.parametrize("form", ["{}\r\n", "\ufeff{}\n\n", "{}\n\0", "{}"])
def test_files_as_other_tools_save_them(tmp_path, form):
    files = machine(4, threads=2)
    clean = write_files(tmp_path / "clean", files)
    saved = write_files(tmp_path / "saved", {k: form.format(v).encode() for k, v in files.items()})
    assert hwcfg.cpu(sysroot=saved) == hwcfg.cpu(sysroot=clean)
    assert hwcfg.memory(sysroot=saved).total_bytes == 64 << 30


def sparse_terabyte(path):
    with open(path, "wb") as file:
        file.truncate(1 << 40)


@pytest.mark.linux
@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b"MemTotal: 671"),
        lambda path: path.write_bytes(bytes(range(256))),
        lambda path: path.symlink_to(path.name),
        lambda path: path.symlink_to("/proc/meminfo"),
        lambda path: path.symlink_to("../../outside"),
        lambda path: os.mkfifo(path),
        os.mkdir,
        sparse_terabyte,
    ],
    ids=["cut", "binary", "loop", "absolute link", "link out", "pipe", "folder", "huge"],
)
def test_a_bad_file_makes_only_its_own_facts_unknown(tmp_path, spoil):
    root = write_files(tmp_path / "root", machine(4))
    write_files(tmp_path, {"outside": "MemTotal: 1 kB"})
    (root / "proc/meminfo").unlink()
    spoil(root / "proc/meminfo")
    spoil(root / "proc/cpuinfo")
    assert hwcfg.memory(sysroot=root).total_bytes is None
    assert counts(hwcfg.cpu(sysroot=root)) == (4, 4, 1, 1, 4)


@pytest.mark.parametrize("function", [hwcfg.cpu, hwcfg.memory, hwcfg.gpus])
def test_an_invalid_sysroot_raises_with_the_cause(tmp_path, function):
    (tmp_path / "root.tar").write_bytes(b"\xfd7zXZ")
    for name, cause in (("", "neither proc/"), ("absent", "not exist"), ("root.tar", "unpack")):
        with pytest.raises(ValueError, match=f"sysroot.*{cause}"):
            function(sysroot=tmp_path / name)
    with pytest.raises(TypeError, match="sysroot"):
        function(sysroot=3)


@pytest.mark.parametrize(
    ("files", "container", "hypervisor"),
    [
        ({"proc/self/cgroup": "0::/user.slice"}, None, None),
        ({".dockerenv": ""}, "Docker", None),
        ({"proc/self/cgroup": "0::/kubepods.slice/x", ".dockerenv": ""}, "Kubernetes", None),
        ({"proc/sys/kernel/osrelease": "6.6.87-microsoft-standard-WSL2"}, None, "WSL2"),
        ({"sys/class/dmi/id/sys_vendor": "Amazon EC2"}, None, "Amazon Nitro"),
        ({"sys/class/dmi/id/sys_vendor": "Amazon EC2 c7g.metal"}, None, None),
    ],
)
def test_virtualization(tmp_path, files, container, hypervisor):
    found = host(sysroot=write_files(tmp_path, machine(1) | files))
    assert (found.container, found.hypervisor) == (container, hypervisor)


@pytest.mark.linux
def test_every_real_machines_dump_and_its_capture(machines, tmp_path):
    expected = json.loads((machines / "sysroots" / "expected.json").read_text())
    assert len(expected) >= 33
    found = {}
    for name, facts in expected.items():
        root = unpack(machines / "sysroots" / f"{name}.tar.xz", tmp_path / name)
        cpu = hwcfg.cpu(sysroot=root)
        ours = {"logical_cpus": cpu.logical, "physical_cores": cpu.physical}
        ours |= {"packages": cpu.packages, "numa_nodes": cpu.numa_nodes}
        for kind in ("l1d", "l1i", "l2", "l3"):
            ours[kind] = [[c.size_bytes, c.instances] for c in cpu.caches if c.kind == kind]
        ours["arch"] = cpu.arch
        found[name] = {key: ours[key] for key in facts}
        # POWER's files do not say which byte order the kernel had, so there it cannot be known.
        if name.startswith("ppc"):
            facts["arch"] = None

        capture = tmp_path / f"{name}.json"
        capture.write_text(json.dumps(record(root, {})))
        assert hwcfg.cpu(sysroot=capture) == cpu, name
        assert hwcfg.memory(sysroot=capture) == hwcfg.memory(sysroot=root), name
    assert found == expected
