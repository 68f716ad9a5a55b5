"""Runs each case, prints a line for it, and exits with 1 if launch() was wrong in any."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from launcher_checks.slurm import cluster, free_port

_RECORDING = Path(__file__).parents[2] / "tests" / "gpus" / "launchers.json"
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo", "OMP_NUM_THREADS": "1"}
_HYDRA = "mpiexec.hydra -iface lo"
_OPEN_MPI = (
    "mpirun.openmpi --allow-run-as-root --oversubscribe "
    "--mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,vader"
)
_TORCHRUN = "{python} -m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
_SECONDS = 300


class Case(NamedTuple):
    """`commands` run side by side in shells. In them {rank} stands for the script's command."""

    name: str
    launcher: str | None
    commands: list[str]
    node_sizes: list[int]  # as the commands ask for them, with ranks numbered node by node
    unstated: tuple[str, ...] = ()  # the fields that may be None


def _mpich() -> Iterator[Case]:
    yield Case("mpiexec", "mpi", [f"{_HYDRA} -n 3 {{rank}} mpich"], [3])
    hosts = "-launcher fork -hosts 127.0.0.1:2,127.0.0.2:1 -n 3"
    yield Case("two hosts", "mpi", [f"{_HYDRA} {hosts} {{rank}} mpich"], [2, 1])
    yield Case(
        "-pmi-port", "mpi", [f"{_HYDRA} -pmi-port -n 2 {{rank}} mpich"], [2], ("world_size",)
    )


def _openmpi() -> Iterator[Case]:
    yield Case("mpirun", "mpi", [f"{_OPEN_MPI} -n 3 {{rank}} openmpi"], [3])


def _slurm() -> Iterator[Case]:
    for plugin in ("none", "pmi2"):
        command = f"srun --mpi={plugin} -N 2 -n 3 -m block {{rank}} slurm"
        yield Case(f"srun --mpi={plugin}", "slurm", [command], [2, 1])
    yield Case("srun --mpi=pmix", "slurm", ["srun --mpi=pmix -N 1 -n 2 {rank} slurm"], [2])
    batch = "sbatch --wait --output {log} --open-mode append -N 2 --ntasks-per-node 4 --wrap"
    yield Case("sbatch's shell", None, [f'{batch} "{{rank}} alone"'], [1])
    step = "srun -N 2 -n 2 --ntasks-per-node 1"
    yield Case("a smaller step", "slurm", [f'{batch} "{step} {{rank}} slurm"'], [1, 1])
    nested = f"{_TORCHRUN} --nnodes 2 --nproc-per-node 2 --node-rank $SLURM_NODEID {{script}} torch"
    yield Case("srun torchrun", "torchrun", [f"{step} sh -c '{nested}'"], [2, 2])
    hydra = f"{_HYDRA} -launcher slurm -ppn 2 -n 4 {{rank}} mpich"
    yield Case("mpiexec in sbatch", "mpi", [f'{batch} "{hydra}"'], [2, 2])


def _torchrun() -> Iterator[Case]:
    agents = [
        f"{_TORCHRUN} --nnodes 2 --node-rank {node} --nproc-per-node {size} {{script}} torch"
        for node, size in enumerate([2, 1])
    ]
    yield Case("two unequal nodes", "torchrun", agents, [2, 1])


def _lightning() -> Iterator[Case]:
    """With no GPU, nothing states the size of a node."""
    size = "local_world_size"
    yield Case("ddp", "lightning", ["{rank} lightning ddp 1"], [2], (size,))
    yield Case(
        "ddp_spawn", "lightning", ["{rank} lightning ddp_spawn 1"], [2], (size, "world_size")
    )
    meeting = "MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
    nodes = [f"{meeting} NODE_RANK={node} {{rank}} lightning ddp 2" for node in (0, 1)]
    yield Case("two nodes", "lightning", nodes, [2, 2], (size,))


def _accelerate() -> Iterator[Case]:
    command = "{python} -m accelerate.commands.launch --main_process_port {port}"
    command += " --multi_gpu --num_processes 2 {script} accelerate"
    yield Case("accelerate launch", "torchrun", [command], [2])


_PARTS = {p.__name__[1:]: p for p in (_mpich, _openmpi, _slurm, _torchrun, _lightning, _accelerate)}


def _run(case: Case, env: dict[str, str]) -> list[dict[str, Any]]:
    """What each rank saved, by the launcher's own rank."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("a") as log:
        python = shlex.quote(sys.executable)
        script = shlex.join([str(Path(__file__).with_name("rank.py")), folder])
        words = {"python": python, "script": script, "rank": f"{python} {script}"}
        words |= {"port": str(free_port()), "log": shlex.quote(log.name)}
        shells = [
            subprocess.Popen(
                ["sh", "-c", command.format(**words)],
                env=os.environ | _LOOPBACK | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for command in case.commands
        ]
        try:
            failed = any(shell.wait(_SECONDS) for shell in shells)
        finally:
            for shell in shells:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGTERM)
        if failed:
            raise RuntimeError(f"the launcher failed:\n{Path(log.name).read_text()[-3000:]}")
        ranks = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    return sorted(ranks, key=lambda rank: rank["answer"]["rank"])


def _faults(case: Case, ranks: list[dict[str, Any]]) -> Iterator[str]:
    sizes = [size for size in case.node_sizes for _ in range(size)]
    if [rank["answer"]["rank"] for rank in ranks] != list(range(len(sizes))):
        yield f"{len(ranks)} of {len(sizes)} ranks answered"
    for rank, size in zip(ranks, sizes, strict=False):
        asked = {"launcher": case.launcher, "world_size": len(sizes), "local_world_size": size}
        rank["answer"] = asked | rank["answer"]
        for field, right in rank["answer"].items():
            found = rank["launch"][field]
            if found != right and not (found is None and field in case.unstated):
                yield f"rank {rank['answer']['rank']}: {field} is {found}, not {right}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/launcher_check.sh")
    parser.add_argument("--record", action="store_true", help=f"update {_RECORDING.name}")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(_PARTS)} (default: all)")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(_PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    recording = json.loads(_RECORDING.read_text()) if _RECORDING.exists() else {}
    wrong = False
    for part in args.parts or _PARTS:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
            env = running.enter_context(cluster(Path(folder))) if part == "slurm" else {}
            for case in _PARTS[part]():
                name = f"{part}: {case.name}"
                try:
                    ranks = _run(case, env)
                    faults = list(_faults(case, ranks))
                except (RuntimeError, subprocess.TimeoutExpired) as error:
                    ranks, faults = [], [str(error)]
                print(f"{name}: {'; '.join(faults) or f'all {len(ranks)} agree'}", flush=True)
                wrong |= bool(faults)
                recording[name] = [
                    {
                        "variables": " ".join(f"{k}={v}" for k, v in rank["variables"].items()),
                        "answer": rank["answer"],
                    }
                    for rank in ranks
                ]
    if args.record and not wrong:
        _RECORDING.write_text(json.dumps(recording, indent=1) + "\n")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
