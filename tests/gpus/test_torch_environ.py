"""Launch.torch_environ() under each launcher's variables."""

import os
import pickle
import subprocess
import sys

import pytest

import hwcfg
from hwcfg._machine.hostlist import each_host, first_host
from support import sim
from support.jobs import RECORDED, under, variables
from support.process import environment, evaluate

NUMBERS = ("rank", "local_rank", "world_size", "local_world_size")
SRUN = (
    "SLURM_JOB_ID=41 SLURM_STEP_ID=0 SLURM_PROCID=7 SLURM_LOCALID=3 SLURM_NODEID=1 "
    "SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_STEP_NODELIST=gpu[098-099]"
)
OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 "
    "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
)
TWO_NODES = "MASTER_ADDR=head OMPI_COMM_WORLD_SIZE=4"
HYDRA = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
# The recorded jobs that omit a value, and the variable that each lacks.
REFUSED = {
    "mpich: mpiexec": "MASTER_PORT",  # as its proxy is not there in a replay
    "mpich: two hosts and MASTER_ADDR": "MASTER_PORT",
    "mpich: two hosts": "MASTER_ADDR",
    "mpich: -pmi-port": "WORLD_SIZE",
    "slurm: mpiexec in sbatch": "MASTER_ADDR",
    "slurm: arbitrary": "MASTER_ADDR",
    "slurm: heterogeneous, out of order": "MASTER_ADDR",
    **{case: "LOCAL_WORLD_SIZE" for case in RECORDED if case.startswith("lightning")},
}


def environ(text):
    return under(text, lambda: hwcfg.launch().torch_environ())


def port(text):
    return int(environ(text)["MASTER_PORT"])


def pairs(found):
    return " ".join(f"{name}={value}" for name, value in found.items())


@pytest.mark.parametrize("case", [case for case in RECORDED if case not in REFUSED])
def test_a_real_launchers_ranks_meet_at_rank_0(case):
    ranks = RECORDED[case]
    first, answer = variables(ranks[0]["variables"]), ranks[0]["answer"]
    one_node = answer["world_size"] == answer["local_world_size"]
    head = first.get("MASTER_ADDR") or ("127.0.0.1" if one_node else first["SLURMD_NODENAME"])
    meeting = {"MASTER_ADDR": head, "MASTER_PORT": str(port(ranks[0]["variables"]))}
    for rank in ranks:
        text = rank["variables"]
        found = environ(text)
        assert found == {field.upper(): str(rank["answer"][field]) for field in NUMBERS} | meeting
        updated = f"{text} {pairs(found)}"
        assert under(updated, hwcfg.launch) == under(text, hwcfg.launch)
        assert environ(updated) == found


@pytest.mark.parametrize("case", REFUSED)
def test_a_value_that_a_real_launcher_omits_is_asked_for(case, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Lightning's size would follow from the GPUs
    for rank in RECORDED[case]:
        with pytest.raises(RuntimeError, match=rf"set [\w ]*\b{REFUSED[case]}"):
            environ(rank["variables"])


@pytest.mark.parametrize(
    ("hosts", "first"),
    [  # each is the first line of `scontrol show hostnames`, from Slurm 22.05
        *(("gpu[098-099]", "gpu098"), ("n[9-11]", "n9"), ("n[08-100]", "n08"), ("n[1-003]", "n1")),
        *(("n[5,1-2]", "n5"), ("a[1-2]b[3-4]c[5-6]", "a1b3c5"), ("a[1-2][3-4]", "a13")),
        *(("b,a", "b"), ("a b", "a"), (",a", "a"), ("[1-3]", "1"), ("10.0.0.[1-2]", "10.0.0.1")),
        *(("gpu-a,gpu-b[1-2]", "gpu-a"), ("n[7,9],m[1-2]", "n7"), ("n[a-c]", None), ("n[]", None)),
    ],
)
def test_the_first_host(hosts, first):
    assert first_host(hosts) == first


def test_every_host():
    assert [*each_host("gpu[098-100,7],r[1-2]n[08-09] b")] == [
        *("gpu098", "gpu099", "gpu100", "gpu7", "r1n08", "r1n09", "r2n08", "r2n09", "b")
    ]


@pytest.mark.parametrize("kind", ["HET", "PACK"])
@pytest.mark.parametrize(("step", "head"), [("n[1-3]", "n2"), ("n[1,3]", "n1")])
def test_a_heterogeneous_job_meets_in_the_steps_first_component(kind, step, head):
    """This rank is on the third host, which cannot see where rank 0 is."""
    groups = f"SLURM_JOB_NODELIST_{kind}_GROUP_0=n2 SLURM_JOB_NODELIST_{kind}_GROUP_1=n[1,3]"
    text = f"{SRUN} {groups} SLURM_STEP_NODELIST={step} SLURMD_NODENAME=n3 SLURM_GTIDS=4,5,6,7"
    assert environ(text)["MASTER_ADDR"] == head


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (f"{SRUN} SLURM_JOB_NODELIST=gpu[090-099]", "gpu098"),
        (f"{SRUN} RANK=7 WORLD_SIZE=8", "gpu098"),
        (f"{SRUN} MASTER_ADDR= RANK=-1 LOCAL_RANK=-1", "gpu098"),
        (f"{SRUN} MASTER_ADDR=head SLURM_DISTRIBUTION=arbitrary", "head"),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=8 SLURM_NODEID=0", "127.0.0.1"),
        ('SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2', "algo-1"),
        ("", "127.0.0.1"),
    ],
)
def test_master_addr(text, address):
    assert environ(text)["MASTER_ADDR"] == address


