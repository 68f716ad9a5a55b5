"""Memory that MemTotal and MemAvailable misstate: ZFS's cache, GPUs' nodes and a cpuset's nodes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hwcfg
from hwcfg import _core
from hwcfg._machine.host import memory_limits
from hwcfg._report.capture import record
from support.process import environment, preloading, unshared
from support.roots import in_cgroup, unpack, write_files

GIB = 1 << 30
NODES = "sys/devices/system/node"
LXCFS = "50 20 0:50 /proc/meminfo /proc/meminfo rw - fuse.lxcfs lxcfs rw,user_id=0"


@pytest.fixture
def root(tmp_path):
    """Returns a capture of the files, after checking that it gives the same facts as they do."""

    def make(files):
        folder, capture = write_files(tmp_path / "root", files), tmp_path / "capture.json"
        capture.write_text(json.dumps(record(folder, {})))
        assert hwcfg.memory(sysroot=capture) == hwcfg.memory(sysroot=folder)
        assert memory_limits(capture) == memory_limits(folder)
        return capture

    return make


def meminfo(total_gib, available_gib, more=""):
    text = f"MemTotal: {total_gib << 20} kB\nMemAvailable: {available_gib << 20} kB\n{more}"
    return {"proc/meminfo": text}


def usable_gib(sysroot):
    memory = hwcfg.memory(sysroot=sysroot)
    return memory.usable_bytes / GIB, memory.usable_available_bytes / GIB


def arc(**changes_gib):
    rows = {"c_min": 2, "size": 16, "mru_evictable_data": 9, "mru_evictable_metadata": 1}
    rows |= {"mru_ghost_evictable_data": 30, "mfu_evictable_data": 5, **changes_gib}
    lines = (f"{name:<32}4    {gib * GIB}\n" for name, gib in rows.items() if gib is not None)
    head = "9 1 0x01 147 39984 5151541447 1055553116266496\nname      type data\n"
    return {"proc/spl/kstat/zfs/arcstats": head + "".join(lines)}


@pytest.mark.parametrize(
    ("changes", "gain"),
    [
        ({}, 14),  # utensils/mold#1439, down to the floor of htop-dev/htop#1002
        ({"mru_evictable_data": 1}, 7),
        ({"mru_evictable_data": 1, "mfu_evictable_metadata": 1, "uncached_evictable_data": 2}, 10),
        ({"size": 1}, 0),
        ({"c_min": None}, 0),
        ({"size": 2**32, "mru_evictable_data": 2**32, "mfu_evictable_data": 2**32}, 40),
    ],
)
def test_what_zfs_can_evict_is_available(root, changes, gain):
    sysroot = root(meminfo(64, 24) | arc(**changes))
    assert usable_gib(sysroot) == (64, 24 + gain)
    assert hwcfg.memory(sysroot=sysroot).available_bytes == 24 * GIB


@pytest.mark.parametrize(("limit", "left"), [(20, 18), (32, 30), (60, 38)])
def test_zfs_gives_no_room_beyond_a_cgroups_limit(root, limit, left):
    group = in_cgroup({"memory.max": limit * GIB, "memory.current": 2 * GIB})
    assert usable_gib(root(meminfo(64, 24) | arc() | group)) == (limit, left)


def test_zfs_gives_no_room_beyond_the_limit_that_lxcfs_shows(root):
    assert usable_gib(root(meminfo(8, 3) | arc() | {"proc/self/mountinfo": LXCFS})) == (8, 3)


def test_the_loader_counts_on_what_zfs_can_evict(tmp_path, monkeypatch):
    from hwcfg.device._host_memory import MemoryDemand

    folder = write_files(
        tmp_path, {"proc/meminfo": "MemTotal: 65000000 kB\nMemAvailable: 25585938 kB"}
    )
    replay, checkpoint = _core.memory, MemoryDemand("model", 32_800_000_000)
    monkeypatch.setattr(_core, "memory", lambda _: replay(os.fsencode(folder)))
    monkeypatch.setattr("sys.platform", "linux")
    with pytest.raises(MemoryError, match=r"room for 26\.2 GB"):
        checkpoint.check()
    write_files(folder, arc())
    assert checkpoint.check() >= 1
    # The readers are paced by this figure.
    assert _core.resident_available(os.fsencode(folder)) == 25585938 * 1024 + 14 * GIB


def node(number, cpus, total_gib, free_gib, cache_gib=0, huge_pages=0):
    sizes = {"MemTotal": total_gib, "MemFree": free_gib, "Inactive(file)": cache_gib}
    lines = [f"Node {number} {name}: {gib << 20:>12} kB" for name, gib in sizes.items()]
    lines.append(f"Node {number} HugePages_Total: {huge_pages:>5}")
    folder = f"{NODES}/node{number}"
    return {f"{folder}/cpulist": cpus, f"{folder}/meminfo": "\n".join(lines)}


def card(domain, number=None):
    """A card on the bus, with the node that its driver names if this container has the card."""
    address = f"{domain:04x}:01:00.0"
    device = f"sys/bus/pci/devices/{address}"
    files = {f"{device}/vendor": "0x10de", f"{device}/class": "0x030200"}
    status = {
        f"proc/driver/nvidia/gpus/{address}/numa_status": f"Node:      {number}\nStatus:    online"
    }
    return files if number is None else files | status


def gh200(*, more=""):
    files = meminfo(575, 550, more) | node(0, "0-71", 480, 460) | node(1, "", 95, 80, cache_gib=10)
    return files | {f"{NODES}/has_memory": "0-1"}


def test_a_gpus_memory_node_is_not_counted_as_ram(root):
    """bytedance/xpu-perf#129"""
    sysroot = root(gh200() | card(9, 1))
    memory = hwcfg.memory(sysroot=sysroot)
    assert (memory.total_bytes, memory.limit_bytes) == (575 * GIB, None)
    assert usable_gib(sysroot) == (480, 460)
    assert memory_limits(sysroot).gpu_node_bytes == 95 * GIB


