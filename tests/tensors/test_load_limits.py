"""Loads under limits on memory and on open files. Tests with a real cgroup are in tests/guest."""

import os
import time
import tracemalloc

import pytest

from hwcfg import _core
from hwcfg.device import _host_memory, ensure_on, load_weights, open_weights
from support import sim
from support.checkpoints import bits_by_safetensors, sharded, sparse
from support.process import evaluate

pytestmark = pytest.mark.linux
MIB = 1 << 20


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_weights_between_biases_use_only_their_size_and_are_freed(tmp_path):
    path = sparse(tmp_path / "w.safetensors", *[3 * MIB, 4096] * 40)
    for _ in range(2):
        before = resident_bytes()
        weights = load_weights(path, "cpu")
        held = resident_bytes()
        del weights
        assert held - before < 130 * MIB and held - resident_bytes() > 115 * MIB


def test_the_memory_check_counts_the_padding_of_scattered_tensors(tmp_path, monkeypatch):
    """Each selected byte is in its own 4 KiB block, so 2 kB of tensors take 8 MB."""
    path = sparse(tmp_path / "w.safetensors", *[1, 4095] * 2000)
    monkeypatch.setattr(_host_memory, "available", lambda: 4 * MIB)
    with pytest.raises(MemoryError, match=r"w\.safetensors: the weights need"):
        load_weights(path, lambda name: None if int(name[1:]) % 2 else "cpu")


def test_the_memory_check_counts_page_tables_and_a_reserve(monkeypatch):
    """A page table has an entry of 8 bytes for each page of 4 KiB. The manual gives the reserve."""
    size = 512 << 30
    needed = size + size // 4096 * 8 + 32 * MIB
    monkeypatch.setattr(_host_memory, "available", lambda: needed)
    _host_memory.MemoryDemand("model", size).check()
    monkeypatch.setattr(_host_memory, "available", lambda: needed - 1)
    with pytest.raises(MemoryError):
        _host_memory.MemoryDemand("model", size).check()


def test_the_memory_check_covers_a_streamed_tensor(tmp_path, monkeypatch):
    weights = open_weights(sparse(tmp_path / "w.safetensors", 9 * MIB, 9))
    monkeypatch.setattr(_host_memory, "available", lambda: 8 * MIB)
    assert not ensure_on(weights["w1"], "cpu").any()
    with pytest.raises(MemoryError, match=r"w\.safetensors: the weights need"):
        ensure_on(weights["w0"], "cpu")


def test_memory_that_another_rank_takes_during_the_load_stops_it(tmp_path, monkeypatch):
    path, start = sparse(tmp_path / "w.safetensors", 200 * MIB), resident_bytes()
    taken = []

    def available_while_another_rank_loads(root):
        time.sleep(0.2 * (len(taken) == 1))  # the readers must not run ahead while a check is late
        taken.append(2 * (resident_bytes() - start))
        return 300 * MIB - taken[-1]

    monkeypatch.setattr(_core, "resident_available", available_while_another_rank_loads)
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match="took memory during the load") as caught:
            load_weights(path, "cpu")
        assert caught.traceback and tracemalloc.get_traced_memory()[0] < MIB
    finally:
        tracemalloc.stop()
    assert taken[1] < 40 * MIB and max(taken) < 300 * MIB


def test_a_limit_on_address_space_counts_the_weights_once(tmp_path):
    code = f"""
        import resource
        from hwcfg.device import load_weights
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20),) * 2)
        result = list(load_weights({str(sparse(tmp_path / "w.safetensors", 120 * MIB))!r}, "cpu"))
    """
    assert evaluate(code) == ["w0"]


def test_the_memory_check_counts_the_pinned_ring(tmp_path):
    code = f"""
        hwcfg.device._host_memory.available = lambda: 1 << 20
        try:
            hwcfg.device.load_weights({str(sparse(tmp_path / "w.safetensors", 9))!r}, "cuda")
        except MemoryError as error:
            result = str(error)
    """
    assert "of host memory" in evaluate(code, env=sim.environment([sim.H100], runtime=True))


def many_shards(folder, count):
    sharded(folder, {f"{n:03}.safetensors": {f"w{n}": ("U8", [5000])} for n in range(count)})
    expected = bits_by_safetensors(*folder.glob("*.safetensors"))
    return {name: data.hex() for name, data in expected.items()}


def with_open_file_limit(folder, limit, code, **options):
    start = f"""
        import os, resource
        from hwcfg.device import ensure_on, load_weights, open_weights
        limit = {limit}
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

        def bits(tensors):
            return {{name: ensure_on(t, "cpu").tobytes().hex() for name, t in tensors.items()}}
    """
    return evaluate(start + code, cwd=folder, **options)


@pytest.mark.parametrize(("shards", "limit"), [(127, 256), (300, 256), (127, 16)])
def test_more_shards_than_the_open_file_limit_load_to_the_host(tmp_path, shards, limit):
    expected = many_shards(tmp_path, shards)
    code = """
        opened = [open_weights(".") for _ in range(3)]
        result = [bits(load_weights(".", "cpu"))]
        os.chdir("/")
        programs_own = [open(os.devnull) for _ in range(limit // 4)]
        result.append(bits(opened[-1]))
    """
    assert with_open_file_limit(tmp_path, limit, code) == [expected] * 2


def test_the_open_file_limit_caps_the_reader_threads(tmp_path):
    many_shards(tmp_path, 40)
    code = """
        read, result = hwcfg._tensor.read_to_host, []
        hwcfg._tensor.read_to_host = lambda *given: result.append(given[1]) or read(*given)
        load_weights(".", "cpu")
    """
    (threads,) = with_open_file_limit(tmp_path, 32, code)
    assert 1 < threads <= 8  # each takes two of the 16 descriptors that are left


def test_more_shards_than_the_open_file_limit_load_to_a_gpu(tmp_path):
    expected, env = many_shards(tmp_path, 127), sim.environment([sim.H100], runtime=True)
    code = """
        result = bits(load_weights(".", "cuda"))
    """
    assert with_open_file_limit(tmp_path, 64, code, env=env) == expected


def test_replacing_a_shard_that_was_not_kept_open_is_detected(tmp_path):
    """The new file has the same size and modification time as the old one."""
    many_shards(tmp_path, 20)
    code = """
        import shutil
        weights = open_weights(".")
        os.replace(shutil.copy2("019.safetensors", "new"), "019.safetensors")
        try:
            bits(weights)
        except ValueError as error:
            result = str(error)
    """
    assert "019.safetensors: the file was replaced" in with_open_file_limit(tmp_path, 32, code)
