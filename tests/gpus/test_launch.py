"""launch() under each launcher's variables."""

import subprocess
import sys
import types

import pytest

import hwcfg
from hwcfg import _core
from hwcfg._machine.launcher import this_rank
from support import sim
from support.jobs import RECORDED, under, variables
from support.process import environment, evaluate

SRUN = "SLURM_STEP_ID=0 SLURM_PROCID=7 SLURM_LOCALID=3 SLURM_NTASKS=8 SLURM_NODEID=1"
MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1"
HYDRA = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"
PALS = "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_NODEID=1"
SAGEMAKER = 'SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2'
ALONE = (None, 0, 0, 1, 1)


def launch(text):
    return under(text, hwcfg.launch)


def numbers(here):
    return here.launcher, here.rank, here.local_rank, here.world_size, here.local_world_size


@pytest.mark.parametrize("case", RECORDED)
def test_recorded_variables_give_the_ranks_that_the_launcher_reported(case):
    """Lightning's nodes had two processes each, as they would with two GPUs."""
    unstated = {
        "mpich: -pmi-port": {"world_size"},
        "lightning: ddp_spawn": {"world_size", "local_world_size"},
    }
    assert RECORDED[case]
    for rank in RECORDED[case]:
        found = under(rank["variables"], this_rank, 2)
        expected = rank["answer"] | dict.fromkeys(unstated.get(case, ()))
        assert {field: getattr(found, field) for field in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ALONE),
        ("RANK= WORLD_SIZE= LOCAL_RANK=", ALONE),
        ("RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 LOCAL_WORLD_SIZE=8", ("torchrun", 9, 1, 16, 8)),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4(x2)", ("slurm", 7, 3, 8, 4)),
        (f"{SRUN} SLURM_TASKS_PER_NODE=2,6", ("slurm", 7, 3, 8, 6)),
        (f"{MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4 {SRUN}", ("mpi", 5, 1, 8, 4)),
        # srun torchrun
        (
            "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2 RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 "
            "LOCAL_WORLD_SIZE=8",
            ("torchrun", 9, 1, 16, 8),
        ),
        (f"{SRUN} SLURM_TASKS_PER_NODE=4(x2) RANK=7 WORLD_SIZE=8", ("torchrun", 7, 3, 8, 4)),
        # The shells of sbatch and salloc
        ("SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_TASKS_PER_NODE=8", ALONE),
        ("SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_STEP_ID=4294967290", ALONE),
        # "Not distributed"
        ("LOCAL_RANK=-1", ALONE),
        ("LOCAL_RANK=-1 RANK=-1 WORLD_SIZE=1", ("torchrun", 0, 0, 1, 1)),
        (f"LOCAL_RANK=-1 {HYDRA}", ("mpi", 5, 1, 8, 4)),
        ("LOCAL_RANK=0", ALONE),
        (f"LOCAL_RANK=0 {HYDRA}", ("mpi", 5, 1, 8, 4)),
        (f"LOCAL_RANK=0 {SRUN} MASTER_PORT=29500", ("slurm", 7, 3, 8, None)),
        ("PMIX_RANK=0 OMPI_MCA_ess=singleton", ALONE),
        # MPICH and Intel MPI (pmodels/mpich#4827), MVAPICH, Cray's PALS and PMI, and bare PMIx
        (f"{HYDRA} {SRUN}", ("mpi", 5, 1, 8, 4)),
        (f"{MPI.replace('OMPI', 'MV2')} MV2_COMM_WORLD_LOCAL_SIZE=4", ("mpi", 5, 1, 8, 4)),
        (f"{PALS} PALS_LOCAL_SIZE=4 PMIX_RANK=5", ("mpi", 5, 1, None, 4)),
        (f"{PALS} PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_SIZE=4", ("mpi", 5, 1, 8, 4)),
        (f"{PALS} PALS_LOCAL_SIZE=4 WORLD_SIZE=8", ("torchrun", 5, 1, 8, 4)),
        ("PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4", ("mpi", 5, 1, 8, 4)),
        ("PMI_RANK=5 PMI_SIZE=8", ("mpi", 5, None, 8, None)),
        ("PMIX_RANK=5", ("mpi", 5, None, None, None)),
        # DeepSpeed, Ray Train, and accelerate's debug_launcher
        ("RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 LOCAL_SIZE=8 CROSS_RANK=1", ("torchrun", 9, 1, 16, 8)),
        (
            "RANK=2 WORLD_SIZE=3 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 NODE_RANK=1",
            ("torchrun", 2, 0, 3, 1),
        ),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", ("torchrun", 1, 1, 2, None)),
        # SageMaker, with no distribution and with one
        (SAGEMAKER, ("sagemaker", 1, 0, 2, 1)),
        ('SM_HOSTS=["algo-1"] SM_CURRENT_HOST=algo-1', ALONE),
        (f"{SAGEMAKER} {MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", ("mpi", 5, 1, 8, 4)),
        # No size follows from a rank.
        ("WORLD_SIZE=16", ("torchrun", None, None, 16, None)),
        ("RANK=0", ("torchrun", 0, None, None, None)),
        (MPI, ("mpi", 5, 1, 8, None)),
        ("SLURM_STEP_ID=0 SLURM_PROCID=7 SLURM_LOCALID=3", ("slurm", 7, 3, None, None)),
    ],
)
def test_launchers(text, expected):
    assert numbers(launch(text)) == expected


