"""launch() and torch_environ() under Flux and LSF's jsrun.

Flux's variables are those of flux-environment(7). jsrun's ranks, nodes and address are what
LSFEnvironment of Lightning 2.6 answers to the same variables and rank file.
"""

import json
import subprocess
import sys

import pytest

import hwcfg
from hwcfg._machine.launcher import this_rank
from support import sim
from support.jobs import under, variables
from support.process import environment


def flux(rank=5, local_rank=1, size=8, nodes=2):
    return (
        f"FLUX_TASK_RANK={rank} FLUX_TASK_LOCAL_ID={local_rank} FLUX_JOB_SIZE={size} "
        f"FLUX_JOB_NNODES={nodes} FLUX_JOB_ID=ƒAra6jq1zXq {INSTANCE}"
    )


def jsrun(rank=8, local_rank=2, size=12, local_size=6):
    numbers = {"RANK": rank, "LOCAL_RANK": local_rank, "SIZE": size, "LOCAL_SIZE": local_size}
    return " ".join(["LSB_JOBID=1234", *(f"JSM_NAMESPACE_{k}={v}" for k, v in numbers.items())])


def open_mpi(rank, local_rank, size, local_size):
    return jsrun(rank, local_rank, size, local_size).replace("JSM_NAMESPACE", "OMPI_COMM_WORLD")


INSTANCE = "FLUX_URI=local:///tmp/flux-0/local"
SRUN = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=2 SLURM_TASKS_PER_NODE=1(x2)"
TORCHRUN = "RANK=6 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 GROUP_RANK=1"
ALONE = (None, 0, 0, 1, 1, 0)


def numbers():
    here = this_rank()
    return tuple(here._asdict().values())[:6]


def environ(text):
    return under(text, lambda: hwcfg.launch().torch_environ())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (flux(), ("flux", 5, 1, 8, None, None)),
        (f"{flux()} PMI_RANK=5 PMI_SIZE=8", ("flux", 5, 1, 8, None, None)),
        (f"{flux()} PMIX_RANK=5 PALS_RANKID=5", ("flux", 5, 1, 8, None, None)),
        (flux(local_rank=2), ("flux", 5, 2, 8, None, None)),  # --taskmap=cyclic
        (f"{flux()} LOCAL_WORLD_SIZE=4", ("flux", 5, 1, 8, 4, None)),
        (flux(5, 5, 8, 1), ("flux", 5, 5, 8, 8, 0)),
        (flux(1, 0, 2, 2), ("flux", 1, 0, 2, 1, 1)),
        (f"{flux()} RANK=5 WORLD_SIZE=8", ("torchrun", 5, 1, 8, None, None)),
        (f"{flux(1, 0, 2, 2)} {TORCHRUN}", ("torchrun", 6, 2, 8, 4, 1)),
        (f"{flux()} {SRUN}", ("flux", 5, 1, 8, None, None)),
        (f"{flux(0, 0, 1, 1)} {SRUN}", ("flux", 0, 0, 1, 1, 0)),
        (f"{flux()} {jsrun(0, 0, 2, 1)}", ("flux", 5, 1, 8, None, None)),
        (f"{flux(0, 0, 1, 1)} {open_mpi(0, 0, 4, 4)}", ("mpi", 0, 0, 4, 4, 0)),
        (INSTANCE, ALONE),
        (f"{INSTANCE} MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1", ALONE),  # mpiexec flux start
        (jsrun(), ("jsrun", 8, 2, 12, 6, None)),
        (f"{jsrun()} PMIX_RANK=8", ("jsrun", 8, 2, 12, 6, None)),
        (f"{jsrun()} {open_mpi(8, 2, 12, 6)}", ("jsrun", 8, 2, 12, 6, None)),
        (f"{jsrun(0, 0, 1, 1)} {open_mpi(0, 0, 4, 4)}", ("mpi", 0, 0, 4, 4, 0)),
        (f"{jsrun(1, 0, 2, 1)} {TORCHRUN}", ("torchrun", 6, 2, 8, 4, 1)),
        ("LSB_JOBID=1234 LSB_DJOB_NUMPROC=85", ALONE),  # Lightning-AI/pytorch-lightning#12587
    ],
)
def test_ranks(text, expected):
    assert under(text, numbers) == expected


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (flux(rank=8), "FLUX_TASK_RANK=8 must be less than FLUX_JOB_SIZE"),
        (flux(nodes="x"), "FLUX_JOB_NNODES"),
        (f"{flux()} LOCAL_WORLD_SIZE=1", "LOCAL_WORLD_SIZE=1"),
        (f"{flux()} LOCAL_WORLD_SIZE=9", "LOCAL_WORLD_SIZE=9"),
        (jsrun(local_rank=6), "JSM_NAMESPACE_LOCAL_RANK=6"),
    ],
)
def test_the_error_names_a_malformed_variable(text, name):
    with pytest.raises(ValueError, match=name):
        under(text, hwcfg.launch)


