"""How many CPUs a rank may use under each launcher and scheduler."""

import os
import subprocess
import sys

import pytest

import hwcfg
from hwcfg._machine import grant, launcher, share
from hwcfg._machine.facts import sources
from support.jobs import OPEN_MPI, SLURM, TORCHRUN, confined, under, variables
from support.process import environment
from support.roots import write_files

COPIED_FROM_SLURM = SLURM | {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_RANK": 0}
LAUNCHERS = {"torchrun": TORCHRUN, "mpi": OPEN_MPI, "slurm": SLURM, "script": COPIED_FROM_SLURM}


@pytest.fixture
def allowance(tmp_path, monkeypatch):
    """The allowance of one of 8 ranks on a machine of 96 CPUs."""

    def read(stated, **limits):
        for name, value in stated.items():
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
    ("stated", "limits", "cpus", "pinned"),
    [
        # No cgroups: all the tasks get the job's mask, or none.
        ({"CPUS_ON_NODE": 16}, {"affinity": "0-15"}, 2, False),
        ({"CPUS_PER_TASK": 4}, {}, 4, False),
        # A cpuset for each task.
        ({"CPUS_PER_TASK": 12, "CPUS_ON_NODE": 96}, {"cpuset": "0-11"}, 12, True),
        # The batch script's CPUS_PER_TASK, which srun does not inherit.
        ({"CPUS_PER_TASK": 32, "CPUS_ON_NODE": 32}, {"cpuset": "0-31"}, 4, False),
        # A site that counts cores, where the masks count threads.
        ({"CPUS_ON_NODE": 48, "CPU_BIND_LIST": masks(48, 2)}, {"affinity": "0-47"}, 12, True),
    ],
)
def test_slurms_variables_give_the_pool_of_its_tasks(allowance, stated, limits, cpus, pinned):
    allowed = allowance(SLURM | {f"SLURM_{k}": v for k, v in stated.items()}, **limits)
    assert (allowed.share(8), allowed.pinned) == (cpus, pinned)


def test_torchrun_shares_what_slurm_granted_its_one_task(allowance):
    one_task = {"SLURM_NTASKS": 1, "SLURM_TASKS_PER_NODE": 1, "SLURM_CPUS_PER_TASK": 32}
    assert allowance(SLURM | one_task | TORCHRUN).share(8) == 4


PBS = "PBS_JOBID=7.server PBS_NODEFILE={file}"
GRID_ENGINE = "JOB_ID=4 PE_HOSTFILE={file}"
# The first two lines are from a job of Grid Engine 8.1.9, which had slots in two queues.
PE_HOSTFILE = """nodea.cluster 1 b.q@nodea.cluster UNDEFINED
nodea.cluster 2 a.q@nodea.cluster UNDEFINED
nodeb.cluster 13 a.q@nodeb.cluster UNDEFINED
"""


