"""The temporaries of TRL's loss, which computes log-probabilities one tile of logits at a time.

SFT, DPO and GRPO all replace the model's head with it. The entropy, the token accuracy and the mean
logit that they report come from the same tiles. Formulas and traces both take its sizes from here.
"""

from collections.abc import Callable
from typing import NamedTuple

from hwcfg._model.description import FLOAT32, PassSettings

_TILE_ROWS = 4096
_TILE_COLUMNS = 32768  # The tile's buffer has this width even for a smaller vocabulary.
# Triton's kernels work on a tile in place. Without Triton, torch's operations hold this many
# float32 copies and masks of the tile at once.
_FORWARD_BYTES_PER_LOGIT = 4 * FLOAT32 + 2
_BACKWARD_BYTES_PER_LOGIT = 7 * FLOAT32 + 1


class Stage(NamedTuple):
    """What the loss holds at one point, beside the hidden states that it was given.

    Attributes:
        row_bytes: Bytes for each row of a tile.
        token_bytes: Bytes for each token of the batch.
        weight_bytes: Bytes that depend only on the head's weight.
    """

    row_bytes: int
    token_bytes: int
    weight_bytes: int


def tile_rows(settings: PassSettings) -> Callable[[int], int]:
    """Returns a function from the sequences in a batch to the rows in a tile."""
    return lambda sequences: min(sequences * settings.scored_len, _TILE_ROWS)


def forward_stage(settings: PassSettings, head_shape: tuple[int, ...]) -> Stage:
    row_bytes, weight_cast_bytes = _tile_and_casts(settings, head_shape)
    if not settings.has_triton:
        row_bytes += _FORWARD_BYTES_PER_LOGIT * min(head_shape[0], _TILE_COLUMNS)
    return Stage(row_bytes, 0, weight_cast_bytes)


def backward_stages(
    settings: PassSettings, head_shape: tuple[int, ...], *, trains_head: bool, softcap: bool
) -> list[Stage]:
    """Backward makes each tile again, and adds up both of the gradients in float32."""
    vocabulary, hidden_size = head_shape
    columns, head_elements = min(vocabulary, _TILE_COLUMNS), trains_head * vocabulary * hidden_size
    row_bytes, weight_cast_bytes = _tile_and_casts(settings, head_shape)
    token_bytes, weight_bytes = FLOAT32 * hidden_size, FLOAT32 * head_elements + weight_cast_bytes

    # At the end, the gradients are converted to the weights' type.
    converted = 0 if settings.weight_itemsize == FLOAT32 else settings.weight_itemsize
    stages = [
        Stage(
            row_bytes,
            token_bytes + converted * hidden_size,
            weight_bytes + converted * head_elements,
        )
    ]
    if not settings.has_triton:
        per_logit = _BACKWARD_BYTES_PER_LOGIT + (FLOAT32 if softcap else 0)
        stages.append(Stage(row_bytes + per_logit * columns, token_bytes, weight_bytes))
    if settings.device != "cuda" and settings.compute_itemsize != FLOAT32:
        # Only CUDA's matmul gives a float32 product of 16-bit factors, so here they are copied.
        copy_of_weight = FLOAT32 * columns * hidden_size
        stages.append(
            Stage(row_bytes + FLOAT32 * columns, token_bytes, weight_bytes + copy_of_weight)
        )
    return stages


def _tile_and_casts(settings: PassSettings, head_shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the bytes for each row, and those of the part of the weight that is cast."""
    vocabulary, hidden_size = head_shape
    itemsize = settings.compute_itemsize
    cast_row_bytes = itemsize * hidden_size if settings.autocast else 0
    return (
        itemsize * _TILE_COLUMNS + cast_row_bytes,
        cast_row_bytes * min(vocabulary, _TILE_COLUMNS),
    )
