"""What each launcher starts: `rank.py FOLDER JUDGE [ARGUMENT...]`.

It saves launch(), the launcher's variables, and what the launcher's own library says of this rank.
"""

import ctypes
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import hwcfg

Answer = dict[str, int]
_JOB_VARIABLE = re.compile(
    r"(\w+_)?RANK|WORLD_SIZE|MASTER_PORT|TORCHELASTIC_USE\w+|LOCAL_\w+|MPI_LOCAL\w+"
    r"|PMIX?_(SIZE|ID)|OMPI_COMM\w+|OMPI_MCA_ess|SLURM_\w*(TASKS|NODES|NODE|PROCID|LOCALID|NODEID|STEP_?ID)"
)


def save(answer: Answer, variables: dict[str, str], found: hwcfg.Launch) -> None:
    saved = {"variables": variables, "answer": answer, "launch": found.to_dict()}
    Path(sys.argv[1], f"{os.getpid()}.json").write_text(json.dumps(saved))


def look() -> tuple[dict[str, str], hwcfg.Launch]:
    return {
        k: v for k, v in sorted(os.environ.items()) if _JOB_VARIABLE.fullmatch(k)
    }, hwcfg.launch()


def alone() -> Answer:
    return {"rank": 0, "world_size": 1, "local_rank": 0, "local_world_size": 1}


def _mpi(library: ctypes.CDLL, world: object, no_info: object, shared: int) -> Answer:
    def ask(function: str, communicator: object) -> int:
        number = ctypes.c_int()
        library[function](communicator, ctypes.byref(number))
        return number.value

    node = ctypes.c_void_p()
    library.MPI_Init(None, None)
    library.MPI_Comm_split_type(world, shared, 0, no_info, ctypes.byref(node))
    answer = {"rank": ask("MPI_Comm_rank", world), "world_size": ask("MPI_Comm_size", world)}
    answer["local_rank"] = ask("MPI_Comm_rank", node)
    answer["local_world_size"] = ask("MPI_Comm_size", node)
    library.MPI_Finalize()
    return answer


def mpich() -> Answer:
    """The numbers are MPI_COMM_WORLD, MPI_INFO_NULL and MPI_COMM_TYPE_SHARED in its mpi.h."""
    return _mpi(ctypes.CDLL("libmpich.so.12"), 0x44000000, 0x1C000000, 1)


def openmpi() -> Answer:
    library = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    world, no_info = (
        ctypes.byref(ctypes.c_char.in_dll(library, f"ompi_mpi_{name}"))
        for name in ("comm_world", "info_null")
    )
    return _mpi(library, world, no_info, 0)


def slurm() -> Answer:
    """The step's daemon knows each process's numbers."""
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    command = ["scontrol", "listpids", step, os.environ["SLURMD_NODENAME"]]
    rows = map(str.split, subprocess.check_output(command, text=True).splitlines())
    *_, local_rank, rank = next(row for row in rows if row[0] == str(os.getpid()))
    return {"rank": int(rank), "local_rank": int(local_rank)}


def torch() -> Answer:
    distributed = importlib.import_module("torch.distributed")
    distributed.init_process_group("gloo")
    answer = {"rank": distributed.get_rank(), "world_size": distributed.get_world_size()}
    answer["local_rank"] = distributed.get_node_local_rank()
    distributed.destroy_process_group()
    return answer


def accelerate() -> Answer:
    state = importlib.import_module("accelerate").PartialState(cpu=True)
    answer = {"rank": state.process_index, "world_size": state.num_processes}
    state.destroy_process_group()
    return answer | {"local_rank": state.local_process_index}


def _in_lightning(fabric: Any) -> None:
    answer = {"rank": fabric.global_rank, "world_size": fabric.world_size}
    answer |= {"local_rank": fabric.local_rank, "local_world_size": fabric.strategy.num_processes}
    save(answer, *look())
    fabric.barrier()


def main() -> None:
    if sys.argv[2] == "lightning":  # the script is its own launcher
        strategy, nodes = sys.argv[3], int(sys.argv[4])
        fabric = importlib.import_module("lightning.fabric").Fabric
        fabric(accelerator="cpu", strategy=strategy, devices=2, num_nodes=nodes).launch(
            _in_lightning
        )
        return
    seen = look()  # first, as some of the libraries set variables of their own
    judges = {judge.__name__: judge for judge in (alone, mpich, openmpi, slurm, torch, accelerate)}
    save(judges[sys.argv[2]](), *seen)


if __name__ == "__main__":
    main()
