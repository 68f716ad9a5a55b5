"""Runs the cases that need a cgroup in the guest, and brings their files out of it.

The guest cannot write to this machine, so tests/guest/test_watched_jobs.py prints each file.
"""

import base64
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from job_checks.cases import Case

_TESTS = "tests/guest/test_watched_jobs.py"
_PRINTED_FILE = re.compile(r"file from the guest: (\w[\w.-]*) (\S+)$")


def print_files(folder: Path) -> None:
    """Prints the files in `folder` in the form that rows() extracts."""
    for path in sorted(folder.iterdir()):
        if path.is_file():
            packed = base64.b64encode(zlib.compress(path.read_bytes())).decode()
            print(f"\nfile from the guest: {path.name} {packed}", flush=True)


def rows(
    test: str, cases: Sequence[Case], version: int, folder: Path, imports: Path | None = None
) -> Iterator[str]:
    """Runs `test` for each case, extracts its files into `folder`, and yields its table rows.

    Raises CalledProcessError after the last row if any test failed.
    """
    script = Path(__file__).parents[1] / "kernel_check.sh"
    selection = [f"{_TESTS}::{test}[{case.name}]" for case in cases]
    command = [str(script), "--cgroup", str(version), "-q", "-s", "--tb=short", *selection]
    env = os.environ | ({"PYTHONPATH": str(imports)} if imports else {})
    folder.mkdir(exist_ok=True)
    other_lines = []
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as guest:
        for line in guest.stdout or ():
            if not (printed := _PRINTED_FILE.match(line)):
                other_lines.append(line)
                continue
            content = zlib.decompress(base64.b64decode(printed[2]))
            if printed[1].endswith(".row"):
                yield content.decode()
            else:
                (folder / printed[1]).write_bytes(content)
    if guest.returncode:
        sys.stderr.writelines(other_lines)
        raise subprocess.CalledProcessError(guest.returncode, command)