@pytest.mark.parametrize(("status", "cards_gib"), [("Node: 1", 95), ("wedged", 95 + 64)])
def test_a_hung_driver_excludes_only_possible_gpu_memory_nodes(tmp_path, status, cards_gib):
    """The live machine gets these files in a mount namespace. Node 2 is RAM behind CXL."""
    files = gh200() | node(2, "", 64, 64) | {f"{NODES}/has_memory": "0-2"}
    write_files(tmp_path, files | {"proc/driver/nvidia/gpus/0009:01:00.0/numa_status": status})
    mounts = [f"mount --bind {folder} /{folder}" for folder in (NODES, "proc/driver")]
    code = "from hwcfg._machine import host; print(host.memory_limits().gpu_node_bytes)"
    command = [*unshared("mount"), "sh", "-c", " && ".join([*mounts, '"$@"']), "sh"]
    env = preloading(Path(__file__).with_name("wedged_file.c"), tmp_path)
    env = environment(env | {"HWCFG_GPU_TIMEOUT": 0.2 if status == "wedged" else None})
    command += [sys.executable, "-c", code]
    assert (
        int(subprocess.check_output(command, cwd=tmp_path, env=env, timeout=60)) == cards_gib * GIB
    )


@pytest.mark.parametrize("claimed", [None, -1, 0, 7, "x", 2**40])
def test_a_node_without_cpus_that_no_card_claims_is_ram(root, claimed):
    assert usable_gib(root(gh200() | card(9, claimed))) == (575, 550)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (gh200(more=f"Hugetlb: {10 << 20} kB"), (470, 460)),
        (in_cgroup({"memory.max": 100 * GIB, "memory.current": GIB}), (100, 99)),
        (in_cgroup({"memory.max": 500 * GIB, "memory.current": GIB}), (480, 460)),
        ({"proc/self/status": "Mems_allowed_list:\t0"}, (480, 460)),
        (meminfo(200, 150) | {"proc/self/mountinfo": LXCFS}, (200, 150)),
        (meminfo(500, 490) | {"proc/self/mountinfo": LXCFS}, (480, 460)),
    ],
)
def test_a_gpus_memory_node_is_subtracted_once_under_other_limits(root, files, expected):
    assert usable_gib(root(gh200() | card(9, 1) | files)) == expected


