"""Tests which CUDA Runtime is loaded, and the errors for a missing driver, runtime or GPU."""

import re
import shutil

import pytest

from support import sim
from support.process import evaluate

COPY = """
    import numpy
    from hwcfg.device import cuda_available, ensure_on
    available = cuda_available()
    try:
        result = available, str(ensure_on(numpy.arange(3), "cuda").numpy())
    except (hwcfg.DeviceError, ValueError) as error:
        result = available, str(error)
"""
MAPS = "    result += (open('/proc/self/maps').read(),)"
NO_PATHFINDER = "\n    import sys; sys.modules['cuda.pathfinder'] = None"


def real_runtime():
    return sim.include_folder().parent / "lib" / "libcudart.so.13"


def test_a_missing_driver_is_reported_with_nvidias_real_runtime(tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(b"")  # keeps the loader from finding a real driver
    env = {"LD_LIBRARY_PATH": tmp_path, "HWCFG_CUDART": real_runtime()}
    available, message = evaluate(COPY, env=env)
    assert not available and message.startswith("no NVIDIA driver is installed")


def test_nvidias_real_runtime_is_found_and_its_error_is_reported():
    """The real runtime loads and reports its version, but will not start on a simulated driver."""
    _, message, mapped = evaluate(COPY + MAPS, env=sim.environment([sim.H100]))
    assert str(real_runtime().resolve()) in mapped
    assert "cudaGetDeviceCount failed" in message and "(CUDA error" in message


def test_a_runtime_that_is_already_loaded_comes_first():
    preload = f"\n    import ctypes; ctypes.CDLL({str(sim.library('runtime'))!r})"
    assert evaluate(preload + COPY, env=sim.environment([sim.H100])) == [True, "[0 1 2]"]


@pytest.mark.parametrize(("driver", "chosen"), [(12020, "cuda_runtime"), (13000, "cu13")])
def test_the_driver_version_selects_the_runtime_wheel(tmp_path, driver, chosen):
    """The CUDA 13 wheel is NVIDIA's own. The CUDA 12 wheel contains the simulated runtime."""
    wheel = tmp_path / "nvidia" / "cuda_runtime" / "lib"
    wheel.mkdir(parents=True)
    runtime = sim.library("runtime", defines=("SIM_RUNTIME_VERSION=12080",))
    shutil.copy(runtime, wheel / "libcudart.so.12")
    code = f"\n    import sys; sys.path.append({str(tmp_path)!r}){COPY}{MAPS}"
    available, outcome, mapped = evaluate(
        code, env=sim.environment([sim.H100], cuda_version=driver)
    )
    assert available and set(re.findall(r"nvidia/(\w+)/lib/libcudart", mapped)) == {chosen}
    assert outcome == "[0 1 2]" or chosen == "cu13"


def test_malformed_launcher_variables_do_not_break_copies():
    env = sim.environment([sim.H100], runtime=True, RANK=3, LOCAL_WORLD_SIZE="many")
    assert evaluate(COPY, env=env) == [True, "[0 1 2]"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"runtime": True, "CUDA_VISIBLE_DEVICES": ""}, "no NVIDIA GPU is visible"),
        ({"runtime": True, "cuda_version": 12080}, "supports CUDA 12 at most"),
        ({"cuda_version": 11080}, "update it to 525"),
        ({"HWCFG_CUDART": "absent.so"}, "HWCFG_CUDART names no usable CUDA runtime"),
        ({"HWCFG_CUDART": "libm.so.6"}, "is not a CUDA runtime"),
    ],
)
def test_the_error_says_what_is_missing(settings, words):
    available, message = evaluate(COPY, env=sim.environment([sim.H100], **settings))
    assert not available and words in message


def test_a_missing_runtime_suggests_the_cuda_extra():
    hide = "\n    hwcfg.device._cuda_runtime._LIBRARY_NAMES = {13: 'absent.so'}"
    available, message = evaluate(NO_PATHFINDER + hide + COPY, env=sim.environment([sim.H100]))
    assert not available and "no usable CUDA runtime" in message and "hwcfg[cuda]" in message


def test_a_report_names_a_gpu_that_it_could_not_measure():
    env = sim.environment([sim.H100], runtime=True, faults={"cudaMalloc": 2})
    probes = evaluate("result = hwcfg.report.collect(fast=True)['probes']", env=env)
    assert "out of memory" in probes["gpu0_on_device"]["error"]
