"""Chooses the rates of a card that a workload runs at."""

import functools
from typing import NamedTuple

from hwcfg._cost.library_versions import InstalledVersions
from hwcfg._cost.workload import Workload, compute_dtype_name
from hwcfg._gpu.cards import CARDS, Card, best_flops, card_of
from hwcfg._gpu.records import Gpu

# If no best matrix product was published for any card of a family, it is this share of the peak.
_USUAL_BEST_SHARE = 0.8
# FlashAttention 2 and SDPA's own kernels are written for Ampere's tensor cores. On later cards
# their instructions give a multiprocessor no more than an A100's 2,048 FLOPs a cycle, at 1.9 GHz.
_AMPERE_FLOPS_PER_UNIT = 2048 * 1.9e9
# From this release on, torch's wheels run SDPA through cuDNN on Hopper and on Blackwell's
# data-centre cards (check_prefer_cudnn_attention in sdp_utils.cpp).
_TORCH_WITH_CUDNN_ATTENTION = (2, 11)
_CUDNN_ATTENTION_MAJORS = (9, 10)


class TrainingRates(NamedTuple):
    """A card's rates, in FLOP/s and in bytes a second.

    Attributes:
        peak: The rated peak in the workload's type, which MFU is a share of.
        matmul_16bit, matmul_tf32, matmul_float32: The best that a matrix product reaches.
        attention: The peak of the instructions that the workload's attention kernel uses.
        memory_bandwidth: The rated bandwidth.
    """

    peak: float
    matmul_16bit: float
    matmul_tf32: float
    matmul_float32: float
    attention: float
    memory_bandwidth: float


def training_rates(
    gpu: Gpu, workload: Workload, versions: InstalledVersions
) -> TrainingRates | None:
    """Returns None if the card is unknown, or has no native rate for the workload's type."""
    dtype = compute_dtype_name(workload.precision)
    peak, bandwidth = gpu.peak_flops(dtype), gpu.memory_bandwidth
    own_type, float32 = _best_matmul(gpu, dtype), _best_matmul(gpu, "float32")
    if not (peak and bandwidth and own_type and float32):
        return None
    attention = peak
    if gpu.vendor == "nvidia" and not _has_newer_attention(gpu, workload, versions):
        attention = min(peak, (gpu.compute_units or 0) * _AMPERE_FLOPS_PER_UNIT or peak)
    tf32 = _best_matmul(gpu, "tf32") or float32
    return TrainingRates(peak, own_type, tf32, float32, attention, bandwidth)


def _best_matmul(gpu: Gpu, dtype: str) -> float | None:
    if best := best_flops(gpu, dtype):
        return best
    card, peak = card_of(gpu), gpu.peak_flops(dtype)
    return peak * _best_share(_family(card), dtype) if card and peak else None


def _family(card: Card) -> tuple[str, int]:
    """GeForce cards have half the 16-bit rate of their architecture, and nearly always reach it."""
    return card.arch, round(card.half_tflops / card.float32_tflops / 2)


@functools.cache
def _best_share(family: tuple[str, int], dtype: str) -> float:
    """Returns the mean share of their peak that a family's measured cards reach."""
    gpus = (card.as_gpu() for card in CARDS if _family(card) == family and any(card.best_tflops))
    pairs = ((best_flops(gpu, dtype), gpu.peak_flops(dtype)) for gpu in gpus)
    shares = [best / peak for best, peak in pairs if best and peak]
    return sum(shares) / len(shares) if shares else _USUAL_BEST_SHARE


def _has_newer_attention(gpu: Gpu, workload: Workload, versions: InstalledVersions) -> bool:
    if workload.attn_implementation != "sdpa":
        return workload.attn_implementation == "flash_attention_3"
    major, _ = gpu.compute_capability or (0, 0)
    return major in _CUDNN_ATTENTION_MAJORS and versions["torch"] >= _TORCH_WITH_CUDNN_ATTENTION
