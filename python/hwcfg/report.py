"""The machine report: what this machine has, what the process may use, and how fast it is."""

import sys as _sys
from collections.abc import Sequence as _Sequence

from hwcfg._measure.compute import probe_compute
from hwcfg._measure.probes import probe_bandwidth, probe_thread_sync
from hwcfg._report.cism import cism_probe
from hwcfg._report.collect import collect
from hwcfg._report.sections import (
    collect_cpu_topology,
    collect_isa,
    collect_memory,
    collect_platform,
    collect_virtualization,
)
from hwcfg._report.verdict import verdict

__all__ = [
    "cism_probe",
    "collect",
    "collect_cpu_topology",
    "collect_isa",
    "collect_memory",
    "collect_platform",
    "collect_virtualization",
    "main",
    "probe_bandwidth",
    "probe_compute",
    "probe_thread_sync",
    "verdict",
]


def main(argv: _Sequence[str] | None = None) -> int:
    """Runs `python -m hwcfg.report`.

    Args:
        argv: The options, such as ["--json", "--fast"]. The default is sys.argv[1:].

    Returns:
        The exit status: 0, or 2 for a usage error.

    Example:
        >>> from hwcfg import report
        >>> report.main(["--json", "--skip-bench"])
        {
          "schema_version": 1,
          ...
        }
        0
    """
    from hwcfg import _cli

    return _cli.main(["report", *(_sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    _sys.exit(main())
