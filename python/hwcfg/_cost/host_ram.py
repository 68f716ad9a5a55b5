"""The host RAM that a job on GPUs takes while Trainer loads the model and saves a checkpoint."""

from typing import Literal, NamedTuple

from hwcfg._cost.headroom import FIXED_HEADROOM
from hwcfg._cost.library_versions import InstalledVersions
from hwcfg._cost.step import TrainingStep
from hwcfg._cost.workload import is_mixed, weight_dtype_name
from hwcfg._model.description import FLOAT32

# From this release of accelerate on, only the first rank makes FSDP's float32 weights.
ONE_RANK_UPCASTS = (1, 16)
_LARGEST_SAVED_FILE = 50 * 10**9  # save_pretrained brings one file's tensors to the host at a time.


class HostRam(NamedTuple):
    node_bytes: int  # for all of a node's ranks together
    rank_bytes: int  # for the rank that takes the most
    moment: Literal["loading", "upcasting", "saving"] = "loading"  # when the node needs the most


def host_ram(step: TrainingStep, local_ranks: int, versions: InstalledVersions) -> HostRam:
    """Returns the peak of the tensors, plus a fixed amount for each rank's own process."""
    loading, saving = _loading(step, local_ranks, versions), _saving_bytes(step)
    if step.workload.recipe.precompute_ref_log_probs:
        loading = _with_hashing(loading, step, local_ranks)
    return HostRam(
        max(loading.node_bytes, saving) + local_ranks * FIXED_HEADROOM,
        max(loading.rank_bytes, saving) + FIXED_HEADROOM,
        loading.moment if loading.node_bytes >= saving else "saving",
    )


def loads_in_stored_dtype(zero: int, precision: str, quantization: str | None) -> bool:
    """Whether the model is loaded in its checkpoint's type, for FSDP to convert to float32.

    from_pretrained maps a checkpoint that it does not have to convert, so a node's ranks share it.
    """
    return bool(zero) and is_mixed(precision) and not quantization


def _loading(step: TrainingStep, local_ranks: int, versions: InstalledVersions) -> HostRam:
    model, workload, recipe, states = step.model, step.workload, step.workload.recipe, step.states
    # Under a launcher, TRL drops the device_map of any model that it loads by name.
    is_launched = workload.world_size > 1 or workload.may_be_launched
    passes_through_ram = workload.zero or (recipe.uses_trl and is_launched)
    if recipe.quantization or not passes_through_ram:  # Each tensor goes straight on to the GPU.
        largest = FLOAT32 * model.largest_tensor
        return HostRam(local_ranks * largest, largest)
    stored_dtype, model_bytes = model.stored_dtype or "bfloat16", states.loaded_bytes
    # Under FSDP, the trained model is still in RAM while TRL loads the reference.
    models = 2 if states.loads_second_model and workload.zero else 1
    if loads_in_stored_dtype(workload.zero, workload.precision, recipe.quantization):
        upcasts = stored_dtype != "float32" and not recipe.lora_rank
        if upcasts and versions["accelerate"] < ONE_RANK_UPCASTS:
            return HostRam(local_ranks * model_bytes, model_bytes, "upcasting")
    elif stored_dtype != weight_dtype_name(workload.precision):  # Every rank converts its own copy.
        return HostRam(local_ranks * models * model_bytes, models * model_bytes)
    # A checkpoint stores each expert separately, so every rank stacks its own copy of them.
    stacked_bytes = model.expert_parameters * (FLOAT32 if stored_dtype == "float32" else 2)
    return HostRam(model_bytes + (local_ranks * models - 1) * stacked_bytes, models * model_bytes)


def _with_hashing(loading: HostRam, step: TrainingStep, local_ranks: int) -> HostRam:
    """Every rank of DPO hashes the model. Only a model that is to be sharded is in RAM by then."""
    combine, size = sum if step.workload.zero else max, step.states.hashing_bytes
    return loading._replace(
        node_bytes=combine((loading.node_bytes, local_ranks * size)),
        rank_bytes=combine((loading.rank_bytes, size)),
    )


def _saving_bytes(step: TrainingStep) -> int:
    if step.workload.zero:
        return step.states.collected_to_save_bytes
    return min(step.states.trained_bytes, _LARGEST_SAVED_FILE)
