"""`hwcfg run` from end to end, on the simulated NVML."""

import json
import sys
import textwrap

from support import live_cards
from support.process import run_hwcfg
from support.sim import H100, MIB

# The job reads its own record, so that each step waits for the watcher and not for a fixed time.
PRELUDE = """
import sys, time
from hwcfg._watch.record_format import read_record
from support.live_cards import IDLE, set_readings, training

def until(condition):
    deadline = time.monotonic() + 60
    while True:
        try:
            if condition(read_record(sys.argv[1])):
                return
        except (OSError, LookupError):
            pass
        assert time.monotonic() < deadline
        time.sleep(0.1)

def has_health(key):
    return lambda record: any(getattr(e, "card", {}).get(key) for e in record.events)
"""


def watched(tmp_path, code, **options):
    path, env = tmp_path / "record", live_cards.environment(tmp_path, [H100] * 2, **options)
    job = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), path]
    done = run_hwcfg("run", "--out", path, "--", *job, env=env)
    return done, json.loads(run_hwcfg("explain", path, "--json").stdout)


def test_the_summary_gives_the_use_of_the_jobs_gpu(tmp_path):
    code = """
    set_readings(IDLE, training(energy_mj=None))
    until(lambda record: record.gpus[1].processes and record.samples[-1].gpus[1].busy_ms)
    """
    done, result = watched(tmp_path, code)
    assert done.returncode == 0 and result["ok"], done.stderr
    other, own = result["nodes"][0]["usage"]["gpus"]
    assert (other["used_by_job"], own["used_by_job"]) == (False, True)
    assert own["peak_memory_bytes"] == 40_000 * MIB and own["energy_joules"] > 0
    assert 0 < own["utilization"] <= 0.96 and "peak memory 39.06 GiB" in done.stderr


def test_a_gpu_that_falls_off_the_bus_is_named(tmp_path):
    code = """
    until(has_health("pcie_width"))
    set_readings(IDLE, training())
    until(lambda record: record.gpus[1].processes)
    set_readings(IDLE, training(every_call="!15"))
    until(has_health("lost"))
    sys.exit(3)
    """
    done, result = watched(tmp_path, code)
    assert done.returncode == 3, done.stderr
    assert [(f["id"], f["gpus"]) for f in result["findings"]] == [("gpu-lost", [1])]
    assert "GPU 1 (0000:19:00.0): the GPU has fallen off the bus." in done.stderr


def test_a_wedged_driver_stalls_neither_the_job_nor_the_watcher(tmp_path):
    code = """
    until(has_health("unresponsive"))
    count = len(read_record(sys.argv[1]).samples)
    until(lambda record: len(record.samples) > count)
    print("trained")
    """
    done, result = watched(tmp_path, code, faults={"nvmlInit_v2": "hang"}, HWCFG_GPU_TIMEOUT=0.5)
    assert (done.returncode, done.stdout) == (0, "trained\n"), done.stderr
    assert [finding["id"] for finding in result["findings"]] == ["gpu-driver-unresponsive"]
    assert "The GPU driver stopped answering." in done.stderr
