"""The RAM that a job on GPUs takes from its host, as Trainer loads the model and saves it."""

from typing import Literal, NamedTuple

from hwcfg._cost.step import Step
from hwcfg._model.description import FLOAT32, Model
from hwcfg._model.settings import Settings
from hwcfg._plan.hugging_face import dtype_name, loads_as_stored
from hwcfg._plan.versions import planned_for

# From this release of accelerate, only the first rank makes FSDP's float32 weights.
ONE_RANK_UPCASTS = (1, 16)
_LARGEST_SAVED_FILE = 50 * 10**9  # save_pretrained brings one file's tensors to the host at a time


class HostRam(NamedTuple):
    node_bytes: int  # of all of a node's ranks
    rank_bytes: int  # of the rank that takes most
    moment: Literal["loading", "upcasting", "saving"] = "loading"  # when the node needs most


def host_ram(model: Model, step: Step, settings: Settings, local_ranks: int) -> HostRam:
    """Of the tensors alone, without the processes that hold them."""
    loading, saved = _loading(model, step, settings, local_ranks), _saved_bytes(step, settings)
    moment = loading.moment if loading.node_bytes >= saved else "saving"
    return HostRam(max(loading.node_bytes, saved), max(loading.rank_bytes, saved), moment)


def _loading(model: Model, step: Step, settings: Settings, local_ranks: int) -> HostRam:
    zero, precision, quantization = settings.zero, settings.precision, settings.quantization
    if quantization or not zero:  # each tensor goes straight on to the GPU
        largest = FLOAT32 * model.largest_tensor
        return HostRam(local_ranks * largest, largest)
    stored, whole = model.stored_dtype or "bfloat16", step.loaded_bytes
    as_stored = loads_as_stored(zero, precision, quantization)
    if stored != dtype_name(precision) and not as_stored:  # every rank converts a copy
        return HostRam(local_ranks * whole, whole)
    upcast = as_stored and stored != "float32" and not settings.lora_rank
    if upcast and planned_for("accelerate") < ONE_RANK_UPCASTS:
        return HostRam(local_ranks * whole, whole, "upcasting")
    # A checkpoint has each expert apart, so every rank stacks a copy of its own.
    stacks = sum(layers * stack.size for layers, stack in model.expert_stacks)
    element = FLOAT32 if stored == "float32" else 2
    return HostRam(whole + (local_ranks - 1) * stacks * element, whole)


def _saved_bytes(step: Step, settings: Settings) -> int:
    """FSDP gathers the whole model on the first rank, and then the optimizer's whole state."""
    if settings.zero:
        adapters = step.trained_bytes if settings.lora_rank else 0
        return max(step.loaded_bytes + adapters, step.optimizer_state_bytes)
    return min(step.trained_bytes, _LARGEST_SAVED_FILE)
