"""Runs a case under TraceML, and reports what TraceML concluded."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from job_checks.cases import Case
from job_checks.judging import Verdict
from job_checks.running import ANYWHERE, Placement, after, environment, run

# TraceML diagnoses these from the time of each step, which it measures in an instrumented loop.
_NEEDS_INSTRUMENTS = {"input-bound", "straggler"}
_OFFLINE = ("unshare", "--map-root-user", "--net", *after(["ip link set lo up"]))
_CONCLUSION = re.compile(r"(?:Verdict|Why|SYSTEM METRICS|PROCESS METRICS): [^|]+")
_FAILURE = re.compile(r"\[TraceML\] (Training (?:failed|terminated|interrupted).*|ERROR.*)")


def _python_in_guest(package: Path) -> list[str]:
    """Returns an interpreter with which TraceML's aggregator can meet its deadline of 15 s.

    TraceML imports torch wherever it can, so this is the one outside the virtual environment. The
    aggregator's modules are imported once here, which brings them into the guest's page cache.
    """
    python = os.path.realpath(sys.executable)
    warm_up = [python, "-c", "import traceml_ai.aggregator.aggregator_main"]
    subprocess.run(warm_up, env=environment(package), check=True)
    return [python]


def _conclusions(case: Case, mode: str, package: Path, folder: Path, place: Placement) -> str:
    name = f"{case.name}.{mode}"
    logs = folder / name
    shutil.rmtree(logs, ignore_errors=True)
    script, *arguments = case.script("start_instrumented.py" if mode == "run" else "start.py")
    python = _python_in_guest(package) if case.cgroup else [*_OFFLINE, sys.executable]
    command = [*python, str(package / "bin" / "traceml"), mode, script]
    command += [f"--logs-dir={folder}", f"--run-name={name}", f"--nproc-per-node={case.ranks or 1}"]
    command += ["--args", *arguments]
    ending = run(case, [*place.around_job, *command], logs, place, environment(package))
    summary = logs / "final_summary.txt"
    found = _CONCLUSION.findall(summary.read_text()) if summary.exists() else ["no summary"]
    found += _FAILURE.findall(ending.stderr)
    return f"`traceml {mode}` exits with {ending.status}: {'; '.join(map(str.strip, found))}"


def with_traceml(
    case: Case, folder: Path, place: Placement = ANYWHERE, *, package: Path
) -> Verdict:
    """`package` is the folder that `pip install --target` filled.

    Every case runs unchanged under `traceml watch`. Those that TraceML is meant to diagnose with an
    instrumented loop also run that way, under `traceml run`.
    """
    modes = ["watch", "run"] if _NEEDS_INSTRUMENTS.intersection(case.must) else ["watch"]
    reported = "<br>".join(_conclusions(case, mode, package, folder, place) for mode in modes)
    return Verdict(reported, ["the job did not start"] if "was not started" in reported else [])
