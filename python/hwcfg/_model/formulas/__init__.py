"""Describes the most common decoder families from a config alone, without importing torch."""

from hwcfg._model.formulas.config import BadConfig, NoFormula, read_shape, read_task
from hwcfg._model.formulas.decoder import Decoder
from hwcfg._model.formulas.typical import typical_decoder

__all__ = ["BadConfig", "Decoder", "NoFormula", "read_shape", "read_task", "typical_decoder"]
