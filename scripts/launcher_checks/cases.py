"""The jobs that each launcher is asked to start."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from launcher_checks.slurm import NODES

_HYDRA = "mpiexec.hydra -iface lo"
_OPEN_MPI_OPTIONS = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1"
_OPEN_MPI = f"mpirun.openmpi {_OPEN_MPI_OPTIONS} --mca oob_tcp_if_include lo --mca btl self,vader"
_TORCHRUN = "{python} -m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
_TWO_HOSTS = "-launcher fork -hosts 127.0.0.1:2,127.0.0.2:1 -n 3"
_MASTER_ADDR = "MASTER_ADDR=127.0.0.1"


class Ranks(NamedTuple):
    """One job, whose ranks report their numbers. In a command, {rank} runs rank.py."""

    name: str
    launcher: str | None
    commands: list[str]  # shell commands that run at the same time
    node_sizes: list[int]  # the ranks requested on each node; ranks are numbered node by node
    unstated: tuple[str, ...] = ()  # the fields of launch() that may be None
    refusal: str | None = None  # the missing variable that torch_environ()'s error must name


class Training(NamedTuple):
    """Jobs that run the manual's recipe at the same time. {train} runs training.py."""

    name: str
    commands: list[str]  # one for each job
    ranks: int = 2  # in each job
    update: bool = True  # whether the recipe keeps its call of torch_environ()


Case = Ranks | Training


def _training_cases(name: str, command: str) -> Iterator[Case]:
    yield Training(f"Trainer, {name}", [f"{command} {{train}}"])
    yield Training(f"Trainer, {name}, no update", [f"{command} {{train}}"], update=False)


def _two_concurrent_jobs(command: str) -> Case:
    return Training("Trainer, two jobs at once", [f"{command} {{train}}"] * 2)


def alone() -> Iterator[Case]:
    yield Training("Trainer, two at once", ["{train}"] * 2, ranks=1)


def _hydra(mpiexec: str, reference: str) -> Iterator[Case]:
    yield Ranks("mpiexec", "mpi", [f"{mpiexec} -n 3 {{rank}} {reference}"], [3])
    two_hosts = f"{mpiexec} {_TWO_HOSTS} {{rank}} {reference}"
    yield Ranks("two hosts", "mpi", [two_hosts], [2, 1], refusal="MASTER_ADDR")
    yield Ranks("two hosts and MASTER_ADDR", "mpi", [f"{_MASTER_ADDR} {two_hosts}"], [2, 1])
    yield from _training_cases("one node", f"{mpiexec} -n 2")
    yield _two_concurrent_jobs(f"{mpiexec} -n 2")


def mpich() -> Iterator[Case]:
    yield from _hydra(_HYDRA, "mpich")
    command = f"{_HYDRA} -pmi-port -n 2 {{rank}} mpich"
    yield Ranks("-pmi-port", "mpi", [command], [2], ("world_size",), "WORLD_SIZE")
    hosts = "-launcher fork -hosts 127.0.0.1,127.0.0.2 -n 2"
    yield Training("Trainer, two hosts", [f"{_MASTER_ADDR} {_HYDRA} {hosts} {{train}}"])


def intelmpi(prefix: Path) -> Iterator[Case]:
    root = shlex.quote(str(prefix))
    settings = f"PATH={root}/bin:$PATH I_MPI_ROOT={root} I_MPI_FABRICS=shm I_MPI_PIN=0"
    mpiexec = f"{settings} mpiexec.hydra -iface lo -hosts localhost"
    yield Ranks("mpiexec", "mpi", [f"{mpiexec} -n 3 {{rank}} mpich {root}/lib/libmpi.so.12"], [3])
    yield _two_concurrent_jobs(f"{mpiexec} -n 2")


def _open_mpi(mpirun: str, reference: str) -> Iterator[Case]:
    yield Ranks("mpirun", "mpi", [f"{mpirun} -n 3 {{rank}} {reference}"], [3])
    yield from _training_cases("one node", f"{mpirun} -n 2")
    yield _two_concurrent_jobs(f"{mpirun} -n 2")


def openmpi() -> Iterator[Case]:
    return _open_mpi(_OPEN_MPI, "openmpi")


