"""Imitates TRL's tiled loss, by allocating what tiled_loss.py says that it holds."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from hwcfg._model import tiled_loss
from hwcfg._model.description import Moment, PassSettings
from hwcfg._model.tracing import work_log
from hwcfg._model.tracing.errors import LossReached, UnsupportedSetting
from hwcfg._model.tracing.parameters import lm_head_of
from hwcfg._model.tracing.timeline import Kind
from hwcfg._model.work import chunked_head


def apply(hf_model: Any, settings: PassSettings) -> None:
    """Replaces the head's forward with the loss."""
    head = lm_head_of(hf_model) if hf_model is not None else None
    if head is None:
        raise UnsupportedSetting(
            "TRL's trainers need a language model whose head is a linear layer with no adapter; "
            "this one can only be planned with trainer='trainer'"
        )
    softcap = getattr(hf_model.config.get_text_config(), "final_logit_softcapping", None)
    head.forward = functools.partial(_run_loss, head.weight, settings, bool(softcap))


def with_tile_rows(moments: Iterable[Moment], settings: PassSettings, batch: int) -> list[Moment]:
    """Counts a trace's logits by the rows of a tile, since they stop growing with the batch."""
    rows = tiled_loss.tile_rows(settings)(batch)
    return [m._replace(logits=0, chunk_row_bytes=-(-m.logits * batch // rows)) for m in moments]


def _run_loss(weight: Any, settings: PassSettings, softcap: bool, hidden: Any) -> None:
    # TRL copies the hidden states of the tokens that it scores.
    raise LossReached(_TiledLoss.apply(hidden.clone(), weight, settings, softcap))


class _TiledLoss(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, hidden: Any, weight: Any, settings: PassSettings, softcap: bool
    ) -> Any:
        context.save_for_backward(hidden, weight)
        context.settings, context.softcap = settings, softcap
        context.work = chunked_head(
            len(hidden) * settings.scored_len,
            weight.shape,
            settings.compute_itemsize,
            trains_head=context.needs_input_grad[1],
            is_tiled=True,
        )
        work_log.record(context.work.forward)
        _hold_briefly(tiled_loss.forward_stage(settings, weight.shape), hidden, settings)
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, _: Any) -> tuple[Any, ...]:
        (hidden, weight), settings = context.saved_tensors, context.settings
        trains_head = context.needs_input_grad[1]
        work_log.record(context.work.backward)
        for stage in tiled_loss.backward_stages(
            settings, weight.shape, trains_head=trains_head, softcap=context.softcap
        ):
            _hold_briefly(stage, hidden, settings)
        weight_gradient = torch.empty_like(weight) if trains_head else None
        return torch.empty_like(hidden), weight_gradient, None, None


def _hold_briefly(stage: tiled_loss.Stage, hidden: Any, settings: PassSettings) -> None:
    sizes: dict[Kind, int] = {
        "activations": stage.token_bytes * hidden.shape[:-1].numel(),
        "buffers": stage.weight_bytes,
        "logits": stage.row_bytes * tiled_loss.tile_rows(settings)(len(hidden)),
    }
    held = []
    for kind, size in sizes.items():
        held.append(hidden.new_empty(size, dtype=torch.uint8))
        held[-1].storage_.allocation.kind = kind
