"""A bad checkpoint gets an error that names the file and the cause, before any large allocation."""

import os
import random
import tracemalloc

import numpy as np
import pytest

import hwcfg
from fuzz import safetensors_header
from hwcfg.device import ensure_on, load_weights, open_weights
from support.checkpoints import encoded, framed, saved, sharded, sparse, write_index
from support.disk import disk_bytes, evict

GOOD = encoded({"a": ("F32", [4]), "b": ("U8", [3])})
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
ONE = {"w": ("U8", [1])}


def tensor(start, end, shape=None, dtype="U8"):
    shape = [end - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


FAULTS = {
    "empty": (b"", "truncated"),
    "cut in the length": (GOOD[:5], "truncated"),
    "cut in the header": (GOOD[:30], "truncated"),
    "cut in the data": (GOOD[:-1], "'b' lies past the end"),
    "bytes left over": (GOOD + b"\n", "last 1 bytes belong to no tensor"),
    "overlap": (framed({"a": tensor(0, 4), "b": tensor(2, 6)}, bytes(6)), "'a' and 'b' overlap"),
    "gap": (framed({"a": tensor(0, 2), "b": tensor(4, 6)}, bytes(6)), "before tensor 'b'"),
    "out of range": (framed({"a": tensor(0, 1 << 40)}, bytes(6)), "past the end"),
    "backward": (framed({"a": tensor(4, 0, [4])}, bytes(4)), "does not fit"),
    "negative": (framed({"a": tensor(-4, 0, [4])}), "data_offsets"),
    "wrong size": (framed({"a": tensor(0, 4, [2], "F32")}, bytes(4)), "does not fit"),
    "half a byte": (framed({"a": tensor(0, 1, [3], "F4")}, bytes(1)), "does not fit"),
    "wraps to zero": (framed({"a": tensor(0, 0, [1 << 32, 1 << 32])}), "overflows"),
    "empty and huge": (framed({"a": tensor(0, 0, [0, 1 << 62], "F64")}), "overflows"),
    "fraction": (framed({"a": tensor(0, 1, [1.0])}, bytes(1)), "shape"),
    "boolean": (framed({"a": tensor(0, 1, [True])}, bytes(1)), "shape"),
    "33 dimensions": (framed({"a": tensor(0, 1, [1] * 33)}, bytes(1)), "up to 32"),
    "dtype": (framed({"\x1b[2J": tensor(0, 1, dtype="f32")}, bytes(1)), "unknown dtype 'f32'"),
    "no object": (framed({"a": 1}), "'a' is not a JSON object"),
    "a list": (framed([]), "not a JSON object"),
    "a name twice": (framed(b'{"a": {}, "a": {}}'), "'a' appears twice"),
    "not UTF-8": (framed(b'{"\xff": 1}'), "not valid"),
    "nested": (framed(b"[" * 200_000), "nested too deeply"),
    "too many values": (framed(b"[" + b"[]," * 2_000_000), "4,000,000 values"),
    "Git LFS": (POINTER, "git lfs pull"),
    "torch.save": (b"PK\x03\x04\x00\x00\x08\x08" + bytes(99), "not a safetensors file"),
}


def load_error(path, error=ValueError, max_bytes=16 << 20):
    tracemalloc.start()
    try:
        with pytest.raises(error) as caught:
            load_weights(path, "cpu")
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_malformed_file_is_rejected(tmp_path, fault):
    path, (contents, words) = tmp_path / "model.safetensors", FAULTS[fault]
    path.write_bytes(contents)
    message = load_error(tmp_path)
    assert message.startswith(f"{path}: ") and words in message
    with pytest.raises(ValueError, match=words):
        open_weights(path)


def test_a_header_over_100_mb_is_rejected(tmp_path):
    with (tmp_path / "w.safetensors").open("wb") as file:
        file.write((100_000_001).to_bytes(8, "little"))
        file.truncate(200_000_000)
    assert "w.safetensors: not a safetensors file" in load_error(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["../w.safetensors", "x/../../w.safetensors", "..\\w.safetensors", "C:w", "", "w\0", None],
)
def test_a_shard_name_outside_the_folder_is_rejected(tmp_path, name):
    outside, folder = saved(tmp_path / "w.safetensors", ONE), tmp_path / "model"
    (folder / "x").mkdir(parents=True)
    write_index(folder, {"w": str(outside) if name is None else name})
    message = load_error(folder)
    assert "model.safetensors.index.json: the shard" in message and "within this folder" in message


@pytest.mark.parametrize(
    ("weight_map", "words"),
    [
        (
            {"w": "1.safetensors", "v": "3.safetensors"},
            "index.json: the shard '3.safetensors' is missing",
        ),
        ({"u": "1.safetensors", "v": "2.safetensors"}, "2.safetensors: tensor 'w' is also in"),
        ({"v": "1.safetensors"}, "1.safetensors: lacks 'v'"),
        ({"w": 1}, "index.json: needs a weight_map"),
        ({}, "index.json: needs a weight_map"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(tmp_path, weight_map, words):
    sharded(
        tmp_path, {f"{n}.safetensors": ONE | {name: ONE["w"]} for n, name in ((1, "u"), (2, "v"))}
    )
    write_index(tmp_path, weight_map)
    assert words in load_error(tmp_path)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["pytorch_model.bin"], "has no .safetensors file"),
        (
            ["a.safetensors", "b.safetensors"],
            "pass the path of one: 'a.safetensors', 'b.safetensors'",
        ),
        (["model-00001-of-00002.safetensors"], "not their model.safetensors.index.json"),
        (["model.fp16-00001-of-00002.safetensors"], "has shards, but not their"),
        (["unet-00001-of-00002.fp16.safetensors"], "has shards, but not their"),
    ],
)
def test_a_folder_must_have_exactly_one_complete_checkpoint(tmp_path, names, words):
    for name in names:
        saved(tmp_path / name, ONE)
    message = load_error(tmp_path)
    assert message.startswith(f"{tmp_path}: ") and words in message


@pytest.mark.linux
@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_a_pipe_does_not_hang(tmp_path, name):
    os.mkfifo(tmp_path / name)
    assert f"{name}: not a regular file" in load_error(tmp_path)


@pytest.mark.linux
def test_a_checkpoint_larger_than_usable_memory_is_rejected_at_once(tmp_path):
    path = sparse(tmp_path / "w.safetensors", hwcfg.memory().usable_bytes, 1)
    assert f"{path}: the weights need" in load_error(path, MemoryError)
    assert list(load_weights(path, {"w1": "cpu"}.get)) == ["w1"]


def test_a_file_that_shrinks_after_its_header_was_read(tmp_path):
    path = saved(tmp_path / "w.safetensors", {"w": ("U8", [9 << 20])})

    def shrink(name):
        os.truncate(path, 5 << 20)
        return "cpu"

    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"w\.safetensors: the file shrank") as caught:
            load_weights(path, shrink)
        assert caught.traceback and tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_is_rewritten_while_open(tmp_path):
    path = saved(tmp_path / "w.safetensors", ONE)
    os.utime(path, (1, 1))
    weights = open_weights(path)
    saved(path, ONE, seed=1)
    with pytest.raises(ValueError, match=r"w\.safetensors: the file changed"):
        ensure_on(weights["w"], "cpu")


