"""Runs a case with or without hwcfg, and compares the outcome with what the case requires."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from job_checks.cases import Case
from job_checks.running import ANYWHERE, Ending, Placement, command_of, run

HEADING = "| Case | Planted | Reported | Faults |\n|---|---|---|---|"
_HWCFG = (sys.executable, "-m", "hwcfg")
_ALARMS = ("hwcfg: warning:", "hwcfg: error:")


class Verdict(NamedTuple):
    reported: str
    faults: list[str]

    def row(self, case: Case) -> str:
        """Returns a row of the Markdown table that HEADING starts."""
        cells = case.name, ", ".join(case.must), self.reported, "; ".join(self.faults)
        texts = (" ".join(cell.split()).replace("|", r"\|") or "none" for cell in cells)
        return f"| {' | '.join(texts)} |"


def _planting_faults(case: Case, ending: Ending) -> Iterator[str]:
    if ending.status is None:
        yield "the job did not end in time"
    elif ending.status != case.status:
        yield f"the exit status was {ending.status}, not {case.status}"
    if not re.search(case.prints, ending.stderr):
        yield f"the job did not print '{case.prints}'"


def finding_faults(case: Case, findings: list[dict[str, str]]) -> Iterator[str]:
    given = {finding["id"] for finding in findings}
    yield from (f"missed {missing}" for missing in case.must if missing not in given)
    for finding in findings:
        if finding["id"] not in (*case.must, *case.may):
            yield f"false alarm: {finding['message']}"
    messages = " ".join(finding["message"] for finding in findings if finding["id"] in case.must)
    for pattern in case.says if messages else ():
        if not re.search(pattern, messages, re.IGNORECASE):
            yield f"'{pattern}' is not in: {messages}"


def _live_faults(case: Case, stderr: str) -> Iterator[str]:
    lines = stderr.splitlines()
    alarms = [number for number, line in enumerate(lines) if any(a in line for a in _ALARMS)]
    allowed = tuple(f"[{name}]" for name in (*case.must, *case.may))
    for line in (lines[number] for number in alarms):
        if not line.endswith(allowed):
            yield f"false alarm on standard error: {line}"
    if case.warns_early:
        later = "\n".join(lines[alarms[0] :]) if alarms else ""
        if not re.search(case.prints, later):
            yield "no warning came while the job was running"


def without_hwcfg(case: Case, folder: Path, place: Placement = ANYWHERE) -> Verdict:
    """Checks only that the job ends as the case says it does."""
    ending = run(case, [*place.around_job, *command_of(case)], folder / case.name, place)
    return Verdict(f"exit status {ending.status}", list(_planting_faults(case, ending)))


def with_hwcfg(case: Case, folder: Path, place: Placement = ANYWHERE) -> Verdict:
    """Leaves the record and the job's output in `folder`, in files named after the case."""
    record = folder / f"{case.name}.hwrun"
    record.unlink(missing_ok=True)
    command = [*_HWCFG, "run", "--out", str(record), "--", *place.around_job, *command_of(case)]
    ending = run(case, command, folder / case.name, place)
    faults = [*_planting_faults(case, ending), *_live_faults(case, ending.stderr)]
    explained = subprocess.run(
        [*_HWCFG, "explain", str(record), "--json"], capture_output=True, text=True
    )
    try:
        findings = json.loads(explained.stdout)["findings"]
    except ValueError:
        return Verdict("", [*faults, f"explain failed: {explained.stderr[-300:]}"])
    ids = dict.fromkeys(finding["id"] for finding in findings)
    return Verdict(", ".join(ids), [*faults, *finding_faults(case, findings)])
