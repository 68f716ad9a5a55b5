"""Loads checkpoints into host memory, and compares the results with the safetensors library's."""

import copy
import gc
import os
import pickle
import threading
import weakref

import numpy as np
import pytest
import safetensors

from hwcfg.device import _reading, ensure_on, ensure_on_cached, load_weights, open_weights
from support import REPOSITORY, checkpoints
from support.checkpoints import BITS, bits_by_safetensors, saved, sharded, write_index
from support.process import evaluate

MIB = 1 << 20
SHARDS = {
    "model-00001-of-00002.safetensors": {"b": ("F32", [3]), "a": ("BF16", [2, 2])},
    "model-00002-of-00002.safetensors": {"c": ("I8", [5])},
}


def bits(tensors):
    return {name: ensure_on(tensor, "cpu").tobytes() for name, tensor in tensors.items()}


def test_loaded_bytes_match_the_safetensors_library(tmp_path):
    for contents in checkpoints.random_files(200):
        check_against_safetensors(tmp_path / "w.safetensors", contents)
        (tmp_path / "w.safetensors").unlink()


def check_against_safetensors(path, contents):
    path.write_bytes(contents)
    loaded, opened = load_weights(path, "cpu"), open_weights(path)
    assert bits(loaded) == bits(opened) == bits_by_safetensors(path)
    for name, fields in safetensors.deserialize(contents):
        array, lazy = loaded[name], opened[name]
        assert array.flags.writeable and array.ctypes.data % array.itemsize == 0
        assert (lazy.shape, lazy.dtype, lazy.nbytes) == (array.shape, array.dtype, array.nbytes)
        if BITS[fields["dtype"]] >= 8:
            assert (list(array.shape), array.itemsize * 8) == (
                fields["shape"],
                BITS[fields["dtype"]],
            )


@pytest.mark.parametrize("padding", [0, 3])
def test_torch_takes_every_type_without_a_copy(tmp_path, padding):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    tensors = {dtype: (dtype, [3, 4]) for dtype in BITS if not dtype.startswith("F6")}
    tensors |= {"empty": ("BF16", [0, 2]), "scalar": ("BF16", [])}
    path = saved(tmp_path / "model.safetensors", tensors, padding=padding)
    expected = load_file(path)
    for name, array in load_weights(path, torch.device("cpu")).items():
        tensor, theirs = torch.from_dlpack(array), expected[name]
        assert (tensor.dtype, tensor.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (tensor, theirs)))
        assert tensor.data_ptr() == array.ctypes.data or name == "empty"


def test_bfloat16_and_float8_need_no_ml_dtypes(tmp_path):
    path = saved(tmp_path / "m.safetensors", {"a": ("BF16", [2, 3]), "b": ("F8_E4M3", [4])})
    code = f"""
        import sys; sys.modules["ml_dtypes"] = None
        from support import dlpack
        result = []
        for array in hwcfg.device.load_weights({str(path)!r}, "cpu").values():
            seen = dlpack.consume(array[1:].__dlpack__()).tensor
            result.append([seen.code, seen.bits, seen.data - array.ctypes.data])
            try:
                result.append(str(array + array))
            except TypeError:
                pass
    """
    assert evaluate(code, cwd=REPOSITORY / "tests") == [[4, 16, 6], [10, 8, 1]]


def test_a_bfloat16_result_is_still_a_numpy_array(tmp_path):
    import ml_dtypes

    plain = np.array([[1, 2], [3, -4]], ml_dtypes.bfloat16)
    header = {"w": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}}
    (tmp_path / "w.safetensors").write_bytes(checkpoints.framed(header, plain.tobytes()))
    array = same = load_weights(tmp_path, "cpu")["w"]
    assert isinstance(array, np.ndarray) and array.dtype == plain.dtype
    assert type(array.sum()) is type(plain.sum()) and (array == plain).all() is np.True_
    assert np.from_dlpack(array.astype("f4")).tolist() == [[1, 2], [3, -4]]
    assert type(pickle.loads(pickle.dumps(array))) is np.ndarray
    assert copy.deepcopy(array).T.__dlpack__() and (array * array).__dlpack__()
    array += plain
    assert array is same and array.tolist() == [[2, 4], [6, -8]]


def test_the_path_may_be_a_folder_an_index_or_a_shard(tmp_path):
    folder = sharded(tmp_path / "my modèl", SHARDS)
    expected = bits_by_safetensors(*folder.glob("*.safetensors"))
    for path in (folder, str(folder / "model.safetensors.index.json")):
        assert bits(load_weights(path, "cpu")) == bits(open_weights(path)) == expected
    assert list(load_weights(folder, "cpu")) == list(open_weights(folder)) == ["b", "a", "c"]
    assert list(load_weights(folder / "model-00002-of-00002.safetensors", "cpu")) == ["c"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(tmp_path, encoding):
    index = sharded(tmp_path, SHARDS) / "model.safetensors.index.json"
    index.write_text(index.read_text(), encoding, newline="\r\n")
    assert len(load_weights(tmp_path, "cpu")) == 3


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", "consolidated.safetensors"],
        ["Adapter.SafeTensors", "._Adapter.SafeTensors"],
        ["model-00001-of-00001.safetensors"],
    ],
)
def test_which_file_of_a_folder_is_loaded(tmp_path, names):
    for name in names:
        saved(tmp_path / name, {name: ("U8", [1])})
    assert list(load_weights(tmp_path, "cpu")) == names[:1]


