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
_SECONDS = 300
_PARTS = ("alone", "mpich", "openmpi", "slurm", "torchrun", "lightning", "accelerate")
# Debian does not have these, so each runs only where its option gives the folder with its bin/.
_OPTIONAL_PARTS = {"openmpi5": "Open MPI 5", "intelmpi": "Intel MPI"}


def _commands(case: Case, folder: str, log: str) -> Iterator[str]:
    python = shlex.quote(sys.executable)
    script = shlex.join([str(_HERE / "rank.py"), folder])
    words = {"python": python, "script": script, "rank": f"{python} {script}"}
    words |= {"port": str(free_port()), "log": shlex.quote(log)}
    for job, command in enumerate(case.commands):
        if isinstance(case, Training):
            numbers = map(str, (job, case.ranks * len(case.commands), int(case.update)))
            words["train"] = shlex.join(
                [sys.executable, str(_HERE / "training.py"), folder, *numbers]
            )
        yield command.format(**words)


def _run(case: Case, env: dict[str, str]) -> faults.Saved:
    """What each rank saved."""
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
            failed = any(shell.wait(_SECONDS) for shell in shells)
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
        return ranks, list(faults.in_ranks(case, ranks))
    return ranks, list(faults.in_training(case, ranks))


def _success(case: Case, ranks: faults.Saved) -> str:
    if isinstance(case, Ranks):
        return f"all {len(ranks)} agree" + f", and ask for {case.refusal}" * bool(case.refusal)
    if not case.update:
        return "hf_args() asks for torch_environ()"
    return f"{ranks[0]['planned']} distinct samples a step as planned, and equal weights"


def _recorded(rank: dict[str, Any]) -> dict[str, Any]:
    variables = " ".join(f"{name}={value}" for name, value in rank["variables"].items())
    nameless = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", variables)
    return {"variables": nameless, "answer": rank["answer"]}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/launcher_check.sh")
    parser.add_argument("--record", action="store_true", help=f"update {_RECORDING.name}")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the cases with this in their name"
    )
    for part, product in _OPTIONAL_PARTS.items():
        parser.add_argument(
            f"--{part}", type=Path, metavar="PREFIX", help=f"also run this {product}"
        )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(_PARTS)} (default: all)")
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
    wrong = False
    for part, all_cases in parts.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
            env = running.enter_context(cluster(Path(folder))) if part == "slurm" else {}
            for case in all_cases:
                if args.only not in (name := f"{part}: {case.name}"):
                    continue
                ranks, found = _check(case, env)
                print(f"{name}: {'; '.join(found) or _success(case, ranks)}", flush=True)
                wrong |= bool(found)
                if isinstance(case, Ranks):
                    recording[name] = [*map(_recorded, ranks)]
    if args.record and not wrong:
        _RECORDING.write_text(json.dumps(recording, indent=1) + "\n")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
