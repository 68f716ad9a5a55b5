"""The record's file survives what a disk can do to it, and destroys nothing."""

import contextlib
import errno
import os
import re
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hwcfg._watch import record_liveness, record_place
from hwcfg._watch.record_file import RecordFile, is_being_written
from hwcfg._watch.record_format import read_record
from support import REPOSITORY
from support.process import environment, unshared
from support.records import header, record_of, sample, save, sound_run, to_bytes

pytestmark = pytest.mark.linux
RUN = sound_run(20, workers=2)


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def start(tmp_path, monkeypatch, warnings):
    """Returns a function that opens a RecordFile, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as files:

        def start(out="run.hwrun", first=RUN.header):
            file = RecordFile(out, first, warnings.append)
            files.callback(file.close)
            return file

        yield start


@pytest.fixture
def without_locks(monkeypatch):
    """Imitates a network disk on which one host cannot see another's locks."""
    for module in (record_liveness, record_place):
        monkeypatch.setattr(module, "try_lock", lambda descriptor, exclusive: True)


@contextlib.contextmanager
def file_size_limit(size):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_all(file, run=RUN):
    for entry in run.entries():
        file.append([entry])
    return file


def contents(path):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize("out", [None, "folder", "folder/"])
def test_without_a_file_name_each_record_gets_its_own(out, start, tmp_path, warnings):
    (tmp_path / "folder").mkdir()
    first, second = write_all(start(out)), start(out, header("../a b"))
    folder, name = os.path.split(first.path)
    assert folder == str(tmp_path / (out or "")) == os.path.dirname(second.path)
    assert re.fullmatch(rf"hwcfg-\d{{8}}-\d{{6}}-node1-{os.getpid()}\.hwrun", name)
    assert start(out).path != first.path
    assert contents(first.path) == to_bytes(RUN) and not warnings


@pytest.mark.parametrize("umask", [0, 0o777])
@pytest.mark.parametrize("exists", [False, True])
def test_only_the_owner_can_read_it(umask, exists, start, tmp_path, warnings):
    if exists:
        (tmp_path / "run.hwrun").touch()
        os.chmod("run.hwrun", 0o666)
    before = os.umask(umask)
    try:
        file = start()
        modes = [os.stat("run.hwrun").st_mode]
        file.rewrite(RUN)
    finally:
        os.umask(before)
    assert {*map(stat.S_IMODE, [*modes, os.stat("run.hwrun").st_mode])} == {0o600}
    assert os.listdir() == ["run.hwrun"] and not warnings


def test_a_rewrite_follows_a_link_and_keeps_the_lock(start):
    os.symlink("target", "link")
    file = write_all(start("link"))
    thinned = record_of(sample(0))
    file.rewrite(thinned)
    file.append([sample(1)])
    assert os.path.islink("link") and read_record("link").samples == [sample(0), sample(1)]
    assert is_being_written("link") and sorted(os.listdir()) == ["link", "target"]
    file.close()
    file.remove()
    assert not os.path.exists("target") and file.path is None


@pytest.mark.parametrize("action", ["rewrite", "remove"])
def test_a_file_that_took_the_records_place_is_left_alone(action, start, tmp_path):
    file = start()
    os.rename("run.hwrun", "moved")
    (tmp_path / "run.hwrun").write_bytes(b"precious")
    file.rewrite(RUN) if action == "rewrite" else file.remove()
    assert contents("run.hwrun") == b"precious" and file.path is None


def test_earlier_records_are_moved_aside(start, tmp_path, warnings):
    broken_off = sound_run(3, ended=False, host=os.uname().nodename)
    for run in (broken_off, RUN):
        write_all(start(first=run.header), run).close()
    assert start().path == str(tmp_path / "run.hwrun")
    assert [contents("run.1.hwrun"), contents("run.2.hwrun")] == [*map(to_bytes, (broken_off, RUN))]
    assert len(warnings) == 2 and "moved to" in warnings[0]


def test_a_foreign_file_is_left_alone(start, tmp_path, warnings):
    (tmp_path / "train.py").write_bytes(b"import torch\n")
    before = os.stat("train.py")
    file = write_all(start("train.py"))
    file.rewrite(RUN)
    assert (contents("train.py"), os.stat("train.py").st_mode) == (
        b"import torch\n",
        before.st_mode,
    )
    assert file.path == str(tmp_path / f"train-node1-{os.getpid()}.hwrun")
    assert len(warnings) == 1 and "not a record" in warnings[0] and file.path in warnings[0]


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("earlier", [None, b"", to_bytes(RUN)], ids=["new", "empty", "record"])
def test_watchers_that_start_together_get_a_file_each(has_locks, earlier, start, tmp_path, request):
    if not has_locks:
        request.getfixturevalue("without_locks")
    if earlier is not None:
        (tmp_path / "run.hwrun").write_bytes(earlier)
    hosts, barrier = [f"node{n}" for n in range(2, 10)], threading.Barrier(8)

    def watch(host):
        barrier.wait()
        return start(first=header(host))

    with ThreadPoolExecutor(len(hosts)) as pool:
        files = list(pool.map(watch, hosts))
    assert [read_record(file.path).header.host for file in files] == hosts
    assert len(os.listdir()) == len(hosts) + bool(earlier)
    assert not earlier or contents("run.1.hwrun") == earlier


