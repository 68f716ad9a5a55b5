"""The GPU monitor, its thread and its C readings, on the simulated NVML and on AMD's files."""

import os
import textwrap

import pytest

from hwcfg._gpu.vendors.amd import Amd
from hwcfg._gpu.vendors.meter import ACTIVITY, COUNTERS, PROCESSES, Reading
from support import live_cards, roots, sim
from support.process import evaluate
from support.sim import H100, L4, MIB

# The record's clock runs 50 times as fast as the real one.
PRELUDE = """
import os, sys, threading, time
from hwcfg._watch.gpu_monitor import GpuMonitor
from hwcfg._watch.record import Gpu, GpuHealth, Header, Record, Remark
from support.live_cards import IDLE, set_readings, training

start, record, usage = time.monotonic(), Record(Header("", 0, False, "")), ()

def clock():
    return 50 * (time.monotonic() - start)

def watch(**options):
    global monitor
    monitor = GpuMonitor(clock, lambda: {os.getpid(): 7}, interval=0.02, **options)

def take(polled):
    global usage
    usage, entries = polled
    for entry in entries:
        record.add(entry)

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, (usage, record.gpus, record.events)
        time.sleep(0.02)
        take(monitor.poll())

def healths(key):
    return [e.card[key] for e in record.events if isinstance(e, GpuHealth) and key in e.card]
"""


def run(tmp_path, cards, code, **options):
    env = live_cards.environment(tmp_path, cards, **{"HWCFG_GPU_TIMEOUT": 86400, **options})
    return evaluate(PRELUDE + textwrap.dedent(code), env=env)


def test_it_reads_the_cards_and_finds_the_jobs_own_without_starting_cuda(tmp_path):
    code = """
    watch()
    until(lambda: len(healths("index")) == 2)
    set_readings(training(os.getppid(), busy=50), training())
    until(lambda: record.gpus[0].processes and usage[0].busy_ms and usage[1].busy_ms)
    result = [[*record.gpus.values()], usage, [m for m in sys.modules if "_preflight" in m]]
    """
    # With two models, detection would ask CUDA for their order. The faster card comes first.
    gpus, usage, imported = run(tmp_path, [L4, H100], code, log=tmp_path / "log")
    assert [gpu[:4] for gpu in gpus] == [
        [0, H100.name, "0000:19:00.0", H100.total_bytes],
        [1, L4.name, "0000:18:00.0", L4.total_bytes],
    ]
    assert gpus[0][4] > 0 and gpus[0][5] == [7] and gpus[1][4:6] == [None, []]
    assert usage[0][3:6] == [40_000 * MIB, 40_000 * MIB, 600_000]
    assert imported == [] and sim.calls(tmp_path / "log", "cuInit") == []


def test_a_mig_slice_has_its_own_memory_and_no_known_use(tmp_path):
    code = """
    from support import sim
    path = os.environ["SIM_HEALTH_FILE"]
    with open(path, "a") as file:
        file.write(f"{sim.uuid_of(0, 1)} used_mib=900 processes=1 first_pid={os.getpid()} ;")
    watch()
    until(lambda: usage and record.gpus[0].processes and clock() > 5)
    result = [record.gpus[0].name, usage[0]._asdict()]
    """
    card = H100.but(slices=(("2g.20gb", 20096), ("1g.10gb", 9984)))
    name, usage = run(tmp_path, [card], code, CUDA_VISIBLE_DEVICES=sim.uuid_of(0, 1))
    assert name.endswith("MIG 1g.10gb") and usage["memory_bytes"] == 900 * MIB
    assert (usage["measured_ms"], usage["power_mw"], usage["energy_mj"]) == (0, None, None)


def test_each_reading_of_nvml_and_its_fallbacks(tmp_path):
    code = """
    from hwcfg._gpu.vendors.nvidia import Nvidia
    (meter,) = Nvidia.meters(masks=True)
    def read(**changes):
        set_readings(training(50, **changes))
        return [meter.read(part) for part in range(3)]
    result = [
        read(mps_client=60, volatile_uncorrected=2),
        read(every_call="!15"),
        read(busy=None, power_mw="!4", energy_mj=None, processes=None, reasons=None),
        read(processes=300)[2],
        [read(reasons=bits)[0].slowdowns for bits in (0x7, 0x8, 0x40, 0x80, 0x20)],
    ]
    """
    newer = ("nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetCurrentClocksEventReasons")
    full, lost, unknown, crowded, slowdowns = run(
        tmp_path, [H100.but(reserved_mib=0)], code, without=newer
    )
    assert [Reading(*part) for part in full] == [
        Reading(busy_percent=95, memory_bytes=40_000 * MIB, power_mw=600_000, slowdowns=0),
        Reading(energy_mj=5_000_000, ecc_uncorrected=2),
        Reading(pids=[50, 60]),
    ]
    assert [Reading(*part) for part in lost] == [Reading(error=15)] * 3
    assert [Reading(*part) for part in unknown] == [
        Reading(memory_bytes=40_000 * MIB),
        Reading(ecc_uncorrected=0),
        Reading(),
    ]
    assert Reading(*crowded).pids is None and slowdowns == [0, 1, 2, 4, 8]


