"""bind() on two NUMA nodes with hyperthreads, checked against lscpu and the kernel."""

import os
import subprocess
from pathlib import Path

import pytest

import hwcfg
from support.guest import answers_in, new_group

pytestmark = pytest.mark.guest
# One thread starts before the call. The pages are touched after it.
RANK = """
    import ctypes, json, mmap, os, threading
    os.environ.update(RANK="{rank}", LOCAL_RANK="{rank}")
    os.environ.update(WORLD_SIZE="{ranks}", LOCAL_WORLD_SIZE="{ranks}")
    import hwcfg
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    binding = hwcfg.bind()
    pages = mmap.mmap(-1, 8 << 20)
    pages.write(b"x" * len(pages))
    address = f"{{ctypes.addressof(ctypes.c_char.from_buffer(pages)):x}} "
    (mapping,) = (line.split() for line in open("/proc/self/numa_maps") if line.startswith(address))
    print(json.dumps({{
        **binding.to_dict(),
        "affinities": [sorted(os.sched_getaffinity(int(n))) for n in os.listdir("/proc/self/task")],
        "policy": mapping[1],
        "page_nodes": [int(word[1]) for word in mapping if word[0] == "N"],
    }}))
"""


def lscpu(column):
    """The CPUs of each core, socket or node."""
    lines = subprocess.check_output(["lscpu", f"--parse=CPU,{column}"], text=True).splitlines()
    groups = {}
    for cpu, group in (line.split(",") for line in lines if not line.startswith("#")):
        groups.setdefault(int(group), []).append(int(cpu))
    return [groups[number] for number in sorted(groups)]


def bound(ranks, **limits):
    with new_group(**limits) as group:
        found = answers_in(group, [RANK.format(rank=rank, ranks=ranks) for rank in range(ranks)])
    for rank in found:
        assert rank["affinities"] == [rank["cpus"]] * 2
    return found


def test_the_counts_are_those_of_lscpu():
    cpu = hwcfg.cpu()
    counts = [len(lscpu(column)) for column in ("CPU", "CORE", "SOCKET", "NODE")]
    assert [cpu.logical, cpu.physical, cpu.packages, cpu.numa_nodes] == counts == [8, 4, 2, 2]


@pytest.mark.parametrize(("ranks", "part"), [(2, "NODE"), (4, "CORE")])
def test_each_rank_has_whole_cores_and_its_pages_beside_them(ranks, part):
    found, nodes = bound(ranks), lscpu("NODE")
    assert [rank["cpus"] for rank in found] == lscpu(part)
    for rank in found:
        assert rank["applied"] and rank["threads"] == len(rank["cpus"])
        assert {*rank["cpus"]} <= {*nodes[rank["numa_node"]]}
        assert (rank["policy"], rank["page_nodes"]) == ("default", [rank["numa_node"]])


def test_three_ranks_split_no_core_and_span_no_nodes():
    cores, nodes = lscpu("CORE"), lscpu("NODE")
    parts = [rank["cpus"] for rank in bound(3)]
    assert parts in ([nodes[0], *cores[2:]], [*cores[:2], nodes[1]])


def test_more_ranks_than_cores_stay_where_they_are():
    found = bound(3, cpus="0-3")
    assert [(rank["cpus"], rank["applied"], rank["threads"]) for rank in found] == [
        ([0, 1, 2, 3], False, 1)
    ] * 3


def test_a_cpuset_across_the_nodes_and_a_quota():
    cores = lscpu("CORE")
    parts = [cores[1], cores[2][:1]]
    found = bound(2, cpus=",".join(str(cpu) for part in parts for cpu in part), quota=2)
    assert [(rank["cpus"], rank["threads"]) for rank in found] == [(part, 1) for part in parts]
    assert [rank["page_nodes"] for rank in found] == [[0], [1]]


def test_a_hardware_thread_that_is_offline():
    switch = Path(f"/sys/devices/system/cpu/cpu{lscpu('CORE')[-1][-1]}/online")
    switch.write_text("0")
    try:
        assert (hwcfg.cpu().logical, hwcfg.cpu().physical) == (7, 4)
        assert [rank["cpus"] for rank in bound(2)] == lscpu("NODE")
    finally:
        switch.write_text("1")
        # A process may not get the CPU back by itself.
        os.sched_setaffinity(0, range(8))
