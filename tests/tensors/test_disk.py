"""Direct I/O, the page cache, and disks that misbehave."""

import multiprocessing
import os
import textwrap
import zlib
from pathlib import Path

import pytest

from hwcfg.device import _host_memory, ensure_on, load_weights, open_weights
from support import REPOSITORY
from support.checkpoints import bits_by_safetensors, saved
from support.disk import disk_bytes, evict
from support.process import evaluate, preloading

pytestmark = pytest.mark.linux
SIZE = 12 << 20
TENSORS = {"bias": ("F32", [5]), "weight": ("BF16", [SIZE // 2]), "last": ("U8", [3])}
HELPERS = """
    import os, signal, threading, zlib
    from hwcfg.device import load_weights
    from support.disk import disk_bytes, evict

    def load(fault, **options):
        os.environ["DISK_FAULT"] = fault
        return zlib.crc32(load_weights(path, "cpu", **options)["weight"].tobytes())
"""


@pytest.fixture
def path(request, on_disk):
    """A checkpoint that is not in the page cache. The parameter is its header's padding."""
    padding = getattr(request, "param", 0)
    file = on_disk / f"{padding}.safetensors"
    if not file.exists():
        saved(file, TENSORS, padding=padding)
    evict(file)
    if disk_bytes(file.read_bytes) < SIZE:
        pytest.skip("build/ is not on a disk whose reads are counted")
    evict(file)
    return file


@pytest.fixture(scope="module")
def on_faulty_disk(tmp_path_factory):
    env = preloading(Path(__file__).with_name("faulty_disk.c"), tmp_path_factory.mktemp("disk"))

    def run(path, code):
        program = f"{textwrap.dedent(HELPERS)}path = {str(path)!r}{textwrap.dedent(code)}"
        return evaluate(program, env=env, cwd=REPOSITORY / "tests")

    return run


def fraction_from_disk(work):
    return pytest.approx(disk_bytes(work) / SIZE, abs=0.1)


@pytest.mark.parametrize("path", [0, 1], ids=["aligned", "unaligned"], indirect=True)
def test_what_is_not_cached_is_read_directly(path):
    loads = []
    for _ in range(2):
        assert fraction_from_disk(lambda: loads.append(load_weights(path, "cpu"))) == 1
    assert {name: array.tobytes() for name, array in loads[0].items()} == bits_by_safetensors(path)
    assert fraction_from_disk(lambda: load_weights(path, "cpu")) == 0


def test_a_partly_cached_file_is_read_both_ways(path):
    expected = bits_by_safetensors(path)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 8 << 20, 0, os.POSIX_FADV_DONTNEED)
    assert fraction_from_disk(lambda: load_weights(path, "cpu")) == 1 / 3
    assert load_weights(path, "cpu")["weight"].tobytes() == expected["weight"]


def test_open_weights_and_direct_io_0_fill_the_page_cache(path, monkeypatch):
    weight = open_weights(path)["weight"]
    assert [fraction_from_disk(lambda: ensure_on(weight, "cpu")) for _ in range(2)] == [1, 0]
    evict(path)
    monkeypatch.setenv("HWCFG_DIRECT_IO", "0")
    assert [fraction_from_disk(lambda: load_weights(path, "cpu")) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(("free_memory", "second_read"), [(23 << 20, 1), (25 << 20, 0)])
def test_open_weights_uses_direct_io_above_half_of_the_free_memory(
    path, monkeypatch, free_memory, second_read
):
    """The file has 12 MiB. After direct I/O, the second read has to go to the disk again."""
    with monkeypatch.context() as patch:
        patch.setattr(_host_memory, "available", lambda: free_memory)
        weight = open_weights(path)["weight"]
    assert fraction_from_disk(lambda: ensure_on(weight, "cpu")) == 1
    assert fraction_from_disk(lambda: ensure_on(weight, "cpu")) == second_read


@pytest.mark.parametrize(
    ("job", "second_load"),
    [
        ({"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, 0),
        ({"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, 0),
        ({"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}, 1),
    ],
    ids=["two on the node", "unknown", "one on each node"],
)
def test_the_ranks_of_a_node_read_the_disk_once(path, monkeypatch, job, second_load):
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    assert fraction_from_disk(lambda: load_weights(path, "cpu")) == 1
    assert fraction_from_disk(lambda: load_weights(path, "cpu")) == second_load


def test_ranks_that_were_spawned_without_variables_read_the_disk_once(path):
    rank = multiprocessing.get_context("spawn").Process(target=load_weights, args=(path, "cpu"))
    rank.start()
    rank.join()
    assert rank.exitcode == 0 and fraction_from_disk(path.read_bytes) == 0


def test_reads_use_the_page_cache_if_it_cannot_be_queried(path, on_faulty_disk):
    code = """
        result = [disk_bytes(lambda: load("keeps the cache secret")) for _ in range(2)]
    """
    assert on_faulty_disk(path, code) == pytest.approx([SIZE, 0], abs=SIZE / 10)


def test_loads_survive_refused_direct_io_short_reads_and_a_hidden_cache(path, on_faulty_disk):
    code = """
        result = []
        for fault in ("refuses direct", "short reads"):
            evict(path)
            result.append(load(fault))
        evict(path)
        result.append([disk_bytes(lambda: load("hides the cache")) for _ in range(2)])
        open(path, "rb").read()
        result[-1].append(disk_bytes(lambda: load("hides the cache")))
    """
    *checksums, from_disk = on_faulty_disk(path, code)
    assert checksums == [zlib.crc32(bits_by_safetensors(path)["weight"])] * 2
    # Each probe of the page cache caches one page, which the next probe picks once in a thousand
    # times.
    assert from_disk[0] > SIZE / 2 and from_disk[1] > SIZE / 2 and from_disk[2] < SIZE / 10


def test_a_bad_sector_ctrl_c_and_a_callback_stop_the_load_without_leaks(path, on_faulty_disk):
    code = """
        def resources_in_use():
            os.environ["DISK_FAULT"] = ""
            for thread in set(threading.enumerate()) - {threading.main_thread()}:
                thread.join()
            return len(os.listdir("/proc/self/fd")), tracemalloc.get_traced_memory()[0] >> 20

        def interrupt(done, total):
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
            signals.append(0)

        import tracemalloc
        signal.signal(signal.SIGINT, signal.default_int_handler)
        load("")
        tracemalloc.start()
        result, before, signals = [], resources_in_use(), []
        stops = None, lambda *_: signals or interrupt(*_), lambda *_: 1 / 0
        # A stalled read ends only in resources_in_use(), so the exception must not wait for it.
        for fault, progress in zip(("bad sector", "stalls", "stalls"), stops):
            try:
                load(fault, progress=progress)
            except BaseException as error:
                result.append(f"{type(error).__name__}: {error}")
            assert resources_in_use() == before
    """
    assert on_faulty_disk(path, code) == [
        f"OSError: [Errno 5] Input/output error: {str(path)!r}",
        "KeyboardInterrupt: ",
        "ZeroDivisionError: division by zero",
    ]
