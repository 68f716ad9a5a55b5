"""The sizes of a model's weights, gradients and optimizer state, before any sharding."""

from hwcfg._cost import nf4
from hwcfg._cost.optimizers import optimizer_bytes
from hwcfg._cost.parameters import ParameterCounts, ParameterGroup, count_parameters
from hwcfg._cost.workload import Workload, is_mixed
from hwcfg._model.description import FLOAT32, Model


class ModelStates:
    """The ZeRO paper calls these three the model states.

    Attributes:
        settings: The settings of the passes, with the types that those compute in.
        counts: The model's parameters.
        stored_itemsize: Bytes per element in which frozen weights are stored.
        updated_itemsize: The same for the parameters that the optimizer updates. Both are float32
            in mixed precision, even if the passes run on 16-bit copies.
        weight_bytes: All the weights as the passes see them, without NF4's scales.
        nf4_scale_bytes: Those scales, which are never sharded.
        loaded_bytes: The model as from_pretrained returns it, without any adapters.
        optimizer: The optimizer's state and temporaries.
    """

    def __init__(self, model: Model, workload: Workload) -> None:
        self.settings = settings = workload.pass_settings(model)
        self.counts = counts = count_parameters(model, settings.lora, settings.quantized)
        mixed, optimizer = is_mixed(workload.precision), workload.recipe.optimizer
        self.stored_itemsize = FLOAT32 if mixed else settings.weight_itemsize
        self.updated_itemsize = itemsize = FLOAT32 if mixed else settings.trainable_itemsize
        self.weight_bytes = self.weight_bytes_of(counts)
        self.nf4_scale_bytes = nf4.scale_bytes(counts.quantized, workload.recipe.quantization)
        self.loaded_bytes = (
            self.stored_itemsize * (model.parameters - counts.quantized)
            + nf4.weight_bytes(counts.quantized)
            + self.nf4_scale_bytes
        )
        self.optimizer = model.memoized(
            (optimizer, counts, itemsize), lambda: optimizer_bytes(optimizer, counts, itemsize)
        )

    def weight_bytes_of(self, parameters: ParameterGroup | ParameterCounts) -> int:
        """Returns the bytes of some weights as the passes see them, without NF4's scales."""
        return (
            self.settings.weight_itemsize * parameters.frozen
            + self.settings.trainable_itemsize * parameters.trained
            + nf4.weight_bytes(parameters.quantized)
        )
