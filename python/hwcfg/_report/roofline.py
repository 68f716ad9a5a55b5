"""Works out from a report's rates where a matrix product stops waiting for RAM."""

import math
from typing import NamedTuple

from hwcfg._base.stored import number_at, value_at
from hwcfg._measure import compute
from hwcfg._measure.series import trusted_value


class Ridge(NamedTuple):
    """The point at which arithmetic takes as long as reading its operands from RAM."""

    dtype: str
    threads: int
    gflops: float
    flops_per_byte: float

    @property
    def batch_size(self) -> int:
        """The fewest rows whose product with a matrix of weights reaches this point.

        Each weight is read once, and takes part in one multiply-add, or two FLOPs, for each row.
        """
        return math.ceil(self.flops_per_byte * compute.BYTES_PER_ELEMENT[self.dtype] / 2)


def ram_key(*, all_cores: bool) -> str:
    return "bandwidth_dram_all_cores" if all_cores else "bandwidth_dram"


def ridges(report: object, *, all_cores: bool) -> list[Ridge]:
    """Returns the ridge of each format whose rate, like RAM's, is measured and not in doubt."""
    probes = value_at(report, "probes")
    ram = value_at(probes, ram_key(all_cores=all_cores))
    gbps, threads = trusted_value(ram), number_at(ram, "setup", "threads")
    found = []
    for dtype in compute.BYTES_PER_ELEMENT:
        gflops = trusted_value(value_at(probes, compute.key_of(dtype, all_cores=all_cores)))
        if gflops and gbps and threads and math.isfinite(4 * gflops / gbps):
            found.append(Ridge(dtype, int(threads), gflops, gflops / gbps))
    return found
