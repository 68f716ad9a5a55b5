"""Runs each case, prints a line for it, and exits with 1 if hwcfg was wrong in any."""

import argparse
import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher_checks import cases, faults
from launcher_checks.cases import Case, Ranks, Training
from launcher_checks.slurm import cluster, free_port

_HERE = Path(__file__).parent
_RECORDING = _HERE.parents[1] / "tests" / "gpus" / "launchers.json"
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
}
_TIMEOUT_SECONDS = 300
_PARTS = ("alone", "mpich", "openmpi", "slurm", "torchrun", "lightning", "accelerate")
# Debian does not package these. Each runs only if its option gives its installation prefix.
_OPTIONAL_PARTS = {"openmpi5": "Open MPI 5", "intelmpi": "Intel MPI"}


def _commands(case: Case, folder: str, log: str) -> Iterator[str]:
    python = shlex.quote(sys.executable)
    script = shlex.join([str(_HERE / "rank.py"), folder])
    placeholders = {"python": python, "script": script, "rank": f"{python} {script}"}
    placeholders |= {"port": str(free_port()), "log": shlex.quote(log)}
    for job, command in enumerate(case.commands):
        if isinstance(case, Training):
            numbers = map(str, (job, case.ranks * len(case.commands), int(case.update)))
            placeholders["train"] = shlex.join(
                [sys.executable, str(_HERE / "training.py"), folder, *numbers]
            )
        yield command.format(**placeholders)


def _run(case: Case, env: dict[str, str]) -> faults.Saved:
    """Runs the case's commands, and returns the results that each rank saved."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("a") as log:
        shells = [
            subprocess.Popen(
                ["sh", "-c", command],
                env=os.environ | _SETTINGS | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for command in _commands(case, folder, log.name)
        ]
        try:
            failed = any(shell.wait(_TIMEOUT_SECONDS) for shell in shells)
        finally:
            for shell in shells:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGTERM)
        if failed:
            raise RuntimeError(f"the launcher failed:\n{Path(log.name).read_text()[-3000:]}")
        return [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]


def _check(case: Case, env: dict[str, str]) -> tuple[faults.Saved, list[str]]:
    try:
        ranks = _run(case, env)
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        return [], [str(error)]
    if isinstance(case, Ranks):
        return ranks, list(faults.rank_errors(case, ranks))
    return ranks, list(faults.training_errors(case, ranks))


def _success_message(case: Case, ranks: faults.Saved) -> str:
    if isinstance(case, Ranks):
        request = f", and ask for {case.refusal}" if case.refusal else ""
        return f"all {len(ranks)} ranks agree{request}"
    if not case.update:
        return "hf_args() asks for torch_environ()"
    return f"{ranks[0]['planned']} distinct samples per step as planned, and equal weights"


def _recording_entry(rank: dict[str, Any]) -> dict[str, Any]:
    variables = " ".join(f"{name}={value}" for name, value in rank["variables"].items())
    anonymized = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", variables)
    return {"variables": anonymized, "answer": rank["answer"]}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/launcher_check.sh")
    parser.add_argument("--record", action="store_true", help=f"update {_RECORDING.name}")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run only the cases whose name contains TEXT"
    )
    for part, product in _OPTIONAL_PARTS.items():
        parser.add_argument(
            f"--{part}",
            type=Path,
            metavar="PREFIX",
            help=f"also run the {product} installed in PREFIX",
        )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(_PARTS)} (default: all)")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(_PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    return args


def main() -> int:
    args = _arguments()
    parts = {part: getattr(cases, part)() for part in args.parts or _PARTS}
    for part in _OPTIONAL_PARTS:
        if prefix := getattr(args, part):
            parts[part] = getattr(cases, part)(prefix.resolve())
    recording = json.loads(_RECORDING.read_text()) if _RECORDING.exists() else {}
    any_failed = False
    for part, all_cases in parts.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
            env = running.enter_context(cluster(Path(folder))) if part == "slurm" else {}
            for case in all_cases:
                if args.only not in (name := f"{part}: {case.name}"):
                    continue
                ranks, problems = _check(case, env)
                print(f"{name}: {'; '.join(problems) or _success_message(case, ranks)}", flush=True)
                any_failed |= bool(problems)
                if isinstance(case, Ranks):
                    recording[name] = [*map(_recording_entry, ranks)]
    if args.record and not any_failed:
        _RECORDING.write_text(json.dumps(recording, indent=1) + "\n")
    return int(any_failed)


if __name__ == "__main__":
    sys.exit(main())
