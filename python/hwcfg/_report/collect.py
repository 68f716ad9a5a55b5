"""Puts the sections together."""

from typing import Any

from hwcfg._base.user_files import STANDARD_INPUT
from hwcfg._facts.sysroot import ReadOnce, read_cpuid_dump, resolve
from hwcfg._gpu import Survey, summary
from hwcfg._measure import suite
from hwcfg._measure.probes import Progress, silent
from hwcfg._report import sections
from hwcfg._report.cism import cism_probe
from hwcfg._report.verdict import verdict

SCHEMA_VERSION = 1


def collect(*, fast: bool = False, skip_bench: bool = False) -> dict[str, Any]:
    """The whole report, as `--json` prints it. The probes take about 1 s, or 0.3 s if `fast`."""
    return live(fast=fast, skip_bench=skip_bench, progress=silent)


def live(*, fast: bool, skip_bench: bool, progress: Progress) -> dict[str, Any]:
    data = {"schema_version": SCHEMA_VERSION, **sections.live_host(), **summary.sections(Survey())}
    data |= {"probes": {}} if skip_bench else suite.run(data, fast=fast, progress=progress)
    data["cism"] = cism_probe()
    return data | {"interpretation": verdict(data)}


def replay(*, sysroot: str | None, cpuid_dump: str | None) -> dict[str, Any]:
    if sysroot == cpuid_dump == STANDARD_INPUT:
        raise ValueError("only one of --sysroot and --cpuid-dump can be standard input")
    root = None if sysroot is None else ReadOnce(sysroot, resolve)
    dump = None if cpuid_dump is None else ReadOnce(cpuid_dump, read_cpuid_dump)
    facts = sections.replay(root, dump)
    data = {"schema_version": SCHEMA_VERSION, "replay": True, **facts, "probes": {}, "cism": None}
    return data | {"interpretation": verdict(data)}