@pytest.mark.parametrize(
    ("on_bus", "ram"), [(3, 480 + 64), (2, 480 + 64 + 95), (1, 480 + 64 + 190)]
)
def test_the_nodes_of_cards_that_a_container_lacks_are_not_ram(root, on_bus, ram):
    files = meminfo(829, 800) | node(0, "0-71", 480, 460) | node(1, "", 64, 64)
    for n in range(3):
        files |= node(2 + 8 * n, "", 95, 95) | (card(n) if n < on_bus else {})
    assert usable_gib(root(files | card(0, 2)))[0] == ram


def test_the_dump_of_a_power9_with_six_cards(machines, tmp_path):
    """The dump lacks the driver's files. The RAM is the sum of its nodes 0 and 8."""
    folder = unpack(machines / "sysroots" / "ppc-power9-gpu-nodes.tar.xz", tmp_path)
    assert hwcfg.memory(sysroot=folder).usable_bytes == 358162944 * 1024
    for n in range(6):
        write_files(folder, card(n, 250 + n))
    memory = hwcfg.memory(sysroot=folder)
    assert memory.usable_bytes == (129839104 + 133952000) * 1024
    assert memory.usable_available_bytes == (346254144 - 6 * 15728576) * 1024


def test_a_plan_counts_the_gpus_memory_once(root):
    from hwcfg._plan.hardware.keywords import read_hardware
    from hwcfg._plan.hardware.machine import describe_machine

    sysroot = root(gh200() | card(9, 1))
    gpu = {"vendor": "nvidia", "name": "NVIDIA GH200 480GB", "total_bytes": 95 * GIB}
    gpu |= {"index": 0, "arch": "sm_90", "compute_capability": [9, 0], "unified_memory": False}
    sysroot.write_text(json.dumps(json.loads(sysroot.read_text()) | {"nvidia_gpus": [gpu]}))
    machine = describe_machine(read_hardware({"sysroot": sysroot}))
    assert (machine.capacity_bytes, machine.ram.shared_bytes) == (95 * GIB, 480 * GIB)
    job = {"seq_len": 128, "global_batch_tokens": 1024, "sysroot": sysroot}
    assert hwcfg.plan(1, device="cpu", **job).capacity_bytes == 480 * GIB


@pytest.mark.parametrize(
    ("allowed", "limit", "expected"),
    [("0-1", None, (118, 90)), ("0", 60, (60, 30)), ("1", 58, (58, 58)), ("5", None, (118, 90))],
)
def test_a_cpuset_allows_only_the_memory_of_its_nodes(root, allowed, limit, expected):
    files = meminfo(128, 90, f"Hugepagesize: 2048 kB\nHugetlb: {10 << 20} kB")
    files |= node(0, "0-3", 64, 32, huge_pages=2048) | node(1, "4-7", 64, 50, 10, huge_pages=3072)
    sysroot = root(files | {"proc/self/status": f"Mems_allowed_list:\t{allowed}"})
    assert usable_gib(sysroot) == expected
    assert hwcfg.memory(sysroot=sysroot).limit_bytes == (limit and limit * GIB)


@pytest.mark.parametrize(
    "files",
    [
        {"hwcfg/shm_bytes": 9223372036854771712},
        {"proc/self/mountinfo": "9 1 0:9 / /dev/shm rw - tmpfs none rw,size=9007199254740988k"},
    ],
)
def test_gvisors_shared_memory_has_no_limit(root, files):
    assert hwcfg.memory(sysroot=root(meminfo(8, 8) | files)).shm_bytes is None
