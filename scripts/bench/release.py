"""The cold start against that of the latest release, which is built from git."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from bench._fresh import seconds
from bench.detection import CAPABILITIES, CONFIG, FACTS
from bench.harness import Row, at_most, milliseconds

RELEASE = "e32c249"
_ROUNDS = 601
_MEASURES = {
    "`cpu()`, `memory()`, `gpus()`": FACTS,
    "`HardwareConfig(...).summary()`": CONFIG,
    "`detect_hardware()`": CAPABILITIES,
    "`launch()`": "import hwcfg; hwcfg.launch()",
    "`bind()`": "import hwcfg; hwcfg.bind()",
}
# launch() and bind() load more under a launcher.
_RANK_CALLS = ("`launch()`", "`bind()`")
_TORCHRUN_ALSO_SETS = {"GROUP_RANK": 0, "OMP_NUM_THREADS": 1}


def _install(commit: str, folder: Path) -> Path:
    """Both sides are installed alike, as a package's location affects its import time."""
    from support import REPOSITORY

    source, site = folder / "source", folder / "site"
    subprocess.run(["git", "clone", "-q", "--no-checkout", REPOSITORY, source], check=True)
    subprocess.run(["git", "-C", source, "checkout", "-q", commit], check=True)
    install = [sys.executable, "-m", "pip", "install", "-q", "--disable-pip-version-check"]
    subprocess.run([*install, "--no-deps", "--target", site, source], check=True)
    return site


def _compare(measure: str, code: str, new: Mapping[str, str], old: Mapping[str, str]) -> Row:
    """The result is the median of the rounds' own ratios.

    On a busy host, the ratio of two medians varies by 5% even if both sides run the same code.
    """
    rounds = [(seconds(code, new), seconds(code, old)) for _ in range(_ROUNDS)]
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    ours, theirs = (milliseconds(statistics.median(side)) for side in zip(*rounds, strict=True))
    return at_most(measure, ours, f"the release {theirs}", ratio, 1.05)


def rows() -> Iterator[Row]:
    from support import jobs, process, sim

    with tempfile.TemporaryDirectory() as folder:
        sites = _install("HEAD", Path(folder, "new")), _install(RELEASE, Path(folder, "old"))
        torch = sim.torch_build(Path(folder, "cuda"), archs="sm_80 sm_90")["PYTHONPATH"]
        machines = {
            "no GPU": [{"PYTHONPATH": site} for site in sites],
            "8 simulated cards": [
                sim.environment([sim.H100] * 8, PYTHONPATH=f"{site}:{torch}") for site in sites
            ],
        }
        cases: list[tuple[str, str, dict[str, object]]] = [
            (name, code, {}) for name, code in _MEASURES.items()
        ]
        for launcher, rank in (
            ("torchrun", jobs.TORCHRUN | _TORCHRUN_ALSO_SETS),
            ("srun", jobs.SLURM),
        ):
            cases += [(f"{name} under {launcher}", _MEASURES[name], rank) for name in _RANK_CALLS]
        for machine, changes in machines.items():
            for name, code, rank in cases:
                new, old = (process.environment(env | rank) for env in changes)
                yield _compare(f"Cold {name}, {machine}", code, new, old)
