"""The result of one trace."""

from typing import NamedTuple

from hwcfg._model.description import Moment
from hwcfg._model.work import PassWork


class Trace(NamedTuple):
    """What a tracer sends back, from this process or another.

    The first two fields are PassProfile's. Only a trace of training has `work`.
    """

    moments: list[Moment]
    kept: Moment | None = None
    work: PassWork | None = None
