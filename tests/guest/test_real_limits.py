"""Limits that the kernel enforces, read live and from a capture, under cgroup v1 or v2."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import hwcfg
from hwcfg._machine.host import memory_limits
from support.guest import TOP, answers_in, has_version_2, new_group, node_bytes, run_in

pytestmark = pytest.mark.guest
MIB = 1 << 20
FACTS = """
    import json, hwcfg
    cpu, memory = hwcfg.cpu(), hwcfg.memory()
    sizes = memory.limit_bytes, memory.usable_bytes
    print(json.dumps([cpu.quota, cpu.affinity, cpu.usable, *sizes]))
"""
# Allocates some memory, then what hwcfg reports as available, plus a margin.
FILL = """
    import mmap, hwcfg
    held = mmap.mmap(-1, {held}, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    left = hwcfg.memory().usable_available_bytes
    rest = mmap.mmap(-1, left + {margin}, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
"""


def answer(group, program, **options):
    return answers_in(group, [program], **options)[0]


def statuses_around_what_is_left(group, *, held=64 * MIB, margin=8 * MIB, **options):
    programs = (FILL.format(held=held, margin=sign * margin) for sign in (-1, 1))
    return [run_in(group, [program], **options)[0].status for program in programs]


def as_container():
    """A command that hides all but its own group from the rest, as Docker and enroot do."""
    steps = [f"umount -R {TOP}", f"mount -t cgroup2 none {TOP}"]
    if not has_version_2():
        steps[1] = f"mount -t tmpfs none {TOP}"
        for name in ("memory", "cpu,cpuacct", "cpuset"):
            steps += [f"mkdir {TOP / name}", f"mount -t cgroup -o {name} none {TOP / name}"]
    return ["unshare", "--cgroup", "--mount", "sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]


@contextlib.contextmanager
def nested(*levels):
    with contextlib.ExitStack() as stack:
        group = None
        for limits in levels:
            group = stack.enter_context(new_group(group, **limits))
        yield group


def test_the_guest_has_the_version_that_was_asked_for():
    asked = f"cgroup_version={2 if has_version_2() else 1}"
    assert asked in Path("/proc/cmdline").read_text().split()


def test_a_group_without_limits():
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with new_group() as group:
        assert answer(group, FACTS) == [None, [*range(8)], 8, None, total]


TIGHT = {"memory": 200 * MIB, "quota": 2.5, "cpus": "1,4-6"}
LOOSE = {"memory": 400 * MIB, "quota": 6, "cpus": "1-7"}


@pytest.mark.parametrize(
    "levels",
    [[TIGHT], [TIGHT, {}, {}], [LOOSE, TIGHT], [TIGHT, {"memory": 400 * MIB}]],
    ids=["own", "grandparent's", "tighter than the parent's", "looser than the parent's"],
)
def test_the_tightest_limits_apply(levels):
    with nested(*levels) as group:
        assert answer(group, FACTS) == [2.5, [1, 4, 5, 6], 2, 200 * MIB, 200 * MIB]


def test_a_container_sees_its_own_limits():
    with nested(LOOSE, TIGHT) as group:
        found = answer(group, FACTS, through=as_container())
    assert found == [2.5, [1, 4, 5, 6], 2, 200 * MIB, 200 * MIB]


def test_a_quota_throttles_and_the_time_is_counted():
    program = """
        import time
        from hwcfg._machine.host import throttled_ns
        before, end = throttled_ns(), time.thread_time() + 0.2
        while time.thread_time() < end:
            pass
        print(throttled_ns() - before)
    """
    with nested({"quota": 0.3}, {}) as group:
        assert 0.05e9 < answer(group, program) < 5e9


def test_the_available_memory_can_be_allocated_and_no_more():
    with nested({"memory": 200 * MIB}, {}) as group:
        assert statuses_around_what_is_left(group) == [0, -signal.SIGKILL]


def test_memory_used_by_a_sibling_cgroup_is_not_available():
    held = Path("/dev/shm/held")
    with new_group(memory=300 * MIB) as parent, new_group(parent) as sibling:
        run_in(sibling, [f"open({str(held)!r}, 'wb').write(b'x' * {120 * MIB})"])
        with new_group(parent, memory=250 * MIB) as group:
            statuses = statuses_around_what_is_left(group)
        held.unlink()
    assert statuses == [0, -signal.SIGKILL]


@pytest.mark.skipif(not has_version_2(), reason="version 1 has no memory.high")
def test_a_process_that_outgrows_memory_high_crawls():
    """The kernel makes it sleep for up to two seconds at a time, as it takes more pages."""
    too_much = f"b'x' * {200 * MIB}"
    with nested({}) as parent, new_group(parent) as group:
        assert run_in(group, [too_much], timeout=40)[0].status == 0
        parent.file("memory.high").write_text(str(100 * MIB))
        with pytest.raises(subprocess.TimeoutExpired):
            run_in(group, [too_much], timeout=40)
        fits = FILL.format(held=MIB, margin=-8 * MIB)
        assert answer(group, FACTS)[3:] == [100 * MIB] * 2
        assert run_in(group, [fits], timeout=40)[0].status == 0


def test_a_cpuset_confines_memory_to_its_nodes():
    with nested({"nodes": "1"}, {}) as group:
        assert answer(group, FACTS)[3:] == [node_bytes(1)] * 2
        statuses = statuses_around_what_is_left(group, margin=node_bytes(1) // 10)
    assert statuses == [0, -signal.SIGKILL]


def test_slurms_limit_above_a_containers_group():
    """NVIDIA/enroot#169. cgroup v1 reports the hidden limit by itself."""
    task = {"SLURM_MEM_PER_NODE": 200, "SLURM_PROCID": 0, "SLURMD_NODENAME": "node"}
    options = {"through": as_container(), "env": task}
    with nested({"memory": 200 * MIB}, {}) as group:
        assert answer(group, FACTS, **options)[3:] == [200 * MIB] * 2
        assert statuses_around_what_is_left(group, **options) == [0, -signal.SIGKILL]


def test_the_loader_has_the_room_that_a_hidden_limit_leaves(tmp_path):
    from support.checkpoints import sparse

    fits, too_large = (sparse(tmp_path / f"{n}.safetensors", n * MIB) for n in (160, 280))
    program = f"""
        from hwcfg.device import load_weights
        load_weights({str(fits)!r}, "cpu")
        try:
            load_weights({str(too_large)!r}, "cpu")
        except MemoryError:
            print('"refused"')
    """
    task = {"SLURM_MEM_PER_CPU": 150, "SLURM_CPUS_ON_NODE": 2, "SLURM_PROCID": 0}
    with nested({"memory": 300 * MIB}, {}) as group:
        assert answer(group, program, through=as_container(), env=task) == "refused"


@pytest.mark.parametrize(
    ("levels", "contained", "limit"),
    [([TIGHT, {}], False, 200 * MIB), ([{"nodes": "1"}], False, None), ([{}, {}], True, 150 * MIB)],
    ids=["nested", "one node", "under Slurm in a container"],
)
def test_a_capture_gives_the_live_answers_outside_the_group(tmp_path, levels, contained, limit):
    capture = tmp_path / "machine.json"
    program = f"""
        import json, hwcfg
        from hwcfg._machine.host import memory_limits
        from hwcfg._report.capture import this_machine
        open({str(capture)!r}, "w").write(json.dumps(this_machine()))
        part = hwcfg.bind(apply=False, local_rank=1, local_world_size=2)
        cpu, memory = hwcfg.cpu().to_dict(), hwcfg.memory().to_dict()
        print(json.dumps([cpu, repr(part), repr(memory_limits()), memory]))
    """
    task = {"SLURM_MEM_PER_NODE": 150, "SLURMD_NODENAME": "node"}
    options = {"through": as_container(), "env": task} if contained else {}
    with nested(*levels) as group:
        cpu, part, limits, memory = answer(group, program, **options)
    assert memory["limit_bytes"] == (limit or node_bytes(1))
    assert json.loads(json.dumps(hwcfg.cpu(sysroot=capture).to_dict())) == cpu
    assert repr(hwcfg.bind(sysroot=capture, local_rank=1, local_world_size=2)) == part
    assert repr(memory_limits(capture)) == limits
    replayed = hwcfg.memory(sysroot=capture).to_dict()
    for moving in ("available_bytes", "usable_available_bytes"):
        assert replayed.pop(moving) == pytest.approx(memory.pop(moving), abs=32 * MIB)
    assert replayed == memory
