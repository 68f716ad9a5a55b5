"""The one rule for a rank's share of the CPUs."""

import os
import subprocess
import sys

import pytest

import hwcfg
from hwcfg._facts import launcher, share, sources
from support.jobs import OPEN_MPI, SLURM, TORCHRUN, confined
from support.process import environment
from support.roots import write_files

COPIED_FROM_SLURM = SLURM | {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_RANK": 0}
LAUNCHERS = {"torchrun": TORCHRUN, "mpi": OPEN_MPI, "slurm": SLURM, "script": COPIED_FROM_SLURM}


@pytest.fixture
def allowance(tmp_path, monkeypatch):
    """The allowance of one of 8 ranks on a machine of 96 CPUs."""

    def read(variables, **limits):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        root = write_files(tmp_path, {"sys/devices/system/cpu/online": "0-95"} | confined(**limits))
        cpu = hwcfg.cpu(sysroot=root)
        return share.allowance(cpu, launcher.this_rank(), 8, None, sources(root, None)[0])

    return read


@pytest.mark.parametrize("name", LAUNCHERS)
@pytest.mark.parametrize(
    ("limits", "cpus", "pinned"),
    [
        ({}, 12, False),
        ({"affinity": "12-23"}, 12, True),
        ({"affinity": "0-3"}, 4, True),
        ({"affinity": "0-47"}, 12, True),
        ({"cpuset": "12-23"}, 1, False),
        ({"cpuset": "0-47"}, 6, False),
        ({"cpuset": "0-47", "affinity": "0-5"}, 6, True),
        ({"quota": 12}, 1, False),
        ({"quota": 20, "affinity": "12-23"}, 2, True),
        ({"quota": 0.5}, 1, False),
    ],
    ids=str,
)
def test_every_launcher_gives_the_same_share(allowance, name, limits, cpus, pinned):
    allowed = allowance(LAUNCHERS[name], **limits)
    assert (allowed.share(8), allowed.pinned) == (cpus, pinned)


def masks(width, count):
    return ",".join(hex((1 << width) - 1 << width * task) for task in range(count))


@pytest.mark.parametrize(
    ("variables", "limits", "cpus", "pinned"),
    [
        # No cgroups: all the tasks get the job's mask, or none.
        ({"CPUS_ON_NODE": 16}, {"affinity": "0-15"}, 2, False),
        ({"CPUS_PER_TASK": 4}, {}, 4, False),
        # A cpuset for each task.
        ({"CPUS_PER_TASK": 12, "CPUS_ON_NODE": 96}, {"cpuset": "0-11"}, 12, True),
        # The batch script's CPUS_PER_TASK, which srun does not take over.
        ({"CPUS_PER_TASK": 32, "CPUS_ON_NODE": 32}, {"cpuset": "0-31"}, 4, False),
        # A site that counts cores, where the masks count threads.
        ({"CPUS_ON_NODE": 48, "CPU_BIND_LIST": masks(48, 2)}, {"affinity": "0-47"}, 12, True),
    ],
)
def test_slurm_says_what_its_tasks_have(allowance, variables, limits, cpus, pinned):
    allowed = allowance(SLURM | {f"SLURM_{k}": v for k, v in variables.items()}, **limits)
    assert (allowed.share(8), allowed.pinned) == (cpus, pinned)


def test_torchrun_shares_what_slurm_granted_its_one_task(allowance):
    one_task = {"SLURM_NTASKS": 1, "SLURM_TASKS_PER_NODE": 1, "SLURM_CPUS_PER_TASK": 32}
    assert allowance(SLURM | one_task | TORCHRUN).share(8) == 4


def test_ranks_that_a_lone_process_starts_share_its_affinity(allowance):
    assert allowance({}, affinity="0-15").share(8) == 2


@pytest.mark.parametrize("text", ["", "x", "a:b:c:d:e:f:g", "a:0:1:2:2:3", ":" * 100])
def test_a_garbled_record_of_a_binding_is_ignored(monkeypatch, text):
    monkeypatch.setenv(share.BINDING_VARIABLE, text)
    assert share.cpu_share() == hwcfg.cpu().usable


RANK = """
from hwcfg import _facts
from hwcfg._facts import launcher, share
print(share.allowance(_facts.cpu(), launcher.this_rank(), 8, None).pinned)
"""
# Starts a rank as srun, mpirun and torchrun do: in a group of its own, here through a wrapper.
LAUNCHER = """
import os, subprocess, sys
first, *others = sorted(os.sched_getaffinity(0))
for own_cpus in ({first, *others}, {first}):
    os.sched_setaffinity(0, own_cpus)
    wrapper = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", sys.argv[1]]
    subprocess.run(wrapper, preexec_fn=lambda: (os.setpgrp(), os.sched_setaffinity(0, {first})))
"""


@pytest.mark.linux
@pytest.mark.parametrize("name", LAUNCHERS)
def test_an_affinity_that_the_launcher_has_too_is_not_a_ranks_own(name):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    command = [sys.executable, "-c", LAUNCHER, RANK]
    printed = subprocess.check_output(command, env=environment(LAUNCHERS[name]), text=True)
    assert printed.split() == ["True", "False"]
