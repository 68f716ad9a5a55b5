"""The result of one trace."""

from typing import NamedTuple

from hwcfg._model.description import Moment


class Trace(NamedTuple):
    """What a tracer sends back, from this process or another. The fields are PassProfile's."""

    moments: list[Moment]
    kept: Moment | None = None