@pytest.mark.parametrize(
    ("text", "gpus", "rank", "local_world_size"),
    [
        # Lightning-AI/pytorch-lightning#7073
        *((f"NODE_RANK={n // 2} LOCAL_RANK={n % 2}", 2, n, 2) for n in range(4)),
        ("NODE_RANK=0 LOCAL_RANK=1", 0, 1, None),
        *(("NODE_RANK=1 LOCAL_RANK=1", gpus, None, None) for gpus in (0, 1, 3, 4, 8)),
        (f"NODE_RANK=1 LOCAL_RANK=1 {SAGEMAKER}", 8, 3, 2),
        ("NODE_RANK=1 LOCAL_RANK=1 PMIX_RANK=1", 2, 3, 2),
        ("NODE_RANK=1 LOCAL_RANK=1 RANK=1", 2, 3, 2),  # the pod's RANK
        ("LOCAL_RANK=1", 4, 1, 4),
        ("LOCAL_RANK=1", 2, None, 2),
    ],
)
def test_lightning(text, gpus, rank, local_world_size):
    here = under(f"WORLD_SIZE=4 {text}", this_rank, gpus)
    assert (here.launcher, here.rank, here.world_size) == ("lightning", rank, 4)
    assert here.local_world_size == local_world_size


def test_lightnings_own_rank_beats_the_count_of_gpus(monkeypatch):
    """Four nodes of four GPUs, of which it was told to use two."""
    module = types.SimpleNamespace(rank_zero_only=types.SimpleNamespace(rank=3))
    monkeypatch.setitem(sys.modules, "lightning_utilities.core.rank_zero", module)
    here = under("WORLD_SIZE=8 NODE_RANK=1 LOCAL_RANK=1", this_rank, 4)
    assert (here.rank, here.local_world_size) == (3, None)


@pytest.mark.parametrize(
    ("exported", "expected"), [(0, ("slurm", 3)), (1, ("slurm", 3)), (2, ("torchrun", 2))]
)
def test_an_exported_local_rank_is_a_gpu_index_only_if_some_gpu_count_gives_it(exported, expected):
    """Local rank 3 takes GPU 3 % count, which can be 0, 1 or 3 but never 2."""
    job = f"{SRUN} RANK=7 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500"
    here = under(f"{job} LOCAL_RANK={exported}", this_rank)
    assert (here.launcher, here.local_rank) == expected


@pytest.mark.parametrize(
    ("text", "node"),
    [
        ("", 0),
        (SRUN, 1),
        (f"{SRUN} RANK=7 NODE_RANK=0", 1),  # exported before srun, so stale
        (HYDRA, None),
        (PALS, 1),
        ("RANK=3 WORLD_SIZE=4 CROSS_RANK=1", 1),
        ("RANK=3 WORLD_SIZE=4 GROUP_RANK=1", 1),
    ],
)
def test_the_nodes_number(text, node):
    assert under(text, this_rank).node == node


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *((f"WORLD_SIZE={bad}", "WORLD_SIZE") for bad in ("x", "0", "-1", "1.5", "9" * 5000)),
        ("RANK=one WORLD_SIZE=2", "RANK"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be less than WORLD_SIZE"),
        ("PMI_RANK=8 PMI_SIZE=8", "PMI_RANK=8 must be less than PMI_SIZE"),
        ("LOCAL_RANK=-2", "LOCAL_RANK"),
        ("NODE_RANK=1 LOCAL_RANK=3 WORLD_SIZE=4", "beyond WORLD_SIZE"),
        ("RANK=2", "WORLD_SIZE is not set"),
        (f"{SRUN} SLURM_TASKS_PER_NODE=4x2", "SLURM_TASKS_PER_NODE"),
    ],
    ids=lambda text: text[:30],
)
def test_the_error_names_a_malformed_variable(text, name):
    with pytest.raises(ValueError, match=name):
        launch(text)


