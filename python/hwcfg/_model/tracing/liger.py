"""A fused or chunked loss, with fused norms and rotations, as Liger runs them.

Gated activations are left as they are written, as the formulas leave them.
"""

import functools
import inspect
import types
from typing import Any

import torch
from torch import nn

from hwcfg._model.description import PassSettings
from hwcfg._model.kernel_rules import liger_chunk_rows, liger_kernels
from hwcfg._model.tracing.kernels import FusedNorm
from hwcfg._model.tracing.parameters import head_of
from hwcfg._model.tracing.weightless import Refused


class LossReached(Exception):
    """Ends a forward pass at the head, whose logits a chunked loss never makes."""

    def __init__(self, loss: torch.Tensor) -> None:
        self.loss = loss


def apply(model: Any, modules: list[nn.Module], run: PassSettings, *, training: bool) -> None:
    """In evaluation the chunked loss gives way to the plain one, as metrics need the logits."""
    head = head_of(model) if model is not None else None
    if head is None:
        raise Refused(
            f"loss={run.loss!r} needs a language model of a type that Liger has kernels for; "
            "this one can only be planned with loss='plain'"
        )
    kernels = liger_kernels(model.config.model_type)
    for module in modules:
        weight = module._parameters.get("weight")
        is_norm = type(module).__name__.endswith("RMSNorm") and weight is not None
        if is_norm and kernels.rms_norm:
            module.forward = functools.partial(_norm, weight)
        elif type(module).__name__.endswith("Attention") and kernels.rotary:
            _rotate_in_place(module)
    if run.loss == "fused":
        model.loss_function = functools.partial(_fused_loss, run.autocast and training)
    elif training:
        head.forward = functools.partial(_chunked_loss, head.weight, run)


def _norm(weight: Any, rows: Any) -> Any:
    return FusedNorm.apply(rows.contiguous(), weight, True)


def _rotate_in_place(attention: nn.Module) -> None:
    """Gives this module a forward that finds another function under the rotation's global name."""
    forward = inspect.unwrap(type(attention).forward)
    if "apply_rotary_pos_emb" in forward.__code__.co_names:
        names = forward.__globals__ | {"apply_rotary_pos_emb": _rotated}
        own = types.FunctionType(
            forward.__code__, names, None, forward.__defaults__, forward.__closure__
        )
        attention.forward = types.MethodType(own, attention)


def _rotated(query: Any, key: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
    return tuple(heads.transpose(1, 2).contiguous().transpose(1, 2) for heads in (query, key))


class _Loss(torch.autograd.Function):  # type: ignore[misc]
    """Keeps the gradients that the kernel has already made."""

    @staticmethod
    def forward(context: Any, gradients: Any, *inputs: Any) -> Any:
        context.save_for_backward(*gradients)
        return inputs[0].new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, _: Any) -> tuple[Any, ...]:
        return None, *context.saved_tensors


class _FusedLoss(_Loss):
    @staticmethod
    def backward(context: Any, _: Any) -> tuple[Any, ...]:
        return None, context.saved_tensors[0].clone()


def _fused_loss(autocast: bool, logits: Any, *_: Any, **__: Any) -> Any:
    """The kernel works in place on a float32 copy."""
    floats = logits.float()
    loss = _FusedLoss.apply([floats.detach()], floats)
    if autocast:  # accelerate makes another, to hand back
        torch.empty_like(floats)
    return loss


def _chunked_loss(weight: Any, run: PassSettings, hidden: Any) -> None:
    vocabulary, width = weight.shape
    compute = torch.float32 if run.compute_itemsize == 4 else torch.bfloat16
    with torch.no_grad():
        gradients = [
            torch.empty_like(hidden),
            torch.empty_like(weight) if weight.requires_grad else None,
        ]
        temporaries = [weight.to(compute)]
        rows = liger_chunk_rows(hidden.numel() // width, vocabulary, width)
        temporaries.append(
            hidden.new_empty(rows * run.compute_itemsize, vocabulary, dtype=torch.uint8)
        )
        if (
            weight.requires_grad and not run.liger_accumulates_in_place
        ):  # a chunk's gradient, and in float32
            temporaries += [
                torch.empty_like(weight, dtype=dtype) for dtype in {compute, torch.float32}
            ]
        del temporaries
    raise LossReached(_Loss.apply(gradients, hidden, weight))
