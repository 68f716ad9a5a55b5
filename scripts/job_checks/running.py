"""Starts a case's job within its limits, sends its signals, and waits for it to end."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from job_checks.cases import Case
from job_checks.programs import CHECKPOINTS, STARTED

_TIMEOUT_SECONDS = 600
_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")


class Ending(NamedTuple):
    status: int | None  # as a shell reports it; None if the job ran out of time
    stderr: str


class Placement(NamedTuple):
    """How the guest puts a job in a cgroup. The first two fields are prefixes of commands."""

    around_watcher: Sequence[str] = ()
    around_job: Sequence[str] = ()
    on_start: Callable[[Path], None] | None = None  # gets the working folder after start-up


ANYWHERE = Placement()


def environment(*paths: Path) -> dict[str, str]:
    """Returns the variables for a job that can also import from `paths`."""
    folders = [Path(__file__).parents[1], *paths, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }


def command_of(case: Case) -> list[str]:
    """Returns the command that a user would type to start the job."""
    launcher = [*_TORCHRUN, f"--nproc-per-node={case.ranks}"] if case.ranks else []
    shell = ["sh", "-c", case.pipeline, "sh"] if case.pipeline else []
    return [*shell, sys.executable, *launcher, *case.script()]


def after(steps: Sequence[str]) -> list[str]:
    """Returns a prefix that runs some shell commands, and then becomes the rest of the command."""
    return ["sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]


def _confinement(case: Case) -> list[str]:
    """Returns a prefix that applies the case's limits to watcher and job, as a container would."""
    sizes = {"/dev/shm": case.shm_mib, str(CHECKPOINTS): case.checkpoints_mib}
    mounts = [
        shlex.join(["mount", "-t", "tmpfs", "-o", f"size={mib}m", "tmpfs", folder])
        for folder, mib in sizes.items()
        if mib
    ]
    namespace = ["unshare", "--map-root-user", "--mount"] if mounts else []
    open_files = [f"ulimit -n {case.open_files}"] if case.open_files else []
    return [*namespace, *after(["ulimit -c 0", *open_files, *mounts])]


def _send(process: subprocess.Popen[bytes], name: str) -> None:
    """Signals the whole process group, as a terminal or a scheduler does."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.Signals[name])


def _follow(case: Case, process: subprocess.Popen[bytes], folder: Path, place: Placement) -> int:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if (folder / STARTED).exists():
            if place.on_start:
                place.on_start(folder)
            break
        time.sleep(0.2)
    for seconds, name in case.signals:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(seconds)
        _send(process, name)
    return process.wait(max(deadline - time.monotonic(), 0))


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ends what is left of the job. SIGTERM comes first, so that torchrun ends its ranks."""
    _send(process, "SIGTERM")
    _send(process, "SIGCONT")
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(40)
    _send(process, "SIGKILL")
    process.wait()


def run(
    case: Case,
    command: Sequence[str],
    log: Path,
    place: Placement = ANYWHERE,
    env: Mapping[str, str] | None = None,
) -> Ending:
    """Runs `command` in a scratch folder. Its output goes to `log`.stdout and `log`.stderr."""
    stdout, stderr = (Path(f"{log}.{stream}") for stream in ("stdout", "stderr"))
    with (
        tempfile.TemporaryDirectory(prefix="job") as scratch,
        stdout.open("wb") as output,
        stderr.open("wb") as errors,
    ):
        folder = Path(scratch, "job")
        folder.mkdir()
        (folder / CHECKPOINTS).mkdir()
        process = subprocess.Popen(
            [*place.around_watcher, *_confinement(case), *command],
            cwd=folder,
            env=env or environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        try:
            code = _follow(case, process, folder, place)
            status = code if code >= 0 else 128 - code
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end(process)
    return Ending(status, stderr.read_text(errors="replace"))
