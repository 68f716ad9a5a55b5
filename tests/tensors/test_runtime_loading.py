"""What a copy says when the driver, the runtime or the GPU is missing."""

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


def test_no_driver_beside_nvidias_real_runtime(tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(b"")  # stops the loader short of any real driver
    env = {"LD_LIBRARY_PATH": tmp_path, "HWCFG_CUDART": real_runtime()}
    available, message = evaluate(COPY, env=env)
    assert not available and message.startswith("no NVIDIA driver is installed")


def test_nvidias_real_runtime_is_found_and_its_refusal_is_passed_on():
    """It has every symbol and gives its version, but will not start over a simulated driver."""
    _, message, mapped = evaluate(COPY + MAPS, env=sim.environment([sim.H100]))
    assert str(real_runtime().resolve()) in mapped
    assert "cudaGetDeviceCount failed" in message and "(CUDA error" in message


def test_a_runtime_that_is_already_loaded_comes_first():
    preload = f"\n    import ctypes; ctypes.CDLL({str(sim.library('runtime'))!r})"
    assert evaluate(preload + COPY, env=sim.environment([sim.H100])) == [True, "[0 1 2]"]


@pytest.mark.parametrize(("driver", "chosen"), [(12020, "cuda_runtime"), (13000, "cu13")])
def test_the_driver_chooses_between_two_wheels(tmp_path, driver, chosen):
    """The wheel of CUDA 13 is NVIDIA's own, and that of CUDA 12 holds the simulated runtime."""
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


def test_a_launchers_stray_variables_do_not_matter():
    env = sim.environment([sim.H100], runtime=True, RANK=3, LOCAL_WORLD_SIZE="many")
    assert evaluate(COPY, env=env) == [True, "[0 1 2]"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"runtime": True, "CUDA_VISIBLE_DEVICES": ""}, "no NVIDIA GPU is visible"),
        ({"runtime": True, "cuda_version": 12080}, "runs CUDA 12 at most"),
        ({"cuda_version": 11080}, "update it to 525"),
        ({"HWCFG_CUDART": "absent.so"}, "HWCFG_CUDART names no usable CUDA runtime"),
        ({"HWCFG_CUDART": "libm.so.6"}, "is no CUDA runtime"),
    ],
)
def test_what_is_missing_is_named(settings, words):
    available, message = evaluate(COPY, env=sim.environment([sim.H100], **settings))
    assert not available and words in message


def test_no_runtime_names_the_extra():
    hide = "\n    from hwcfg.device import _cuda_runtime; _cuda_runtime._NAMES = {13: 'absent.so'}"
    available, message = evaluate(NO_PATHFINDER + hide + COPY, env=sim.environment([sim.H100]))
    assert not available and "no usable CUDA runtime" in message and "hwcfg[cuda]" in message


def test_a_report_names_a_gpu_that_it_could_not_measure():
    env = sim.environment([sim.H100], runtime=True, faults={"cudaMalloc": 2})
    probes = evaluate("result = hwcfg.report.collect(fast=True)['probes']", env=env)
    assert "out of memory" in probes["gpu0_on_device"]["error"]