@pytest.mark.parametrize(
    ("text", "needed"),
    [
        ("", ["share"]),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 GROUP_RANK=0", ["launcher", "share"]),
        (SRUN, ["launcher", "share"]),
    ],
)
def test_a_cold_start_imports_only_the_modules_that_it_needs(text, needed):
    code = """
        import sys
        hwcfg.launch(), hwcfg.bind(apply=False)
        assert "hwcfg._base" not in sys.modules
        from hwcfg import _core
        if not (_core.gpu_vendors() or _core.has_backend(sys.path, True)):
            assert "hwcfg._gpu" not in sys.modules
        result = sorted(name[15:] for name in sys.modules if name.startswith("hwcfg._machine."))
    """
    assert evaluate(code, env=variables(text)) == sorted(["rank", *needed])


@pytest.mark.parametrize("call", ["HardwareConfig(1, 1)", "detect_hardware()"])
def test_a_cold_start_without_an_accelerator_skips_the_gpu_package(call):
    if _core.gpu_vendors() or _core.has_backend(sys.path, False):
        pytest.skip("needs a machine with no accelerator")
    assert not evaluate(f"import sys; hwcfg.{call}; result = 'hwcfg._gpu' in sys.modules")


@pytest.mark.linux
@pytest.mark.parametrize(
    ("has_script", "pty", "size"), [(False, 5, 1), (True, 5, 2), (False, None, 2)]
)
def test_a_program_typed_into_the_shell_of_srun_pty_is_alone(has_script, pty, size):
    line = f"{sys.executable} -c 'import hwcfg; print(hwcfg.launch().world_size)'; exit"
    task = {"SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_NTASKS": 2, "SLURM_PTY_PORT": pty}
    shell = ["sh", "-c", line] if has_script else ["sh", "-s"]
    options = {"input": line, "text": True, "env": environment(task), "start_new_session": True}
    assert int(subprocess.check_output(shell, **options)) == size


def test_get_training_strategy_rejects_a_malformed_world_size(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "many")
    with pytest.raises(ValueError, match="WORLD_SIZE"):
        hwcfg.get_training_strategy(1)


@pytest.mark.parametrize(
    ("text", "device"),
    [
        (SRUN, "cuda:3"),
        (f"{SRUN} CUDA_VISIBLE_DEVICES=3", "cuda:0"),  # ACEsuit/mace#435
        ("RANK=0 WORLD_SIZE=4 LOCAL_RANK=0 CUDA_VISIBLE_DEVICES=4,5,6,7", "cuda:0"),
        (f"{SRUN} CUDA_VISIBLE_DEVICES=", "cpu"),
        (HYDRA, "cuda:1"),
        ("RANK=11 WORLD_SIZE=16", "cuda:3"),
        ("RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 ACCELERATE_TORCH_DEVICE=cuda:2", "cuda:2"),
    ],
)
def test_the_ranks_device(on, text, device):
    assert on([sim.H100] * 8, "result = hwcfg.launch().device", **variables(text)) == device


def test_a_gpu_that_torch_cannot_drive_is_never_handed_out(on):
    code = """
        import os, warnings
        result = []
        for rank in "012":
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="3")
            with warnings.catch_warnings(record=True) as said:
                result.append([hwcfg.launch().device, *(str(each.message) for each in said)])
    """
    cards, order = [sim.V100, sim.H100, sim.H100], {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    first, second, (device, warning) = on(cards, code, torch={"cuda": "13.0"}, **order)
    assert (first, second, device) == (["cuda:1"], ["cuda:2"], "cuda:1")
    assert warning.startswith("local rank 2 shares cuda:1") and "V100" in warning