@pytest.mark.linux
def test_a_file_that_is_rewritten_through_a_mapping_that_was_written_before(on_disk):
    """The second write goes to a dirty page, for which Linux does not update the mtime again."""
    path = saved(on_disk / "mapped.safetensors", {"w": ("U8", [9000])})
    evict(path)
    if not disk_bytes(path.read_bytes):
        pytest.skip("build/ is not on a disk")
    mapping = np.memmap(path, np.uint8, "r+")
    mapping[-9000:] = 1
    assert load_weights(path, "cpu")["w"].all()  # a writer that is idle does no harm
    mapping[-9000:] = 2

    def rewrite(name):
        mapping[-4000:] = 3
        return "cpu"

    with pytest.raises(ValueError, match=r"mapped\.safetensors: the file changed"):
        load_weights(path, rewrite)


def test_damaged_headers_are_accepted_or_rejected_as_safetensors_does():
    """A short, seeded run of the fuzzer's check."""
    draw, accepted = random.Random(0), 0
    for _ in range(3000):
        damaged = bytearray(draw.choice(safetensors_header.SEEDS))
        damaged[draw.randrange(len(damaged))] = draw.choice(b'0123456789-.,:"[]{} eF\xff')
        accepted += safetensors_header.check(bytes(damaged))
    assert 100 < accepted < 2900