def test_variables_that_are_set_win_and_nothing_is_changed():
    text = "RANK=9 LOCAL_RANK=1 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=1234"
    assert environ(f"{SRUN} {text}") == variables(text)
    assert port(f"{SRUN} MASTER_PORT=1234") == 1234
    before = dict(os.environ)
    hwcfg.launch().torch_environ()
    assert os.environ == before


def test_neighbouring_jobs_and_steps_have_ports_of_their_own():
    near = [(job, step) for job in (0, 1, 2, 117, 118) for step in (0, 1, 2, 117, 118)]
    far = [(job, 0) for job in (1000, 4096, 10000, 65536, 60_000_000)]
    ports = {port(f"{SRUN} SLURM_JOB_ID={41 + j} SLURM_STEP_ID={s}") for j, s in near + far}
    assert len(ports) == len(near + far)
    assert min(ports) >= 1024 and max(ports) < 29400  # torchrun's, and below the kernel's own


@pytest.mark.parametrize(
    ("text", "jobs"),
    [
        (f"{OPEN_MPI} PMIX_SERVER_URI2=7.0;tcp4://127.0.0.1:{{}}", (32769, 32771, 46965, 60999)),
        (f"{OPEN_MPI} PMIX_SERVER_URI2=7.0;tcp4://127.0.0.1:35695 PMIX_NAMESPACE=dvm@{{}}", "12"),
        (f"{OPEN_MPI} {TWO_NODES} PMIX_NAMESPACE=prterun-head-{{}}@1", (8523, 8524)),
        (f"{OPEN_MPI.replace('OMPI', 'MV2')} MPIRUN_ID={{}}", (8523, 8524)),
        (f"{HYDRA} I_MPI_HYDRA_UUID=9{{}}260000-bce8", "12"),
        ("PALS_RANKID=1 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMI_SIZE=2 PALS_APID={}", "ab"),
    ],
)
def test_two_mpiruns_in_one_step_have_ports_of_their_own(text, jobs):
    step = "SLURM_JOB_ID=41" if "PALS" in text else SRUN
    assert len({port(f"{step} {text.format(job)}") for job in jobs}) == len(jobs)


def test_open_mpis_nodes_agree_although_each_has_its_own_server():
    text = f"{OPEN_MPI} {TWO_NODES} PMIX_NAMESPACE=7 PMIX_SERVER_URI2=7.0;tcp4://127.0.0.1:"
    assert port(f"{text}35695") == port(f"{text}49939")


def ports_under(parent_arguments, text):
    """Two ranks of a stand-in launcher. A wrapper script stands between it and the second."""
    code = "import hwcfg; print(hwcfg.launch().torch_environ()['MASTER_PORT'])"
    script = f'env {text} "$PYTHON" -c "$CODE"; env {text} sh -c \'"$PYTHON" -c "$CODE"; :\'; :'
    env = environment({"PYTHON": sys.executable, "CODE": code})
    command = ["sh", "-c", script, *parent_arguments]
    first, second = subprocess.check_output(command, env=env, text=True).split()
    assert first == second
    return first


@pytest.mark.linux
def test_mpichs_port_follows_from_its_proxys_command_line():
    proxy = "/usr/bin/hydra_pmi_proxy --control-port 127.0.0.1:{} --rmk user --proxy-id {}"
    head, other_node, other_job = (
        ports_under(proxy.format(*numbers).split(), f"{HYDRA} PMI_FD=6")
        for numbers in ((39307, 0), (39307, 1), (39309, 0))
    )
    assert head == other_node != other_job


