"""The program that each launcher starts: `rank.py FOLDER REFERENCE [ARGUMENT...]`.

It saves the results of launch() and torch_environ(), the launcher's environment variables, and this
rank's numbers according to the launcher's own library. REFERENCE selects that library.
"""

import ctypes
import importlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import hwcfg

Answer = dict[str, int]
_JOB_VARIABLE = re.compile(
    r"(\w+_)?RANK|WORLD_SIZE|MASTER_\w+|TORCHELASTIC_USE\w+|LOCAL_\w+|MPI_LOCAL\w+"
    r"|PMIX?_(SIZE|ID|FD|PORT|NAMESPACE|SERVER_URI2)|OMPI_COMM_\w+|OMPI_MCA_ess|I_MPI_HYDRA_UUID"
    r"|SLURM_\w*(TASKS|NODES|NODE|PROCID|LOCALID|NODEID|STEP_?ID)|SLURMD_NODENAME"
    r"|SLURM_(JOB_ID|(JOB|STEP)_NODELIST|GTIDS|DISTRIBUTION|HET_SIZE)"
    r"|SLURM_JOB_NODELIST_\w+"
)


def save(answer: Answer, observed: dict[str, Any]) -> None:
    Path(sys.argv[1], f"{os.getpid()}.json").write_text(json.dumps(observed | {"answer": answer}))


def observe_hwcfg() -> dict[str, Any]:
    variables = {k: v for k, v in sorted(os.environ.items()) if _JOB_VARIABLE.fullmatch(k)}
    here = hwcfg.launch()
    observed = {"variables": variables, "launch": here.to_dict()}
    try:
        environ = here.torch_environ()
    except RuntimeError as error:
        return observed | {"refusal": str(error)}
    with mock.patch.dict(os.environ, environ):
        return observed | {"environ": environ, "launch afterwards": hwcfg.launch().to_dict()}


def alone() -> Answer:
    return {"rank": 0, "world_size": 1, "local_rank": 0, "local_world_size": 1}


def _mpi(library: ctypes.CDLL, world: object, no_info: object, shared: int) -> Answer:
    def query(function: str, communicator: object) -> int:
        number = ctypes.c_int()
        library[function](communicator, ctypes.byref(number))
        return number.value

    node = ctypes.c_void_p()
    library.MPI_Init(None, None)
    library.MPI_Comm_split_type(world, shared, 0, no_info, ctypes.byref(node))
    answer = {"rank": query("MPI_Comm_rank", world), "world_size": query("MPI_Comm_size", world)}
    answer["local_rank"] = query("MPI_Comm_rank", node)
    answer["local_world_size"] = query("MPI_Comm_size", node)
    library.MPI_Finalize()
    return answer


def mpich(path: str = "libmpich.so.12") -> Answer:
    """Asks MPICH. The numbers are mpi.h's MPI_COMM_WORLD, MPI_INFO_NULL, MPI_COMM_TYPE_SHARED."""
    return _mpi(ctypes.CDLL(path), 0x44000000, 0x1C000000, 1)


def openmpi(path: str = "libmpi.so.40") -> Answer:
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    world, no_info = (
        ctypes.byref(ctypes.c_char.in_dll(library, f"ompi_mpi_{name}"))
        for name in ("comm_world", "info_null")
    )
    return _mpi(library, world, no_info, 0)


def slurm(ranks_before: str = "0") -> Answer:
    """Asks the step's daemon, which numbers ranks within each part of a heterogeneous step."""
    part = f"SLURM_JOB_ID_PACK_GROUP_{int(ranks_before != '0')}"  # each part has its own job id
    step = f"{os.environ.get(part, os.environ['SLURM_JOB_ID'])}.{os.environ['SLURM_STEP_ID']}"
    command = ["scontrol", "listpids", step, os.environ["SLURMD_NODENAME"]]
    rows = map(str.split, subprocess.check_output(command, text=True).splitlines())
    *_, local_rank, rank = next(row for row in rows if row[0] == str(os.getpid()))
    return {"rank": int(ranks_before) + int(rank), "local_rank": int(local_rank)}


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
    save(answer, observe_hwcfg())
    fabric.barrier()


def main() -> None:
    if sys.argv[2] == "lightning":  # the script is its own launcher
        strategy, nodes = sys.argv[3], int(sys.argv[4])
        fabric = importlib.import_module("lightning.fabric").Fabric
        fabric(accelerator="cpu", strategy=strategy, devices=2, num_nodes=nodes).launch(
            _in_lightning
        )
        return
    # This comes first, because some of the libraries set variables of their own.
    observed = observe_hwcfg()
    references: dict[str, Callable[..., Answer]]
    references = {
        reference.__name__: reference
        for reference in (alone, mpich, openmpi, slurm, torch, accelerate)
    }
    save(references[sys.argv[2]](*sys.argv[3:]), observed)


if __name__ == "__main__":
    main()
