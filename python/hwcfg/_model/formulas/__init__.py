"""Descriptions of the commonest decoders, worked out from a config alone: no torch."""

from hwcfg._model.formulas.config import BadConfig, NoFormula, read_shape
from hwcfg._model.formulas.decoder import Decoder
from hwcfg._model.formulas.typical import typical_decoder

__all__ = ["BadConfig", "Decoder", "NoFormula", "read_shape", "typical_decoder"]