@pytest.mark.linux
@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        (jsrun(0, 0, 2, 1), INSTANCE, ALONE),
        (f"PALS_RANKID=0 {INSTANCE}/system", INSTANCE, ALONE),
        ("PMIX_RANK=0", INSTANCE, ALONE),
        (SRUN, INSTANCE, ALONE),
        (open_mpi(0, 0, 2, 1), flux(0, 0, 1, 1), ("flux", 0, 0, 1, 1, 0)),
        (INSTANCE, open_mpi(0, 0, 2, 2), ("mpi", 0, 0, 2, 2, 0)),
        (flux(1, 0, 2, 2), open_mpi(5, 1, 8, 4), ("mpi", 5, 1, 8, 4, None)),
    ],
)
def test_the_inner_launcher_decides(outer, inner, expected):
    """Two shells simulate the launchers, and a third a wrapper script."""
    code = "from hwcfg._machine.launcher import this_rank as r; import json\n"
    code += "print(json.dumps([*r()._asdict().values()][:6]))"
    script = f"""env {inner} sh -c '"$PYTHON" -c "$CODE"; :'; :"""
    env = environment({"PYTHON": sys.executable, "CODE": code, **variables(outer)})
    assert tuple(json.loads(subprocess.check_output(["sh", "-c", script], env=env))) == expected


def test_the_device_follows_the_local_rank(on):
    """A task sees all of its node's GPUs, or with a mask of its own just one."""
    code = f"""
        import os
        result, start = [], dict(os.environ)
        for changes in {[variables(flux()), variables(jsrun())]}:
            for mask in ("0,1,2,3", "3"):
                os.environ.clear()
                os.environ.update(start | changes, CUDA_VISIBLE_DEVICES=mask)
                result.append(hwcfg.launch().device)
    """
    assert on([sim.H100] * 4, code) == ["cuda:1", "cuda:0", "cuda:2", "cuda:0"]


def test_flux_on_several_nodes_asks_for_the_missing_variables():
    with pytest.raises(RuntimeError, match=r"set LOCAL_WORLD_SIZE.*set MASTER_ADDR"):
        environ(flux())
    text = f"{flux()} LOCAL_WORLD_SIZE=4 MASTER_ADDR=head"
    found = environ(text)
    assert [*found.values()][:5] == ["5", "1", "8", "4", "head"]
    updated = " ".join([text, *map("=".join, found.items())])
    assert under(updated, hwcfg.launch) == under(text, hwcfg.launch)


@pytest.mark.parametrize(
    ("ranks", "other_job"),
    [
        ((flux(0, 0, 2, 1), flux(1, 1, 2, 1).replace("ƒ", "f")), "FLUX_JOB_ID=ƒAra6jq1zXr"),
        ((jsrun(0, 0, 2, 2), jsrun(1, 1, 2, 2)), "LSB_JOBID=1235"),
        ((jsrun(0, 0, 2, 2), jsrun(1, 1, 2, 2)), "PMIX_NAMESPACE=2"),
    ],
)
def test_a_jobs_ranks_have_one_port_and_another_job_has_another(ranks, other_job):
    first, second, other = map(environ, (*ranks, f"{ranks[0]} {other_job}"))
    assert first["MASTER_ADDR"] == "127.0.0.1"
    assert first["MASTER_PORT"] == second["MASTER_PORT"] != other["MASTER_PORT"]


@pytest.fixture(params=["LSB_DJOB_RANKFILE", "LSB_MCPU_HOSTS"])
def lsf(request, monkeypatch, tmp_path):
    def allocate(own_host, **hosts):
        monkeypatch.setattr("hwcfg._machine.slots._host_name", lambda: own_host)
        (tmp_path / "ranks").write_text("".join(f"{host}\n" * n for host, n in hosts.items()))
        listed = " ".join(f"{host} {n}" for host, n in hosts.items())
        in_file = request.param.endswith("FILE")
        monkeypatch.setenv(request.param, str(tmp_path / "ranks") if in_file else listed)

    return allocate


@pytest.mark.parametrize("launch_node", [{"batch1": 1}, {}])
@pytest.mark.parametrize(("rank", "host", "node"), [(0, "a01n01", 0), (8, "a01n02.ornl.gov", 1)])
def test_jsruns_ranks_meet_on_the_first_compute_node(lsf, launch_node, rank, host, node):
    lsf(host, **launch_node, a01n01=42, a01n02=42)
    text = jsrun(rank, rank % 6)
    assert (under(text, this_rank).node, environ(text)["MASTER_ADDR"]) == (node, "a01n01")


@pytest.mark.parametrize(
    ("rank", "host", "third"), [(8, "b", {"c": 42}), (0, "b", {}), (6, "a", {})]
)
def test_a_step_with_an_uncertain_first_host_asks_for_master_addr(lsf, rank, host, third):
    lsf(host, batch1=1, a=42, b=42, **third)
    with pytest.raises(RuntimeError, match="set MASTER_ADDR"):
        environ(jsrun(rank, rank % 6))