def openmpi5(prefix: Path) -> Iterator[Case]:
    root = shlex.quote(str(prefix))
    options = f"{_OPEN_MPI_OPTIONS} --prtemca oob_tcp_if_include lo --mca btl self,sm"
    return _open_mpi(f"{root}/bin/mpirun {options}", f"openmpi {root}/lib/libmpi.so.40")


def slurm() -> Iterator[Case]:
    first, second = NODES
    for plugin in ("none", "pmi2"):
        command = f"srun --mpi={plugin} -N 2 -n 3 -m block {{rank}} slurm"
        yield Ranks(f"srun --mpi={plugin}", "slurm", [command], [2, 1])
    yield Ranks("srun --mpi=pmix", "slurm", ["srun --mpi=pmix -N 1 -n 2 {rank} slurm"], [2])
    batch = "sbatch --wait --output {log} --open-mode append -N 2 --ntasks-per-node 4 --wrap"
    yield Ranks("sbatch's shell", None, [f'{batch} "{{rank}} alone"'], [1])
    step = "srun -N 2 -n 2 --ntasks-per-node 1"
    yield Ranks("a smaller step", "slurm", [f'{batch} "{step} {{rank}} slurm"'], [1, 1])
    nested = f"{_TORCHRUN} --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_NODEID {{script}} torch"
    yield Ranks("srun torchrun", "torchrun", [f"{step} sh -c '{nested}'"], [2, 2])
    hydra = f"{_HYDRA} -launcher slurm -ppn 2 -n 4 {{rank}} mpich"
    yield Ranks("mpiexec in sbatch", "mpi", [f'{batch} "{hydra}"'], [2, 2], refusal="MASTER_ADDR")

    command = f"srun -n 3 -m arbitrary -w {second},{first},{first} {{rank}} slurm"
    yield Ranks("arbitrary", "slurm", [command], [1, 2], refusal="MASTER_ADDR")
    parts = "salloc -N 2 -n 8 srun -N 1 -n 1 -w {} {{rank}} slurm"
    parts += " : -N 1 -n 2 -w {} {{rank}} slurm 1"
    yield Ranks("heterogeneous", "slurm", [parts.format(first, second)], [1, 2])
    command = parts.format(second, first)
    yield Ranks("heterogeneous, out of order", "slurm", [command], [1, 2], refusal="MASTER_ADDR")
    job = command.removeprefix("salloc -N 2 -n 8 ")
    yield Ranks("a heterogeneous job, out of order", "slurm", [job], [1, 2])

    one_node = f"srun -N 1 -n 2 -w {first}"
    yield from _training_cases("one node", one_node)
    yield from _training_cases("two nodes", "srun -N 2 -n 2")
    yield _two_concurrent_jobs(one_node)


def torchrun() -> Iterator[Case]:
    agents = [
        f"{_TORCHRUN} --nnodes 2 --node-rank {node} --nproc-per-node {size} {{script}} torch"
        for node, size in enumerate([2, 1])
    ]
    yield Ranks("two unequal nodes", "torchrun", agents, [2, 1])
    yield Training("Trainer", [f"{_TORCHRUN} --nproc-per-node 2 --no-python {{train}}"])


def lightning() -> Iterator[Case]:
    """Yields Lightning's cases. Without a GPU, nothing reveals the local world size."""
    size, variable = "local_world_size", "LOCAL_WORLD_SIZE"
    yield Ranks("ddp", "lightning", ["{rank} lightning ddp 1"], [2], (size,), variable)
    spawn = ["{rank} lightning ddp_spawn 1"]
    yield Ranks("ddp_spawn", "lightning", spawn, [2], (size, "world_size"), variable)
    rendezvous = f"{_MASTER_ADDR} MASTER_PORT={{port}}"
    nodes = [f"{rendezvous} NODE_RANK={node} {{rank}} lightning ddp 2" for node in (0, 1)]
    yield Ranks("two nodes", "lightning", nodes, [2, 2], (size,), variable)


def accelerate() -> Iterator[Case]:
    command = "{python} -m accelerate.commands.launch --main_process_port {port}"
    command += " --multi_gpu --num_processes 2 {script} accelerate"
    yield Ranks("accelerate launch", "torchrun", [command], [2])
