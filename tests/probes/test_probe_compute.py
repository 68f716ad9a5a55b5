"""Tests the probe of arithmetic from Python. tests/c/test_multipliers.c tests its verification."""

from unittest import mock

import numpy
import pytest

import hwcfg
from hwcfg import _core
from hwcfg._measure import compute
from hwcfg.report import probe_compute
from support.arithmetic import FEATURES

PLAN = ((-1,), 2, 0, 10**11, True)
KERNELS = [
    (dtype, index, name)
    for dtype in compute.BYTES_PER_ELEMENT
    for index, name in enumerate(_core.compute_kernels(dtype)[0])
]


@pytest.mark.parametrize(("dtype", "index", "name"), KERNELS)
def test_each_kernel_of_this_build_gives_the_right_sums(dtype, index, name):
    result = _core.probe_compute(PLAN, dtype, index, 1)
    assert (result["kernel"], len(result["kept"])) == (name, 2)
    assert result["least"] > 0


@pytest.mark.parametrize("threads", [1, numpy.int64(2)])
def test_every_cpu_has_a_plausible_float32_rate(threads):
    """No core does more than 64 FLOPs a cycle, or runs at 7 GHz."""
    rate = probe_compute(threads=threads)
    assert type(rate) is float
    assert 0 < rate < 64 * 7 * threads


@pytest.mark.parametrize("dtype", FEATURES)
def test_a_format_has_a_rate_only_if_the_cpu_has_its_instructions(dtype):
    kernels, unmeasured = _core.compute_kernels(dtype)
    if unmeasured and not kernels:
        pytest.skip(f"this build has no kernel for {unmeasured}")
    assert (probe_compute(dtype) is None) == FEATURES[dtype].isdisjoint(hwcfg.cpu().features)


def test_a_format_that_the_cpu_lacks_gives_none(monkeypatch):
    monkeypatch.setattr(_core, "compute_kernels", lambda _: ([], None))
    assert probe_compute("bfloat16") is None
    result = compute.peak_rate("bfloat16", [-1], 1, 0).try_burst().result()
    assert (result["value"], result["error"]) == (None, "this CPU has no bfloat16 instructions")


def test_a_format_that_only_the_probe_lacks_is_an_error(monkeypatch):
    monkeypatch.setattr(_core, "compute_kernels", lambda _: ([], "SVE"))
    with pytest.raises(OSError, match="int8 with SVE"):
        probe_compute("int8")


def test_a_rate_is_flagged_if_the_cpu_has_faster_instructions(monkeypatch):
    kernels = _core.compute_kernels("float32")[0]
    monkeypatch.setattr(_core, "compute_kernels", lambda _: (kernels, "SME"))
    result = compute.peak_rate("float32", [-1], 1, 0).measure()
    assert "below_peak" in result["flags"]
    assert result["setup"]["unmeasured"] == "SME"
    assert result["setup"]["kernel"] in kernels


def test_the_dtype_may_be_torchs_and_each_thread_gets_a_cpu(monkeypatch):
    torch = pytest.importorskip("torch")
    probe = mock.Mock(wraps=_core.probe_compute)
    monkeypatch.setattr(_core, "probe_compute", probe)
    assert probe_compute(torch.float32, threads=3) > 0
    plan, dtype, *_ = probe.call_args.args
    assert (len(plan[0]), dtype) == (3, "float32")


@pytest.mark.parametrize("dtype", ["float16", "FLOAT32", "", "int8\0", None, 32, b"int8", ["int8"]])
def test_a_wrong_dtype_is_named(dtype):
    with pytest.raises(ValueError, match="dtype must be one of float32, bfloat16, int8") as error:
        probe_compute(dtype)
    assert repr(dtype) in str(error.value)


@pytest.mark.parametrize("threads", [0, -3, 10**30, float("nan")])
def test_a_wrong_count_is_named_even_if_the_cpu_lacks_the_format(monkeypatch, threads):
    monkeypatch.setattr(_core, "compute_kernels", lambda _: ([], None))
    with pytest.raises(ValueError, match=f"threads must be .*not {threads}"):
        probe_compute("bfloat16", threads=threads)


@pytest.mark.parametrize("threads", [1.5, "2", True, None])
def test_a_count_must_be_a_whole_number(threads):
    with pytest.raises(TypeError, match="threads"):
        probe_compute(threads=threads)


@pytest.mark.parametrize(
    "arguments", [("float64", 0, 1), ("float32", -1, 1), ("float32", 0, 0), ("float32", 1, 99)]
)
def test_c_refuses_a_kernel_that_is_not_in_its_list(arguments):
    with pytest.raises(ValueError):
        _core.probe_compute(PLAN, *arguments)
