"""Runs the report under CPU and memory limits. Each limit applies only to one child process."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.arithmetic import cannot_be_measured
from support.process import evaluate

pytestmark = pytest.mark.linux
REPORT = [sys.executable, "-m", "hwcfg.report", "--json", "--fast"]


def finished_report(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    data = json.loads(done.stdout)
    assert all(rung["gbps"] > 0 for rung in data["bandwidth_ladder"].values())
    assert data["thread_sync_us_per_round"] > 0
    return data


@contextlib.contextmanager
def child_cgroup(controller, v1, v2):
    """Yields a command prefix that enters a new child cgroup with one limit set."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = {
        name: path
        for _, names, path in (x.split(":", 2) for x in lines)
        for name in names.split(",")
    }
    mount, (file, value) = (controller, v1) if controller in own else ("", v2)
    parent = Path("/sys/fs/cgroup", mount, own.get(mount, "").lstrip("/"))
    group = parent / f"hwcfg-test-{os.getpid()}"
    if not (parent / "cgroup.procs").exists():
        pytest.skip(f"this process's {controller} cgroup is not mounted")
    with contextlib.ExitStack() as cleanup:
        try:
            group.mkdir()
            cleanup.callback(group.rmdir)
            (group / file).write_text(value)
        except OSError as error:
            pytest.skip(f"may not make a child {controller} cgroup: {error.strerror}")
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]


def test_one_usable_cpu():
    data, refusal = evaluate("""
        import os
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        try:
            hwcfg.report.probe_thread_sync(mode="spin")
        except ValueError as error:
            result = hwcfg.report.collect(fast=True), str(error)
    """)
    assert "two usable CPUs" in refusal
    assert data["limits"]["usable_cpus"] == 1
    assert data["probes"]["sync_block"]["setup"]["cpus"] == data["limits"]["affinity"] * 2
    failed = [name for name, probe in data["probes"].items() if probe["error"]]
    assert [name for name in failed if not cannot_be_measured(name)] == ["sync_spin"]


def test_a_memory_limit_of_256_mb():
    limit = 256_000_000
    v1, v2 = ("memory.limit_in_bytes", f"{limit}"), ("memory.max", f"{limit}")
    with child_cgroup("memory", v1, v2) as confined:
        data = finished_report([*confined, *REPORT])
        greedy = [sys.executable, "-c", "import hwcfg; hwcfg.report.probe_bandwidth(250)"]
        refused = subprocess.run([*confined, *greedy], capture_output=True, text=True, check=False)
    assert data["limits"]["memory_limit_bytes"] == pytest.approx(limit, abs=65536)
    for name in ("bandwidth_dram", "bandwidth_dram_all_cores", "latency_dram"):
        assert data["probes"][name]["setup"]["buffer_bytes"] <= limit / 4
        assert "memory_capped" in data["probes"][name]["flags"]
    assert "ValueError: size_mb is 250" in refused.stderr


def test_a_cpu_quota():
    with child_cgroup(
        "cpu", ("cpu.cfs_quota_us", "50000"), ("cpu.max", "50000 100000")
    ) as confined:
        data = finished_report([*confined, *REPORT])
    assert data["virtualization"]["vcpu_quota"] == 0.5
    assert data["probes"]["sync_spin"]["error"]
    assert "throttled" in data["interpretation"][-1]


def test_the_report_works_without_sysfs():
    hide = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    hide += ['mount -t tmpfs none /sys && exec "$@"', "sh"]
    trial = [*hide, "test", "!", "-e", "/sys/devices"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("may not make a mount namespace")
    assert finished_report([*hide, *REPORT])["cpu"]["logical_processors"] == os.cpu_count()
