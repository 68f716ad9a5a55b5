"""Descriptions of the commonest decoders, worked out from a config alone: no torch."""

from hwcfg._training.planning.formulas.config import BadConfig, NoFormula, read_shape
from hwcfg._training.planning.formulas.decoder import Decoder
from hwcfg._training.planning.formulas.typical import typical_decoder

__all__ = ["BadConfig", "Decoder", "NoFormula", "read_shape", "typical_decoder"]