@pytest.mark.linux
def test_a_launcher_without_a_job_id_is_identified_by_its_pid():
    assert ports_under([], OPEN_MPI) != ports_under([], OPEN_MPI)


@pytest.mark.parametrize(
    "text", ["", "SLURM_JOB_ID=4 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1"]
)
def test_a_lone_process_has_its_own_port_and_loads_the_rule_on_first_use(text):
    code = """
        import sys
        here = hwcfg.launch()
        loaded = "hwcfg._machine.rendezvous" in sys.modules
        result = [loaded, here.torch_environ()["MASTER_PORT"]]
    """
    loaded, other = evaluate(code, env=variables(text))
    assert not loaded and int(other) != port(text)


def test_equal_pids_in_two_containers_give_different_ports(monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: 7)
    ports = set()
    for namespace in (b"pid:[4026531836]", b"pid:[4026532201]"):
        monkeypatch.setattr("hwcfg._core.read_link", lambda *_, link=namespace: link)
        ports.add(port(""))
    assert len(ports) == 2


def test_a_lone_process_on_windows_does_not_make_accelerate_start_nccl(monkeypatch):
    here = hwcfg.launch()
    monkeypatch.setattr("hwcfg._machine.rendezvous.sys", type("sys", (), {"platform": "win32"}))
    found = here.torch_environ()
    assert found["LOCAL_RANK"] == "-1" and under(pairs(found), hwcfg.launch) == here


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        (f"{SRUN} SLURM_STEP_NODELIST= SLURM_JOB_NODELIST=a,b", RuntimeError, "set MASTER_ADDR"),
        (f"{SRUN} RANK=15 WORLD_SIZE=16", RuntimeError, "set MASTER_ADDR"),  # not srun's numbers
        (
            "PMIX_RANK=5",
            RuntimeError,
            "LOCAL_RANK and WORLD_SIZE and LOCAL_WORLD_SIZE.*MASTER_ADDR",
        ),
        ("WORLD_SIZE=2", RuntimeError, "set RANK"),
        (f"{SRUN} SLURM_DISTRIBUTION=arbitrary", RuntimeError, "arbitrary.*set MASTER_ADDR"),
        ("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", RuntimeError, "set MASTER_PORT"),
        (f"{SRUN} SLURM_STEP_NODELIST=gpu[098", ValueError, "SLURM_STEP_NODELIST"),
        (f"{SRUN} SLURM_GTIDS=4-7", ValueError, "SLURM_GTIDS"),
        (f"{SRUN} SLURM_JOB_ID=x", ValueError, "SLURM_JOB_ID"),
        *((f"MASTER_PORT={bad}", ValueError, "MASTER_PORT") for bad in ("http", "65536")),
    ],
)
def test_the_error_names_the_variable(text, error, words):
    with pytest.raises(error, match=words):
        environ(text)


def test_an_unpickled_launch_answers_only_for_the_rank_that_it_describes():
    here = pickle.loads(pickle.dumps(under(SRUN, hwcfg.launch)))
    assert under(SRUN, here.torch_environ) == environ(SRUN)
    with pytest.raises(RuntimeError, match="rank=7, but this process has 0"):
        here.torch_environ()


ON_GPUS = """
    import os
    result, start = [], dict(os.environ)
    for changes in {}:
        os.environ.clear()
        os.environ.update(start | changes)
        here = hwcfg.launch()
        try:
            os.environ.update(here.torch_environ())
            result.append([here.device, os.environ["LOCAL_RANK"], hwcfg.launch() == here])
        except RuntimeError as error:
            result.append(str(error))
"""


def test_local_rank_names_the_ranks_gpu(on):
    """accelerate gives it to DistributedDataParallel and to barrier() as the device."""
    masks = [{"CUDA_VISIBLE_DEVICES": mask} for mask in ("0,1,2,3", "3", "2,3")]
    code = ON_GPUS.format([*masks, masks[1] | {"LOCAL_RANK": "0"}, {"LOCAL_RANK": "0"}])
    *found, leftover = on([sim.H100] * 4, code, **variables(SRUN))
    assert found == [[f"cuda:{n}", n, True] for n in "3010"]
    assert "unset LOCAL_RANK" in leftover


def test_no_rank_is_sent_to_a_gpu_that_torch_cannot_drive(on):
    code = ON_GPUS.format([{}, {"CUDA_VISIBLE_DEVICES": "1"}])
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    refusal, hidden = on([sim.V100, sim.H100], code, torch={"cuda": "13.0"}, **order)
    assert "V100" in refusal and "CUDA_VISIBLE_DEVICES" in refusal
    assert hidden == ["cuda:0", "0", True]
