"""Assembles the whole report, for this machine or for a replayed one."""

from typing import Any

from hwcfg._base.user_files import STANDARD_INPUT
from hwcfg._gpu import summary
from hwcfg._gpu.survey import Survey
from hwcfg._machine.sysroot import ReadOnce, read_cpuid_dump, resolve
from hwcfg._measure import suite
from hwcfg._measure.probes import Progress, no_progress
from hwcfg._report import health, sections
from hwcfg._report.cism import cism_probe
from hwcfg._report.verdict import verdict

SCHEMA_VERSION = 1


def collect(*, fast: bool = False, skip_bench: bool = False) -> dict[str, Any]:
    """Returns the whole report, as `hwcfg report --json` prints it.

    Args:
        fast: Measure for about 0.3 s, with smaller buffers, instead of about 1 s.
        skip_bench: Measure nothing. `bandwidth_ladder` and `thread_sync_us_per_round` are then
            absent, and `probes` is empty.

    Returns:
        A JSON-safe dict of sections. A fact that cannot be read is None, and a probe that could
        not run has an `error`.

    Example:
        >>> from hwcfg import report
        >>> data = report.collect(skip_bench=True)
        >>> data["limits"]["usable_cpus"] >= 1
        True
    """
    return live(fast=fast, skip_bench=skip_bench, progress=no_progress)


def live(*, fast: bool, skip_bench: bool, progress: Progress) -> dict[str, Any]:
    """Returns this machine's report, and calls `progress` before each probe."""
    data = {"schema_version": SCHEMA_VERSION, **sections.live_host()}
    survey = Survey()
    data |= summary.sections(survey) | health.live(survey)
    data |= {"probes": {}} if skip_bench else suite.run(data, fast=fast, progress=progress)
    data["cism"] = cism_probe()
    return data | {"interpretation": verdict(data)}


def replay(*, sysroot: str | None, cpuid_dump: str | None) -> dict[str, Any]:
    """Returns the report of the machine that the files describe. Nothing is measured."""
    if sysroot == cpuid_dump == STANDARD_INPUT:
        raise ValueError("only one of --sysroot and --cpuid-dump can be standard input")
    root = None if sysroot is None else ReadOnce(sysroot, resolve)
    dump = None if cpuid_dump is None else ReadOnce(cpuid_dump, read_cpuid_dump)
    facts = sections.replay(root, dump)
    if root is not None:
        facts |= health.replay(resolve(root))
    data = {"schema_version": SCHEMA_VERSION, "replay": True, **facts, "probes": {}, "cism": None}
    return data | {"interpretation": verdict(data)}
