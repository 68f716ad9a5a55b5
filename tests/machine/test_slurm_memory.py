"""Slurm's grant of memory, where a container hides the cgroup that enforces it."""

import json
import os

import pytest

import hwcfg
from hwcfg import _core
from hwcfg._machine.host import memory_limits
from hwcfg._report.capture import record, this_machine
from support.roots import in_cgroup, write_files

pytestmark = pytest.mark.linux
MIB = 1 << 20
STEP = "system.slice/slurmstepd.scope/job_4749/step_0/user"


def enter(monkeypatch, variables):
    for name, value in (word.split("=") for word in variables.split()):
        monkeypatch.setenv(f"SLURM_{name}", value)


# The variables of Slurm 22.05, and the limit that it put on the step's cgroup.
@pytest.mark.parametrize(
    ("variables", "limit_mib"),
    [
        ("MEM_PER_NODE=2000 CPUS_ON_NODE=4 JOB_CPUS_PER_NODE=4", 2000),
        ("MEM_PER_CPU=300 CPUS_ON_NODE=6 JOB_CPUS_PER_NODE=6", 1800),
        ("MEM_PER_CPU=300 CPUS_ON_NODE=2 CPUS_PER_TASK=2 JOB_CPUS_PER_NODE=6", 600),
        ("MEM_PER_GPU=700 GPUS_ON_NODE=2 CPUS_ON_NODE=2", 1400),
        ("MEM_PER_GPU=700 GPUS_ON_NODE=1 CPUS_ON_NODE=2", 700),
        ("MEM_PER_CPU=300 CPUS_ON_NODE=4 JOB_CPUS_PER_NODE=2 THREADS_PER_CORE=1", 600),
        ("MEM_PER_CPU=300 CPUS_ON_NODE=2 MEM_PER_NODE=111", 600),  # the last is inherited
    ],
)
def test_the_grant_is_the_limit_that_slurm_sets(monkeypatch, variables, limit_mib):
    enter(monkeypatch, f"PROCID=0 {variables}")
    assert _core.slurm_grant() == limit_mib * MIB


def test_unequal_nodes(monkeypatch):
    enter(monkeypatch, "PROCID=9 MEM_PER_CPU=100 CPUS_ON_NODE=8 JOB_CPUS_PER_NODE=4(x2),8,2")
    assert _core.slurm_grant() == 800 * MIB


@pytest.mark.parametrize(
    "variables",
    [
        "JOB_ID=9 MEM_PER_NODE=1000 JOB_CPUS_PER_NODE=2",  # the shell of salloc
        "PROCID=0 MEM_PER_NODE=0",
        "PROCID=0 MEM_PER_NODE=0 MEM_PER_CPU=300 CPUS_ON_NODE=2",
        "PROCID=0 MEM_PER_NODE=1",
        "PROCID=0 MEM_PER_NODE=100 MEM_PER_GPU=700",
        *(f"PROCID=0 MEM_PER_NODE={odd}" for odd in ("", "-500", "lots", 2**44, 2**70)),
        f"PROCID=0 MEM_PER_CPU={2**40} CPUS_ON_NODE={2**40}",
    ],
)
def test_variables_that_imply_no_limit_are_ignored(monkeypatch, variables):
    before = hwcfg.memory().usable_bytes
    enter(monkeypatch, variables)
    assert (_core.slurm_grant(), hwcfg.memory().usable_bytes) == (None, before)


def test_a_capture_keeps_its_own_grant_whoever_replays_it(tmp_path, monkeypatch):
    outside, inside = tmp_path / "outside.json", tmp_path / "inside.json"
    before = hwcfg.memory().usable_bytes
    outside.write_text(json.dumps(this_machine()))
    monkeypatch.setenv("SLURMD_NODENAME", "node")
    enter(monkeypatch, "MEM_PER_NODE=400")
    memory = hwcfg.memory()
    assert memory.limit_bytes == memory.usable_bytes == memory_limits().shared_bytes == 400 * MIB
    assert memory.usable_available_bytes < 400 * MIB
    inside.write_text(json.dumps(this_machine()))
    enter(monkeypatch, "MEM_PER_NODE=100")
    assert hwcfg.memory(sysroot=inside).usable_bytes == 400 * MIB
    assert hwcfg.memory(sysroot=outside).usable_bytes == before


@pytest.mark.parametrize(
    ("group", "files_mib", "limit", "left"),
    [
        ("", {"memory.current": 1000}, 4000, 3000),  # NVIDIA/enroot#169
        ("", {"memory.max": 4000, "memory.current": 1500}, 4000, 2500),  # later enroot
        ("", {"memory.max": 500, "memory.current": 100}, 500, 400),
        # A pod that holds slurmd and other jobs, a service that does, and no group at all.
        ("", {"memory.max": 50000, "memory.current": 9000}, 4000, 3700),
        ("slurmd.service", {"slurmd.service/memory.current": 3900}, 4000, 3700),
        ("", {}, 4000, 3700),
        # The step's limit is visible. It allows more, or the variable is another job's.
        (f"{STEP}/task_0", {f"{STEP}/memory.max": 4400, f"{STEP}/memory.current": 400}, 4400, 4000),
        (f"{STEP}/task_0", {f"{STEP}/memory.max": 65536}, 65536, 60000),
        (f"{STEP}/task_0", {f"{STEP.removesuffix('/user')}/memory.current": 2500}, 4000, 1500),
    ],
)
def test_the_grant_combined_with_cgroup_limits(tmp_path, group, files_mib, limit, left):
    files = in_cgroup({name: mib * MIB for name, mib in files_mib.items()}, f"/{group}")
    files["proc/meminfo"] = f"MemTotal: {64 << 20} kB\nMemAvailable: {60000 << 10} kB"
    files["proc/self/status"] = f"RssAnon: {200 << 10} kB\nRssShmem: {100 << 10} kB"
    folder = write_files(tmp_path / "root", files | {"hwcfg/slurm_grant_bytes": 4000 * MIB})
    (capture := tmp_path / "capture.json").write_text(json.dumps(record(folder, {})))
    for sysroot in (folder, capture):
        memory = hwcfg.memory(sysroot=sysroot)
        assert (memory.usable_bytes, memory.usable_available_bytes) == (limit * MIB, left * MIB)
    assert _core.resident_available(os.fsencode(folder)) == left * MIB
    assert "4749" not in capture.read_text()
