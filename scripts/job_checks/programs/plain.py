"""Jobs that need only the standard library, so that they also start quickly in the guest."""

import itertools
import mmap
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

from job_checks.programs import MIB, STARTED


def compute(seconds: float) -> None:
    """Uses this many seconds of CPU time."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(20_000))


def write_file(path: Path, mib: int) -> None:
    """Writes a file, and syncs it as it goes so that little of it is ever dirty."""
    block = os.urandom(MIB) * 8
    with path.open("wb", buffering=0) as file:
        for _ in range(mib // 8):
            file.write(block)
            os.fsync(file.fileno())


def _allocate(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def _work_for(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        compute(0.01)


def steady(mib: int, seconds: int) -> None:
    """Allocates all its memory at the start, and then keeps one CPU busy."""
    with _allocate(mib * MIB):
        STARTED.touch()
        _work_for(seconds)


def two_busy_processes(seconds: int) -> None:
    STARTED.touch()
    child = os.fork()
    _work_for(seconds)
    if child:
        os.waitpid(child, 0)


def leak(mib_per_second: int) -> None:
    """Works for three seconds, and then grows until it is killed."""
    STARTED.touch()
    _work_for(3)
    held = []
    for quarter in itertools.count(1):
        held.append(_allocate(mib_per_second * MIB // 4))
        _work_for(0.25)
        if quarter % 4 == 0:
            print(f"holding {quarter // 4 * mib_per_second} MiB", file=sys.stderr)


def rank_with_worker() -> None:
    """Forks a worker that has the name of a DataLoader's. Rank 1's worker leaks."""
    if worker := os.fork():
        while not (ended := os.waitpid(worker, os.WNOHANG))[0]:
            _work_for(0.1)
        sys.exit(f"the worker ended with {os.waitstatus_to_exitcode(ended[1])}")
    Path("/proc/self/comm").write_text("pt_data_worker")
    if os.environ["RANK"] == "1":
        leak(20)
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.1)


def polling_launcher() -> None:
    """Like torchrun, it polls its ranks, ends the others when one fails, and exits with 1."""
    command = [sys.executable, str(Path(__file__).with_name("start.py")), "plain.rank_with_worker"]
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(command, env=os.environ | sizes | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    while all(rank.poll() is None for rank in ranks):
        time.sleep(0.1)
    for rank in ranks:
        rank.terminate()
        rank.wait()
    sys.exit(1)


def read_files(mib: int, seconds: int) -> None:
    """Checksums a file again and again, starting with none of it in the page cache."""
    path = Path("dataset")
    write_file(path, mib)
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            if block := file.read(MIB):
                zlib.crc32(block)
            else:
                file.seek(0)


def overfill_shared_memory(mib: int) -> None:
    """Maps a file that is larger than /dev/shm, and gets SIGBUS while it writes to it."""
    _work_for(3)
    with open("/dev/shm/buffer", "w+b") as file:
        file.truncate(mib * MIB)
        buffer = mmap.mmap(file.fileno(), 0)
        for _ in range(mib):
            buffer.write(bytes(MIB))
