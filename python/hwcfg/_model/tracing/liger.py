"""Imitates Liger's kernels: the fused or chunked loss, RMSNorm and rotary embeddings.

Liger's gated activations, such as SwiGLU, are not imitated. The formulas leave them out too.
"""

import functools
import inspect
import types
from typing import Any

import torch
from torch import nn

from hwcfg._model.description import FLOAT32, PassSettings
from hwcfg._model.kernel_rules import liger_chunk_rows, liger_kernels
from hwcfg._model.tracing import torch_private, work_log
from hwcfg._model.tracing.errors import LossReached, UnsupportedSetting
from hwcfg._model.tracing.gpu_kernels import FusedNorm
from hwcfg._model.tracing.parameters import lm_head_of
from hwcfg._model.work import Work, chunked_head


def apply(
    hf_model: Any, modules: list[nn.Module], settings: PassSettings, *, training: bool
) -> None:
    """Patches the modules. Evaluation gets no chunked loss, because metrics need the logits."""
    head = lm_head_of(hf_model) if hf_model is not None else None
    if head is None:
        raise UnsupportedSetting(
            f"loss={settings.loss!r} needs a language model of a type that Liger has kernels for; "
            "this one can only be planned with loss='plain'"
        )
    kernels = liger_kernels(hf_model.config.model_type)
    for module in modules:
        weight = torch_private.own_parameters(module).get("weight")
        is_norm = type(module).__name__.endswith("RMSNorm") and weight is not None
        if is_norm and kernels.rms_norm:
            module.forward = functools.partial(_rms_norm, weight)
        elif type(module).__name__.endswith("Attention") and kernels.rotary:
            _replace_rotary_embedding(module)
    if settings.loss == "fused":
        hf_model.loss_function = functools.partial(_fused_loss, settings.autocast and training)
    elif training:
        head.forward = functools.partial(_chunked_loss, head.weight, settings)


def _rms_norm(weight: Any, rows: Any) -> Any:
    return FusedNorm.apply(rows.contiguous(), weight, True)


def _replace_rotary_embedding(attention: nn.Module) -> None:
    """Gives the module a copy of its forward in which `apply_rotary_pos_emb` is the imitation.

    Liger replaces that global in transformers' module, but other threads would see that.
    """
    forward = inspect.unwrap(type(attention).forward)
    if "apply_rotary_pos_emb" in forward.__code__.co_names:
        namespace = forward.__globals__ | {"apply_rotary_pos_emb": _rotary_embedding}
        patched = types.FunctionType(
            forward.__code__, namespace, None, forward.__defaults__, forward.__closure__
        )
        attention.forward = types.MethodType(patched, attention)


def _rotary_embedding(query: Any, key: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
    """The kernel works in place, on tensors whose tokens come before their heads."""
    return tuple(heads.transpose(1, 2).contiguous().transpose(1, 2) for heads in (query, key))


class _LossWithGradients(torch.autograd.Function):  # type: ignore[misc]
    """A loss whose kernel computes its inputs' gradients during forward, and saves them."""

    @staticmethod
    def forward(context: Any, gradients: Any, *inputs: Any) -> Any:
        context.save_for_backward(*gradients)
        return inputs[0].new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, _: Any) -> tuple[Any, ...]:
        return None, *context.saved_tensors


class _FusedLoss(_LossWithGradients):
    """The fused loss, whose backward makes a copy of the saved gradient."""

    @staticmethod
    def backward(context: Any, _: Any) -> tuple[Any, ...]:
        return None, context.saved_tensors[0].clone()


def _fused_loss(autocast: bool, logits: Any, *_: Any, **__: Any) -> Any:
    """The kernel overwrites a float32 copy of the logits with their gradient."""
    float_logits = logits.float()
    work_log.record(Work(1, 3 * float_logits.nbytes))
    loss = _FusedLoss.apply([float_logits.detach()], float_logits)
    if autocast:  # accelerate makes another float32 copy, to return to the caller.
        torch.empty_like(float_logits)
    return loss


def _chunked_loss(weight: Any, settings: PassSettings, hidden: Any) -> None:
    vocabulary, hidden_size = weight.shape
    itemsize = settings.compute_itemsize
    compute_dtype = torch.float32 if itemsize == FLOAT32 else torch.bfloat16
    tokens, trains_head = hidden.numel() // hidden_size, weight.requires_grad
    for work in chunked_head(
        tokens, weight.shape, itemsize, trains_head=trains_head, is_tiled=False
    ):
        work_log.record(work)
    with torch.no_grad():
        gradients = [
            torch.empty_like(hidden),
            torch.empty_like(weight) if weight.requires_grad else None,
        ]
        rows = liger_chunk_rows(tokens, vocabulary, hidden_size)
        temporaries = [
            weight.to(compute_dtype),
            hidden.new_empty(rows * itemsize, vocabulary, dtype=torch.uint8),  # a chunk of logits
        ]
        if weight.requires_grad and not settings.liger_accumulates_in_place:
            # One chunk's gradient for the weight, and its float32 copy.
            dtypes = {compute_dtype, torch.float32}
            temporaries += [torch.empty_like(weight, dtype=dtype) for dtype in dtypes]
        del temporaries
    raise LossReached(_LossWithGradients.apply(gradients, hidden, weight))