def test_a_driver_that_hangs_is_reported_once_and_holds_one_thread(tmp_path):
    code = """
    set_readings(training())
    watch()
    until(lambda: usage and usage[0].measured_ms)
    set_readings(training(every_call="hang"))
    until(lambda: healths("unresponsive"))
    before, hung_at = usage[0], clock()
    until(lambda: clock() > hung_at + 30)
    during, threads = usage[0], len(os.listdir("/proc/self/task"))
    set_readings(training())
    until(lambda: usage[0].measured_ms > before.measured_ms)
    unmeasured = clock() - usage[0].measured_ms / 1000
    result = [healths("unresponsive"), before == during, during.power_mw, threads, unmeasured > 50]
    """
    assert run(tmp_path, [H100], code, HWCFG_GPU_TIMEOUT=30) == [[True, False], True, None, 2, True]


def test_a_driver_that_hangs_from_the_start_blocks_no_call(tmp_path):
    code = """
    watch()
    until(lambda: record.events)
    take(monitor.finish(600))
    result = [usage, [event.card for event in record.events], len(os.listdir("/proc/self/task"))]
    """
    result = run(tmp_path, [H100], code, faults={"nvmlInit_v2": "hang"}, HWCFG_GPU_TIMEOUT=5)
    assert result == [[], [{"unresponsive": True}], 2]


def test_finish_sees_the_fault_that_ended_the_job(tmp_path):
    code = """
    set_readings(training())
    watch()
    until(lambda: record.gpus and record.gpus[0].processes and healths("index"))
    set_readings(training(recovery=1))
    take(monitor.finish(60))
    result = [healths("recovery_action"), threading.active_count()]
    """
    assert run(tmp_path, [H100], code) == [["none", "gpu-reset"], 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"faults": {"nvmlInit_v2": 18}}, "NVML did not start (error 18, version-mismatch)"),
        ({"HWCFG_GPU_TIMEOUT": "soon"}, "HWCFG_GPU_TIMEOUT must be a number of seconds"),
    ],
)
def test_it_says_why_it_cannot_watch(tmp_path, options, words):
    code = "watch(); until(lambda: record.events); result = record.events[0].text"
    assert run(tmp_path, [H100], code, **options).startswith(f"The GPUs are not watched: {words}")


def amd_meters(tmp_path, files, *gpus):
    root = roots.write_files(tmp_path, roots.kfd(*gpus) | files)
    return Amd.meters(masks=False, root=os.fsencode(root))


CARD, KFD = "sys/class/drm/renderD128/device", "sys/class/kfd/kfd"
AMD_FILES = {
    f"{CARD}/gpu_busy_percent": 87,
    f"{CARD}/mem_info_vram_used": 5 << 30,
    f"{CARD}/hwmon/hwmon4/power1_input": 250_000_000,
    f"{CARD}/hwmon/hwmon4/energy1_input": 9_000_000,
    f"{KFD}/topology/nodes/1/gpu_id": 111,
    f"{KFD}/topology/nodes/2/gpu_id": 222,
    f"{KFD}/proc/50/vram_111": 4096,
    f"{KFD}/proc/50/vram_222": 0,
}


def test_amd_readings_come_from_sysfs(tmp_path):
    first, second = amd_meters(tmp_path, AMD_FILES, {}, {})
    assert first.read(ACTIVITY) == Reading(busy_percent=87, memory_bytes=5 << 30, power_mw=250_000)
    assert first.read(COUNTERS) == Reading(energy_mj=9000)
    assert (first.read(PROCESSES).pids, second.read(PROCESSES).pids) == ([50], [])
    assert second.read(ACTIVITY) == second.read(COUNTERS) == Reading()


def test_an_amd_partition_is_not_given_the_whole_cards_figures(tmp_path):
    partitions = ({"gfx_target_version": 90402, "location_id": 0x1000 + n} for n in range(2))
    first, _ = amd_meters(tmp_path, AMD_FILES, *partitions)
    assert first.read(ACTIVITY) == Reading() and first.read(PROCESSES).pids == [50]
