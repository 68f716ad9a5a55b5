"""A driver that never answers."""

import signal
import subprocess
import sys
import time

import pytest

from hwcfg._base import child
from support import sim
from support.process import environment
from support.sim import H100, T4

SHORT = 0.2
END_THE_HANG = "del os.environ['SIM_FAULTS']; os.environ['HWCFG_GPU_TIMEOUT'] = '60'"


@pytest.mark.parametrize("function", ["nvmlInit_v2", "nvmlDeviceGetMemoryInfo_v2"])
def test_every_call_gives_up_and_the_next_asks_again(on, function):
    code = f"""
        import os
        result = [hwcfg.HardwareConfig(1, 1).device, hwcfg.gpus(), hwcfg.gpu_problems()]
        {END_THE_HANG}
        if not (forked := os.fork()):
            os._exit(len(hwcfg.gpus()))
        result += [os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1]), len(hwcfg.gpus())]
    """
    settings = {"faults": {function: "hang"}, "HWCFG_GPU_TIMEOUT": SHORT}
    device, gpus, (problem,), in_fork, later = on([H100] * 2, code, **settings)
    assert (device, gpus, in_fork, later) == ("cpu", [], 2, 2)
    assert "no answer in 0.2 s (HWCFG_GPU_TIMEOUT" in problem and "reboot" in problem


def test_the_report_and_the_specs_finish(on):
    code = """
        report = hwcfg.report.collect(skip_bench=True)
        result = report["gpus"], report["gpu_problems"], hwcfg.specs.get_machine_specs(0).vram
    """
    faults = {"nvmlInit_v2": "hang"}
    gpus, (problem,), vram = on([H100], code, faults=faults, HWCFG_GPU_TIMEOUT=SHORT)
    assert (gpus, vram) == ([], "0.00 GiB") and "no answer" in problem


def test_a_hang_in_a_call_that_only_specs_makes(on):
    code = """
        import os
        from hwcfg._gpu.survey import specs_of
        result = [specs_of(0)["core_mhz"]]
        os.environ.update(SIM_FAULTS=",nvmlDeviceGetClockInfo=hang", HWCFG_GPU_TIMEOUT="0.5")
        result.append(specs_of(0).get("core_mhz"))
    """
    assert on([H100], code) == [345, None]


def test_stuck_threads_are_capped_and_finished_ones_exit(on):
    code = """
        import os, time
        def threads():
            return len(os.listdir("/proc/self/task")) - 1
        def settle():
            while threads():
                time.sleep(0.01)
        result = [len(hwcfg.gpus())]
        for fault, calls in (("slow", 3), ("hang", 50)):
            settle()
            os.environ["SIM_FAULTS"] = f",nvmlDeviceGetCount_v2={fault}"
            os.environ["HWCFG_GPU_TIMEOUT"] = "0.001"
            result.append(sum(len(hwcfg.gpus()) for _ in range(calls)))
        result.append(threads())
    """
    assert on([H100], code) == [1, 0, 0, 32]


def test_a_childs_timeout_is_cached_for_one_timeout_period(on):
    code = """
        import time
        from hwcfg._base import child
        real, now = child.call, time.monotonic()
        def hang(*arguments, **keywords):
            raise child.ChildTimedOut("gave no answer")
        child.call = hang
        result = [hwcfg.HardwareConfig(1, 1).device]
        child.call = real
        for later in (29, 61):
            time.monotonic = lambda: now + later
            result.append(hwcfg.HardwareConfig(1, 1).device)
    """
    assert on([T4, H100], code) == ["cpu", "cpu", "cuda"]


def test_a_child_that_cannot_start_does_not_blame_the_driver(on):
    code = """
        import sys
        sys.executable = "/nonexistent/python"
        result = hwcfg.HardwareConfig(1, 1).n_gpus, hwcfg.gpus()[0].name, hwcfg.gpu_problems()
    """
    count, first, (problem,) = on([T4, H100], code)
    assert (count, first) == (2, H100.name)
    assert "could not start" in problem and "unconfirmed" in problem and "smi" not in problem


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (answer := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return answer


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("function", "ending"),
    [("nvmlInit_v2", "SIGINT"), ("cuInit", "SIGINT"), ("cuInit", "SIGKILL")],
)
def test_ctrl_c_works_and_a_child_ends_with_its_parent(tmp_path, function, ending):
    log = tmp_path / "calls"
    env = sim.environment([T4, H100], faults={function: "hang"}, log=log, HWCFG_GPU_TIMEOUT=600)
    # A shell's background jobs inherit SIGINT as ignored.
    code = "import hwcfg, signal; signal.signal(2, signal.default_int_handler); hwcfg.gpus()"
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, env=environment(env), stderr=subprocess.PIPE) as script:
        try:
            (stuck,) = wait_until(lambda: sim.calls(log, function))
            script.send_signal(getattr(signal, ending))
            errors = script.communicate(timeout=60)[1]
        finally:
            script.kill()
    assert errors.endswith(b"KeyboardInterrupt\n") == (ending == "SIGINT")
    wait_until(lambda: not is_running(stuck))


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf", "1e9", "3 s"])
def test_a_malformed_deadline(monkeypatch, text):
    monkeypatch.setenv("HWCFG_GPU_TIMEOUT", text)
    with pytest.raises(ValueError, match=f"HWCFG_GPU_TIMEOUT must be .* not '{text}'"):
        child.deadline()


@pytest.mark.parametrize(("text", "seconds"), [("", 30), (" ", 30), (" 2.5\r\n", 2.5)])
def test_a_deadline(monkeypatch, text, seconds):
    monkeypatch.setenv("HWCFG_GPU_TIMEOUT", text)
    assert child.deadline() == seconds