@pytest.mark.parametrize("overlay", ["model-overlay-00001.safetensors", "a-fix.safetensors"])
def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path, overlay):
    """The overlay's name sorts after the shard's, or before it."""
    first, both = "model-00001-of-00001.safetensors", {"a": ("F32", [3]), "b": ("F32", [3])}
    sharded(tmp_path, {first: both, overlay: {"b": both["b"]}})
    old, new = bits_by_safetensors(tmp_path / first), bits_by_safetensors(tmp_path / overlay)
    assert old["b"] != new["b"]
    assert bits(load_weights(tmp_path, "cpu")) == bits(open_weights(tmp_path)) == old | new
    write_index(tmp_path, {"b": overlay, "a": first})
    assert bits(load_weights(tmp_path, "cpu")) == old | new


def fp16_variant(folder):
    files = [f"model.fp16-0000{n}-of-00002.safetensors" for n in (1, 2)]
    sharded(folder, dict(zip(files, SHARDS.values(), strict=True)))
    (folder / "model.safetensors.index.json").rename(folder / "model.safetensors.index.fp16.json")
    return bits_by_safetensors(*folder.glob("*.safetensors"))


def test_a_folder_with_only_a_variant_index_loads(tmp_path):
    expected = fp16_variant(tmp_path)
    assert bits(load_weights(tmp_path, "cpu")) == bits(open_weights(tmp_path)) == expected
    # Downloading "*.json" also fetches the indexes of variants whose shards were not downloaded.
    write_index(tmp_path, {"a": "model.bf16.safetensors"}, "model.safetensors.index.bf16.json")
    assert bits(load_weights(tmp_path, "cpu")) == expected


def test_a_variant_is_not_confused_with_another_checkpoint_in_its_folder(tmp_path):
    fp16_variant(tmp_path)
    saved(tmp_path / "model.bf16.safetensors", {"other": ("U8", [1])})
    with pytest.raises(
        ValueError, match=r"pass the path of one: .*index\.fp16\.json', 'model\.bf16\."
    ):
        load_weights(tmp_path, "cpu")
    sharded(tmp_path, {"model-00001-of-00002.safetensors": {"plain": ("U8", [1])}})
    assert list(load_weights(tmp_path, "cpu")) == ["plain"]


@pytest.mark.linux
def test_the_symlinks_of_the_hugging_face_cache_are_followed(tmp_path):
    blobs, snapshot = sharded(tmp_path / "blobs", SHARDS), tmp_path / "snapshots" / "0123abc"
    expected = bits_by_safetensors(*blobs.glob("*.safetensors"))
    snapshot.mkdir(parents=True)
    for n, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / f'{n:040}').name}")
    for path in (snapshot, snapshot / "model.safetensors.index.json"):
        assert bits(load_weights(path, "cpu")) == expected


def test_a_function_places_or_skips_each_tensor(tmp_path):
    expected = bits_by_safetensors(*sharded(tmp_path, SHARDS).glob("*.safetensors"))
    assert bits(load_weights(tmp_path, {"a": "cpu"}.get)) == {"a": expected["a"]}
    assert load_weights(tmp_path, lambda name: None) == {}


def test_progress_rises_to_the_size_of_the_selected_tensors(tmp_path):
    calls, path = [], checkpoints.sparse(tmp_path / "w.safetensors", 9 * MIB + 1, 5, 7)
    load_weights(path, {"w0": "cpu", "w2": "cpu"}.get, progress=lambda *pair: calls.append(pair))
    assert calls == sorted(calls) and calls[-1] == (9 * MIB + 8, 9 * MIB + 8)


def test_progress_includes_the_devices_that_are_already_filled():
    """One device has all of its 3 bytes, and the next still lacks its 1 byte, so 3/4 is done."""
    second_started, reported, fractions = threading.Event(), threading.Event(), []

    def stall_until_reported(progress):
        second_started.set()
        assert reported.wait(30)

    def report(fraction):
        if second_started.is_set():
            fractions.append(fraction)
            reported.set()

    first = _reading.PendingRead({}, lambda progress: None, size=3)
    second = _reading.PendingRead({}, stall_until_reported, size=1)
    _reading.run_reads([first, second], report)
    assert set(fractions) == {0.75}


def test_a_small_tensor_does_not_keep_its_large_neighbours_in_memory(tmp_path):
    loaded = load_weights(checkpoints.sparse(tmp_path / "w.safetensors", 2 * MIB, 64), "cpu")
    memory = weakref.ref(loaded.pop("w0").base)
    assert memory() is None and not loaded["w1"].any()


@pytest.mark.linux
def test_open_weights_reads_nothing_and_closes_its_files(tmp_path):
    path = checkpoints.sparse(tmp_path / "w.safetensors", 1 << 40, 3)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    weights = open_weights(path)
    assert weights["w0"].nbytes == 1 << 40
    assert ensure_on_cached(weights["w1"], "cpu", None, "w1").tolist() == [0, 0, 0]
    with pytest.raises(TypeError, match="ensure_on"):
        np.asarray(weights["w1"])
    del weights
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.linux
def test_a_file_that_is_replaced_while_open_keeps_its_old_bits(tmp_path):
    path = saved(tmp_path / "w.safetensors", {"w": ("U8", [9000])})
    weights, expected = open_weights(path), bits_by_safetensors(path)
    saved(tmp_path / "new", {"w": ("U8", [9000])}, seed=1).replace(path)
    assert bits(weights) == expected


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((3, "cpu"), {}, TypeError, "path"),
        ((".", None), {}, TypeError, "target"),
        ((".", lambda name: 1.5), {}, TypeError, "target of 'b'"),
        ((".", "cpu"), {"progress": True}, TypeError, "progress"),
        (("./absent", "cpu"), {}, FileNotFoundError, "absent"),
    ],
)
def test_an_error_names_the_wrong_argument(tmp_path, monkeypatch, arguments, options, error, words):
    monkeypatch.chdir(sharded(tmp_path, SHARDS))
    with pytest.raises(error, match=words):
        load_weights(*arguments, **options)