def test_a_file_that_has_no_header_yet_is_not_taken_for_a_free_one(
    start, without_locks, monkeypatch
):
    create, files = record_place.create, []

    def create_and_start_another_watcher(path):
        monkeypatch.setattr(record_place, "create", create)
        descriptor = create(path)
        files.append(start(first=header("node2")))
        return descriptor

    monkeypatch.setattr(record_place, "create", create_and_start_another_watcher)
    first = start()
    assert [read_record(file.path).header.host for file in (first, *files)] == ["node1", "node2"]


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("absent/run.hwrun", "No such file"),
        ("fifo/folder/", "Not a directory"),
        ("/dev/full", "No space"),
        ("fifo", "Nothing is reading"),
        ("x" * 300, "too long"),
        ("a\0\x1b", "null"),
    ],
)
def test_a_place_that_takes_no_record_gives_one_warning(out, cause, start, warnings):
    os.mkfifo("fifo")
    file = write_all(start(out))
    file.rewrite(RUN)
    file.close()
    file.remove()
    assert len(warnings) == 1 and cause in warnings[0] and warnings[0].isprintable()
    assert file.path is None and os.listdir() == ["fifo"]


def test_a_folder_that_the_job_makes_gets_the_record_after_all(start):
    file = write_all(start("outputs/run.hwrun"))
    os.mkdir("outputs")
    file.rewrite(RUN)
    assert contents(file.path) == to_bytes(RUN) and not file.is_behind


def test_a_pipe_that_nobody_empties_does_not_stall_the_watcher(start, warnings):
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        long_run = sound_run(300, ranks=8, workers=4)
        file = write_all(start("fifo"), long_run)
        file.rewrite(long_run)
        file.close()
        received = reader.read()
    assert received and to_bytes(long_run).startswith(received) and len(warnings) == 1
    assert stat.S_ISFIFO(os.stat("fifo").st_mode)


@pytest.mark.parametrize("limit", [0, 100, 2000])
def test_a_short_write_is_completed_once_there_is_room(limit, start, warnings):
    entries = RUN.entries()
    with file_size_limit(limit):
        file = start()
        file.append(entries[:-1])
        file.rewrite(RUN)
    assert contents(file.path) == to_bytes(RUN)[:limit] and os.listdir() == ["run.hwrun"]
    file.append(entries[-1:])
    assert contents(file.path) == to_bytes(RUN)
    assert len(warnings) == 1 and "too large" in warnings[0]


def test_after_a_long_failure_only_a_rewrite_adds_to_the_file(start):
    long_run, file = sound_run(300, ranks=8, workers=4), start()
    with file_size_limit(2000):
        write_all(file, long_run)
    file.append([sample(301)])
    assert contents(file.path) == to_bytes(long_run)[:2000] and file.is_behind
    file.rewrite(long_run)
    assert contents(file.path) == to_bytes(long_run) and not file.is_behind


def test_a_failed_rewrite_leaves_the_file_as_it_was(start, monkeypatch, warnings):
    def fail(descriptor):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    file = write_all(start())
    monkeypatch.setattr(os, "fsync", fail)
    file.rewrite(record_of())
    assert contents(file.path) == to_bytes(RUN) and os.listdir() == ["run.hwrun"] and not warnings


ON_A_SMALL_DISK = """
import contextlib, os, subprocess
from hwcfg._watch.record_file import RecordFile
from support.records import sound_run, to_bytes

run, warnings = sound_run(100, workers=4), []
file = RecordFile("run.hwrun", run.header, warnings.append)
with contextlib.suppress(OSError), open("checkpoint", "wb", buffering=0) as checkpoint:
    while True:
        checkpoint.write(bytes(1 << 16))
assert os.statvfs(".").f_bavail == 0
file.append(run.entries())
file.rewrite(run)
file.close()
assert open("run.hwrun", "rb").read() == to_bytes(run) and not warnings
assert os.statvfs(".").f_bavail > 0

subprocess.run(["mount", "-o", "remount,ro,bind", "."], check=True)
assert RecordFile(None, run.header, warnings.append).path is None
assert len(warnings) == 1 and "Read-only" in warnings[0]
"""


def test_the_record_goes_on_when_the_job_fills_the_disk(tmp_path):
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && cd "$0" && exec "$@"'
    command = [*unshared("mount"), "sh", "-c", script, tmp_path, sys.executable]
    env = environment({"PYTHONPATH": os.pathsep.join([str(REPOSITORY / "tests"), *sys.path])})
    done = subprocess.run([*command, "-c", ON_A_SMALL_DISK], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_record_is_being_written_only_while_its_watcher_has_it(start, tmp_path):
    run = sound_run(3, ended=False, host=os.uname().nodename)
    file = write_all(start(first=run.header), run)
    os.mkfifo("fifo")
    assert is_being_written(file.path)
    assert not any(map(is_being_written, [save(run, tmp_path / "copy"), "absent", "fifo", "."]))
    file.close()
    assert not is_being_written(file.path)


@pytest.mark.parametrize("grows", [True, False])
def test_only_growth_shows_a_writer_on_another_host(grows, start, without_locks, monkeypatch):
    file = start(first=header("another-host"))
    monkeypatch.setattr(record_liveness, "_GROWTH_SECONDS", 60 if grows else 0.01)
    monkeypatch.setattr("time.sleep", lambda seconds: file.append([sample(1)] * grows))
    assert is_being_written(file.path) == grows
