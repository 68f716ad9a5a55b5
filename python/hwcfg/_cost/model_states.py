"""The sizes of a model's weights, gradients and optimizer state, before any sharding."""

from hwcfg._cost import nf4
from hwcfg._cost.optimizers import optimizer_bytes
from hwcfg._cost.parameters import Layout, ParameterCounts, ParameterGroup, count_parameters
from hwcfg._cost.workload import Workload, is_mixed
from hwcfg._model.description import FLOAT32, Model

_16_BIT_TYPES = ("bfloat16", "float16")


class ModelStates:
    """The ZeRO paper calls these three the model states.

    Attributes:
        model: The model.
        settings: The settings of the passes, with the types that those compute in.
        counts: The model's parameters.
        stored_itemsize: Bytes per element in which frozen weights are stored.
        updated_itemsize: The same for the parameters that the optimizer updates. Both are float32
            in mixed precision, even if the passes run on 16-bit copies.
        weight_bytes: All the weights as the passes see them, without NF4's scales.
        nf4_scale_bytes: Those scales, which are never sharded.
        loaded_bytes: The model as from_pretrained returns it, without any adapters.
        optimizer: The optimizer's state and temporaries.
        loads_second_model: Whether TRL loads the model again, as the reference.
        second_model_itemsize: Bytes per element in which it stores that one.
    """

    def __init__(self, model: Model, workload: Workload) -> None:
        self.model, recipe = model, workload.recipe
        self.settings = settings = workload.pass_settings(model)
        reference = recipe.reference(model_has_adapters=model.has_adapters)
        self.counts = counts = count_parameters(
            model,
            Layout(
                recipe.lora,
                settings.quantized,
                adapter_width=settings.trainable_itemsize // settings.weight_itemsize,
                has_frozen_copy=reference == "frozen adapters",
            ),
        )
        mixed, optimizer = is_mixed(workload.precision), recipe.optimizer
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
        if optimizer == "adamw" and recipe.uses_trl:  # Only a loop of one's own may not fuse it.
            self.optimizer = self.optimizer._replace(temporaries=0)

        # Without FSDP, precomputing runs the model itself before it is trained.
        is_own_reference = recipe.precompute_ref_log_probs and not workload.uses_fsdp
        self.loads_second_model = reference == "second model" and not is_own_reference
        # FSDP makes float32 weights only of those that are trained.
        stays_16_bit = workload.uses_fsdp and mixed and model.stored_dtype in _16_BIT_TYPES
        self.second_model_itemsize = 2 if stays_16_bit else self.stored_itemsize
        self._has_lora = bool(recipe.lora_rank)

    @property
    def trained_bytes(self) -> int:
        """The parameters that the optimizer updates, as a checkpoint stores them."""
        return self.updated_itemsize * self.counts.trained

    @property
    def collected_to_save_bytes(self) -> int:
        """FSDP gathers the whole model on the first rank, and after that the optimizer's state."""
        adapter_bytes = self.trained_bytes if self._has_lora else 0
        return max(self.loaded_bytes + adapter_bytes, self.optimizer.state)

    @property
    def hashing_bytes(self) -> int:
        """DPO's hash of the model copies each tensor's bytes, after converting it to float32."""
        return FLOAT32 * self.model.largest_tensor * (1 if self.stored_itemsize == FLOAT32 else 2)

    def weight_bytes_of(self, parameters: ParameterGroup | ParameterCounts) -> int:
        """Returns the bytes of some weights as the passes see them, without NF4's scales."""
        return (
            self.settings.weight_itemsize * parameters.frozen
            + self.settings.trainable_itemsize * parameters.trained
            + nf4.weight_bytes(parameters.quantized)
        )
