"""Runs real jobs under `hwcfg run`, and exits with 1 if it misses a fault or gives a false alarm.

The jobs are listed in job_checks/cases.py. They need Linux, torch and transformers, and two idle
cores. Those that need a cgroup run with --guest, in the guest that kernel_check.sh boots.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from job_checks import guest, judging
from job_checks.cases import IN_GUEST, ON_HOST, Case
from job_checks.traceml import with_traceml


def _arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a case, 'planted' or 'sound'")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the records and the jobs' output here"
    )
    parser.add_argument(
        "--guest",
        type=int,
        choices=(1, 2),
        help="run the guest's cases with this version of cgroups; --keep gets a folder for it",
    )
    watcher = parser.add_mutually_exclusive_group()
    watcher.add_argument(
        "--unwatched", action="store_true", help="check without hwcfg that each job ends as planted"
    )
    watcher.add_argument(
        "--traceml",
        type=Path,
        metavar="PATH",
        help="run the planted jobs under the TraceML from `pip install --target PATH traceml-ai`",
    )
    args = parser.parse_args()
    if args.traceml:
        args.traceml = args.traceml.resolve()
        if not (args.traceml / "bin" / "traceml").exists():
            parser.error(f"{args.traceml} has no bin/traceml")
    table = IN_GUEST if args.guest else ON_HOST
    known = [case.name for case in table]
    if unknown := set(args.names) - {*known, "planted", "sound"}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}. There are: {', '.join(known)}")
    names = set(args.names or (["planted"] if args.traceml else known))
    return args, [c for c in table if names & {c.name, "sound" if c.is_sound else "planted"}]


def _passes_on_host(args: argparse.Namespace, cases: list[Case], folder: Path) -> bool:
    check = judging.without_hwcfg if args.unwatched else judging.with_hwcfg
    if args.traceml:
        check = partial(with_traceml, package=args.traceml)
    passed = True
    for case in cases:
        verdict = check(case, folder)
        print(verdict.row(case), flush=True)
        passed &= not verdict.faults
    return passed


def _passes_in_guest(args: argparse.Namespace, cases: list[Case], folder: Path) -> bool:
    test = "test_the_job_ends_as_planted" if args.unwatched else "test_hwcfg_explains_the_job"
    if args.traceml:
        test = "test_the_fault_also_happens_under_traceml"
    try:
        for row in guest.rows(test, cases, args.guest, folder / f"v{args.guest}", args.traceml):
            print(row, flush=True)
    except subprocess.CalledProcessError:
        return False
    return True


def main() -> int:
    args, cases = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        print(judging.HEADING, flush=True)
        passes = _passes_in_guest if args.guest else _passes_on_host
        return 0 if passes(args, cases, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
