"""The records of real jobs give the findings that were planted in them, and no others.

`scripts/job_check.py --keep FOLDER` made the records, on the host and in the guest with cgroup v1
and v2. They are also the samples of format version 1, so none of them may ever be changed.
"""

import gzip
import sys

import pytest

from hwcfg._watch.checks.registry import findings_of
from hwcfg._watch.explanation import explain
from hwcfg._watch.record import Record
from hwcfg._watch.record_format import parse
from support import DATA, REPOSITORY

sys.path.append(str(REPOSITORY / "scripts"))

from job_checks.cases import IN_GUEST, ON_HOST
from job_checks.judging import finding_faults

FOLDER = DATA / "runs-v1"
RECORDED = {case.name: case for case in ON_HOST} | {
    f"{case.name}.cgroup{version}": case
    for case in IN_GUEST
    for version in (1, 2)
    if version == 2 or not case.cgroup.kills_whole_group
}


def recorded(name):
    with gzip.open(FOLDER / f"{name}.hwrun.gz") as file:
        return parse(file)


@pytest.mark.parametrize("name", RECORDED)
def test_the_findings_are_those_that_were_planted(name):
    result, case = explain([recorded(name)]).to_json(), RECORDED[name]
    assert list(finding_faults(case, result["findings"])) == []
    assert result["ok"] == case.is_sound


@pytest.mark.parametrize("name", RECORDED)
def test_no_moment_of_a_run_gives_a_finding_that_was_not_planted(name):
    whole, case = recorded(name), RECORDED[name]
    so_far, given = Record(whole.header), set()
    so_far.is_growing = True
    for entry in whole.entries():
        if entry is whole.end or 0 in so_far.exits:
            break
        so_far.add(entry)
        if so_far.samples and entry is so_far.samples[-1] and 0 not in so_far.exits:
            given |= {finding.id for finding in findings_of(so_far) if finding.severity != "note"}
    assert given <= {*case.must, *case.may}


@pytest.mark.parametrize("name", [name for name in RECORDED if name.startswith("oom.")])
def test_what_grew_is_taken_from_just_before_the_kill(name):
    ((_, finding),) = explain([recorded(name)]).findings
    assert "of the growth was in the process 'python'" in finding.message
    assert "all at once" not in finding.message
