import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwcfg
from hwcfg.device import CudaTensor, DevicePlacement, cuda_available, ensure_on
from support import cuda
from support.cuda import noise
from support.process import evaluate

pytestmark = pytest.mark.gpu
DTYPES = ["?", *"bBhHiIqQefdgFD", "M8[ns]", "m8[s]", "S3", "U2", "V5", ">i4", ">f8", ">c8", ">U2"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]
MIB = 1 << 20


@st.composite
def arrays(draw):
    """Draws a view of random bytes that may be sliced, reversed, transposed and broadcast."""
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(st.lists(st.integers(0, 6), max_size=3)) + draw(st.sampled_from([[], [97, 41]]))
    size = int(np.prod(shape)) * dtype.itemsize
    array = np.ndarray(shape, dtype, noise(size + 1, draw(st.integers(0, 9))), offset=1)
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 2, -1, -3]))) for _ in shape]
    array = array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


def bits(array):
    """Returns the raw bytes. NumPy's own copy of a long double may skip its padding bytes."""
    return array.view(f"V{array.itemsize}").tobytes()


@settings(max_examples=400)
@given(arrays())
def test_round_trips_are_exact(array):
    tensor = ensure_on(array, "cuda")
    expected = array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder())
    assert (tensor.shape, tensor.dtype, tensor.nbytes) == (
        array.shape,
        expected.dtype,
        array.nbytes,
    )
    back = ensure_on(tensor, "cpu")
    assert (back.shape, back.dtype, bits(back)) == (array.shape, expected.dtype, bits(expected))


@pytest.mark.parametrize("size", [65536, 65537, 3 * MIB - 1, 40 * MIB + 3])
def test_the_source_may_change_once_the_call_returns(size):
    source = noise(size)
    expected, tensor = source.tobytes(), ensure_on(source, "cuda")
    source[:] = 0
    others = [ensure_on(noise(size, seed), "cuda") for seed in (1, 2)]
    assert tensor.numpy().tobytes() == expected
    assert others[0].numpy().tobytes() == noise(size, 1).tobytes()


def test_a_big_endian_array_keeps_its_values():
    assert ensure_on(np.array([1.5, -2], ">f4"), "cuda").numpy().tolist() == [1.5, -2]


def test_a_read_only_mapped_file(tmp_path):
    noise(5 * MIB).tofile(tmp_path / "weights")
    mapped = np.memmap(tmp_path / "weights", np.uint16, "r", offset=6)
    assert np.array_equal(ensure_on(mapped, "cuda").numpy(), mapped)


def test_pinned_and_partly_pinned_sources():
    source = noise(4 * MIB)
    ensure_on(source[:1], "cuda")
    with cuda.pinned(source[: 2 * MIB]):
        for part in (source[: 2 * MIB], source[MIB:], source):
            assert np.array_equal(ensure_on(part, "cuda").numpy(), part)


def test_more_than_4_gib():
    rows = np.arange(4200, dtype=np.uint32).astype(np.uint8)[:, None] | 1
    tensor = ensure_on(np.broadcast_to(rows, (4200, MIB)), "cuda")
    assert tensor.nbytes == 4200 * MIB > 1 << 32
    back = tensor.numpy()
    assert np.array_equal(back[:, ::4093], np.broadcast_to(rows, (4200, 257)))


def test_a_tensor_already_on_the_target_is_returned_as_it_is():
    array = np.float32([1, 2])
    tensor = ensure_on(array, DevicePlacement("cuda"))
    assert cuda_available() and isinstance(tensor, CudaTensor)
    assert tensor.placement == DevicePlacement("cuda", 0)
    assert ensure_on(tensor, "cuda:0") is tensor and ensure_on(array, "cpu") is array
    assert repr(tensor) == "CudaTensor(shape=(2,), dtype=float32, device='cuda:0')"
    with pytest.raises(TypeError, match=r"numpy\(\)"):
        np.asarray(tensor)


def test_copies_do_not_change_the_current_gpu():
    source = noise(3 * MIB)
    tensor = ensure_on(source, "cuda")
    before = cuda.current_device(), cuda.fetch("cuCtxGetCurrent")
    for gpu in reversed(hwcfg.gpus()):
        tensor = ensure_on(tensor, f"cuda:{gpu.index}")
        assert tensor.placement.gpu == gpu.index and np.array_equal(tensor.numpy(), source)
        assert (cuda.current_device(), cuda.fetch("cuCtxGetCurrent")) == before


def test_a_missing_gpu_and_an_oversized_tensor_raise():
    with pytest.raises(hwcfg.DeviceError, match="there is no cuda:99"):
        ensure_on(noise(1), "cuda:99")
    with pytest.raises(hwcfg.OutOfMemoryError, match="cuda:0 is out of memory"):
        ensure_on(np.broadcast_to(noise(1), 1 << 50), "cuda")
    assert ensure_on(np.int8(7), "cuda").numpy() == 7


def test_the_report_measures_copies_and_does_not_start_cuda():
    code = """
        import ctypes
        probes = hwcfg.report.collect(fast=True)["probes"]
        result = probes, ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    """
    probes, status = evaluate(code, env={"CUDA_VISIBLE_DEVICES": hwcfg.gpus()[0].uuid})
    assert status == 3  # CUDA_ERROR_NOT_INITIALIZED
    for direction in ("host_to_device", "device_to_host", "on_device"):
        result = probes[f"gpu0_{direction}"]
        assert result["error"] is None and result["value"] > 0
        assert result.keys() == probes["bandwidth_l2"].keys()
