"""Gets a model's output, and finds its loss or makes one up."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from hwcfg._model.tracing.errors import LossReached, Untraceable
from hwcfg._model.tracing.meta_model import MetaModel
from hwcfg._model.tracing.tensor import tensors_in


def run_forward(model: MetaModel, batch: dict[str, Any]) -> Any:
    try:
        return model.module(**batch)
    except LossReached as reached:
        return {"loss": reached.loss}


def find_loss(output: Any) -> Any:
    """Returns the loss among a model's outputs, or None if it has computed none."""
    loss: Any
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = getattr(output, "loss", output[0] if type(output) in (tuple, list) else output)
    return loss if torch.is_tensor(loss) and loss.numel() == 1 else None


def convert_outputs_to_float32(output: Any) -> list[Any]:
    """Imitates accelerate under autocast. It copies tensors, and leaves a KV cache as it is."""
    values = output.values() if isinstance(output, Mapping) else ()
    caches = [value for value in values if not tensors_in(value)]
    return [*caches, *(t.float() if t.is_floating_point() else t for t in tensors_in(output))]


def output_tensors(output: Any) -> list[Any]:
    return tensors_in(vars(output) if hasattr(output, "__dataclass_fields__") else output)


def substitute_loss(output: Any) -> Any:
    """For a model without a loss, returns a cross-entropy, the most costly of the usual losses."""
    outputs = [tensor for tensor in output_tensors(output) if tensor.requires_grad]
    if not outputs:
        raise Untraceable("its forward returns no tensor that depends on a trained parameter")
    return cross_entropy(outputs)


def cross_entropy(outputs: list[Any]) -> Any:
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in outputs)
    return sum(functional.log_softmax(tensor.float(), -1).mean() for tensor in real)
