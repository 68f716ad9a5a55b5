"""What bitsandbytes' 4-bit weights take, both at rest and while they are in use."""

from collections.abc import Iterator, Sequence

from hwcfg._cost.parameters import ParameterCounts
from hwcfg._cost.terms import Term
from hwcfg._model.description import FLOAT32, Model, Moment
from hwcfg._model.quantization_config import NF4_SCALES_PER_NESTED_SCALE, NF4_WEIGHTS_PER_SCALE
from hwcfg._model.recipe import Quantization


def weight_bytes(elements: int) -> int:
    return elements // 2


def scale_bytes(elements: int, quantization: Quantization | None) -> int:
    scales = -(-elements // NF4_WEIGHTS_PER_SCALE)
    if quantization == "nf4-double":
        return scales + FLOAT32 * -(-scales // NF4_SCALES_PER_NESTED_SCALE)
    return FLOAT32 * scales


def dequantization_terms(
    model: Model, counts: ParameterCounts, moments: Sequence[Moment], compute_itemsize: int
) -> Iterator[Term]:
    """bitsandbytes dequantizes a whole matrix for each matmul, in forward and in backward."""
    if not counts.quantized:
        return
    groups = counts.groups[1:-1] or counts.groups
    size = compute_itemsize * max(group.largest_quantized for _, group in groups)
    layers = range(model.layer_count)
    # In a model that has no layers, any moment may be inside such a matmul.
    sizes = [size if not layers or moment.layer in layers else 0 for moment in moments]
    yield Term("buffers", "a dequantized matrix", sizes)