@pytest.mark.parametrize(
    ("text", "file", "limits", "cpus"),
    [
        (f"{PBS} NCPUS=8 OMP_NUM_THREADS=8", None, {}, 8),
        (f"{PBS} NCPUS=8", "nodea\nnodeb\n", {}, 8),
        (f"{PBS} NCPUS=8", "nodea\n" * 8, {}, 8),  # ncpus=8:mpiprocs=8
        (f"{PBS} NCPUS=1", "nodea\n" * 8, {}, 8),  # select=8:ncpus=1
        (f"{PBS} NCPUS=2", "nodea\n" * 4, {}, 8),  # ncpus=8:mpiprocs=4:ompthreads=2
        (f"{PBS} PBS_NUM_PPN=2", "nodeb\n" * 2 + "nodea\n" * 6, {}, 6),  # Torque
        (f"{PBS} PBS_NUM_PPN=4", None, {}, 4),
        ("JOB_ID=1 NSLOTS=1 NHOSTS=1", None, {}, 1),
        (f"{GRID_ENGINE} NSLOTS=8 NHOSTS=1", None, {}, 8),
        (f"{GRID_ENGINE} NSLOTS=16 NHOSTS=2", PE_HOSTFILE, {}, 3),
        (f"{GRID_ENGINE} NSLOTS=16 NHOSTS=2", None, {}, 8),
        (f"{GRID_ENGINE} NSLOTS=16 NHOSTS=2", "nodea many", {}, 8),
        ("LSB_JOBID=9 LSB_MCPU_HOSTS=nodeb|2|nodea|12|", None, {}, 12),
        ("LSB_JOBID=9 LSB_MCPU_HOSTS=nodea1|12|nodeb|4", None, {}, 4),  # in a container
        ("SLURM_JOB_ID=3 SLURM_PROCID=0 SLURM_CPUS_ON_NODE=8", None, {}, 8),  # sbatch's shell
        (f"{PBS} NCPUS=8", None, {"cpuset": "2-95"}, 8),
        (f"{PBS} NCPUS=8", None, {"affinity": "0-3"}, 4),
        (f"{PBS} NCPUS=8", None, {"quota": 2}, 2),
        # The job's cpuset or pinning is more exact: it has two threads per core or cores per slot.
        (f"{PBS} NCPUS=8", None, {"cpuset": "0-15"}, 16),
        ("LSB_JOBID=9 LSB_MCPU_HOSTS=nodea|1 LSB_BIND_CPU_LIST=0,1", None, {"affinity": "0-1"}, 2),
        # No scheduler grants anything.
        ("NCPUS=8 NSLOTS=8 PBS_NUM_PPN=8 LSB_MCPU_HOSTS=nodea|8", None, {}, 96),
        ("JOB_ID=build-17", None, {}, 96),
        (f"{PBS} NCPUS=many", "nodea", {}, 96),
        (f"{PBS} PBS_NUM_PPN=1 SLURM_JOB_ID=3", None, {}, 96),
    ],
)
def test_a_batch_job_is_limited_to_its_schedulers_grant(
    allowance, monkeypatch, tmp_path, text, file, limits, cpus
):
    monkeypatch.setattr("hwcfg._machine.slots._host_name", lambda: "nodea")
    if file:
        (tmp_path / "hosts").write_text(file)
    stated = variables(text.format(file=tmp_path / "hosts"))
    allowed = allowance({name: value.replace("|", " ") for name, value in stated.items()}, **limits)
    assert (allowed.share(1), allowed.share(4)) == (cpus, max(cpus // 4, 1))


@pytest.mark.parametrize("name", ["torchrun", "mpi"])
def test_a_nodes_ranks_divide_the_grant(allowance, name):
    assert allowance(LAUNCHERS[name] | {"PBS_JOBID": 7, "NCPUS": 16}).share(8) == 2


@pytest.mark.parametrize(
    ("cpuset", "cpus"), [(b"/pbs_jobs.service/jobid/7.server\n", 0), (b"/\n", 16), (b"/77\n", 16)]
)
def test_a_jobs_own_cpuset_wins_even_if_it_is_the_whole_node(monkeypatch, cpuset, cpus):
    """With ncpus=64:mpiprocs=4:ompthreads=16, NCPUS is only one rank's part."""
    monkeypatch.setattr("hwcfg._machine.ancestors.read_proc_file", lambda *_: cpuset)
    assert under("PBS_JOBID=7.server NCPUS=16", lambda: grant.cpus_on_this_node(live=True)) == cpus


def test_a_jsrun_tasks_cpuset_is_its_own(allowance):
    task = {f"JSM_NAMESPACE_{name}": 0 for name in ("RANK", "LOCAL_RANK")}
    task |= {f"JSM_NAMESPACE_{name}": 8 for name in ("SIZE", "LOCAL_SIZE")}
    allowed = allowance(task | {"LSB_JOBID": 9, "LSB_MCPU_HOSTS": "a 48"}, cpuset="0-11")
    assert (allowed.share(8), allowed.pinned) == (6, True)


def test_flux_tasks_share_the_cpus_without_a_local_world_size(allowance):
    task = variables("FLUX_TASK_RANK=5 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_SIZE=7 FLUX_JOB_NNODES=2")
    assert allowance(task).share(1) == 24


def test_ranks_that_a_lone_process_starts_share_its_affinity(allowance):
    assert allowance({}, affinity="0-15").share(8) == 2


@pytest.mark.parametrize("text", ["", "x", "a:b:c:d:e:f:g", "a:0:1:2:2:3", ":" * 100])
def test_a_malformed_saved_binding_is_ignored(monkeypatch, text):
    monkeypatch.setenv(share.BINDING_VARIABLE, text)
    assert share.cpu_share() == hwcfg.cpu().usable


RANK = """
from hwcfg._machine import facts
from hwcfg._machine import launcher
from hwcfg._machine import share
print(share.allowance(facts.cpu(), launcher.this_rank(), 8, None).pinned)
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
def test_an_affinity_inherited_from_the_launcher_does_not_count_as_pinning(name):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    command = [sys.executable, "-c", LAUNCHER, RANK]
    printed = subprocess.check_output(command, env=environment(LAUNCHERS[name]), text=True)
    assert printed.split() == ["True", "False"]
