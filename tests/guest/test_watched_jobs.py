"""Jobs that a real kernel kills or throttles, and sound jobs close to their limits.

The cases are in scripts/job_checks/cases.py. `scripts/job_check.py --guest 2 --keep FOLDER` runs
these tests and keeps their records.
"""

import contextlib
import importlib.util
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from support import REPOSITORY
from support.guest import has_version_2, new_group

sys.path.append(str(REPOSITORY / "scripts"))

from job_checks import guest, judging, running
from job_checks.cases import IN_GUEST, PROGRAMS
from job_checks.programs import MIB
from job_checks.traceml import with_traceml

pytestmark = [pytest.mark.guest, pytest.mark.parametrize("case", IN_GUEST, ids=lambda c: c.name)]


def counters_in(file):
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}


def kernel_evidence(limited, group):
    """Returns what the kernel counted. `limited` has the limits, and `group` has the job."""
    if has_version_2():
        limit_hits = counters_in(limited.file("memory.events"))["max"]
    else:
        limit_hits = int(limited.file("memory.failcnt").read_text())
    cpu = counters_in(limited.file("cpu.stat"))
    return {
        "oom_kills": group.counters()[0],
        "peak_mib": limited.counters()[1] // MIB,
        "limit_hits": limit_hits,
        "periods": cpu["nr_periods"],
        "throttled_periods": cpu["nr_throttled"],
    }


def wait_until_empty(group):
    """Orphans take a moment to exit, and a cgroup cannot be removed before they have."""
    deadline = time.monotonic() + 60
    while (group.folder("memory") / "cgroup.procs").read_text() and time.monotonic() < deadline:
        time.sleep(0.1)


def run_neighbour(group, program, folder):
    command = [*group.joining(), sys.executable, PROGRAMS / "start.py", *program.split()]
    done = subprocess.run(command, cwd=folder, env=running.environment(), capture_output=True)
    assert done.returncode == -9, done.stderr


def set_quota(group, cpus):
    group.file("cpu.max", "cpu.cfs_quota_us").write_text(str(int(cpus * 100_000)))


def run_in_cgroup(check, case, folder, *, late_quota=False):
    """Runs the case through `check`, and asserts that the kernel did what the case plants.

    With `late_quota`, the CPU quota applies only once the job has started.
    """
    wanted = case.cgroup
    if wanted.kills_whole_group and not has_version_2():
        pytest.skip("only cgroup v2 has memory.oom.group")
    memory = wanted.memory_mib and wanted.memory_mib * MIB

    def on_start(working_folder):
        if late_quota and wanted.quota:
            set_quota(limited, wanted.quota)
        if wanted.neighbour:
            run_neighbour(group, wanted.neighbour, working_folder)

    with contextlib.ExitStack() as stack:
        quota = None if late_quota else wanted.quota
        group = limited = stack.enter_context(new_group(memory=memory, quota=quota))
        if wanted.limits_on_parent:
            group = stack.enter_context(new_group(limited))
        stack.callback(wait_until_empty, group)
        if wanted.kills_whole_group:
            group.file("memory.oom.group").write_text("1")
        place = running.Placement(
            around_watcher=() if wanted.watcher_outside else group.joining(),
            around_job=group.joining() if wanted.watcher_outside else (),
            on_start=on_start,
        )
        verdict = check(case, folder, place)
        counted = kernel_evidence(limited, group)
    evidence = ", ".join(f"{name} {count}" for name, count in counted.items())
    shown = verdict._replace(reported=f"{verdict.reported or 'none'} (kernel: {evidence})")
    (folder / f"{case.name}.row").write_text(shown.row(case))
    guest.print_files(folder)
    assert bool(counted["oom_kills"]) == wanted.oom_kills, evidence
    assert bool(counted["limit_hits"]) == wanted.reaches_memory_limit, evidence
    assert (counted["throttled_periods"] > counted["periods"] / 2) == wanted.throttled, evidence
    return verdict


def test_the_job_ends_as_planted(case, tmp_path):
    assert run_in_cgroup(judging.without_hwcfg, case, tmp_path).faults == []


def test_hwcfg_explains_the_job(case, tmp_path):
    assert run_in_cgroup(judging.with_hwcfg, case, tmp_path).faults == []


def test_the_fault_also_happens_under_traceml(case, tmp_path):
    """The comparison with TraceML is fair only if its job met the same fate."""
    if not (spec := importlib.util.find_spec("traceml_ai")):
        pytest.skip("runs only under scripts/job_check.py --traceml")
    check = partial(with_traceml, package=Path(spec.origin).parents[1])
    # Under both a quota and emulation, TraceML would miss its own deadline for starting.
    assert run_in_cgroup(check, case, tmp_path, late_quota=True).faults == []
