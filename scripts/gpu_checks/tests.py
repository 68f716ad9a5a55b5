"""Runs examples/stream_weights.py, and the tests marked `gpu` with one row for each file."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import hwcfg
from bench.harness import Row
from gpu_checks._runner import Checks, Skipped, require
from support import REPOSITORY


def pytest_file(path: Path) -> Iterator[Row]:
    require("pytest", "hypothesis", "ml_dtypes", "safetensors")
    hwcfg.require_gpus()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", f"--junitxml={report}"]
        status = subprocess.run([*command, path], cwd=REPOSITORY, check=False).returncode
        if not report.exists():
            raise RuntimeError(f"pytest ended with status {status} and left no report")
        cases = list(ElementTree.parse(report).iter("testcase"))
    passed = 0
    for case in cases:
        notes = [note for note in case if note.tag in ("failure", "error", "skipped")]
        passed += not notes
        for note in notes:
            message = f"{note.tag}: {note.get('message', '')}".splitlines()[0]
            met = None if note.tag == "skipped" else False
            yield Row(case.get("name", ""), message, "", "", "", met)
    if not (status or passed):
        raise Skipped("each of its tests skipped")
    yield Row("pytest", f"{passed} of {len(cases)} passed", "", "", "no failure", status == 0)


def stream_weights() -> Iterator[Row]:
    """The example checks its own logits. This also checks that it did not fall back to the CPU."""
    require("torch", "transformers", "accelerate")
    command = [sys.executable, str(REPOSITORY / "examples" / "stream_weights.py"), "--random"]
    output = " ".join(subprocess.check_output(command, text=True).split())
    yield Row("The example", output, "", "", "on cuda:0", "on cuda:0" in output)


def checks() -> Checks:
    files = sorted((REPOSITORY / "tests" / "tensors").rglob("test_*.py"))
    marked = (path for path in files if b"pytest.mark.gpu" in path.read_bytes())
    rows = {path.stem.removeprefix("test_"): partial(pytest_file, path) for path in marked}
    return {"stream_weights": stream_weights, **rows}
