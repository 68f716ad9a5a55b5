"""Runs the recipe under "Launchers" in docs/api.md: `training.py FOLDER JOB TOTAL_RANKS UPDATE`.

It saves which samples reached the model in each step, and a digest of the weights after the step.
TOTAL_RANKS counts the ranks of all jobs. If UPDATE is 0, the line with torch_environ() is removed
from the recipe, and the resulting error is saved.
"""

import hashlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_MANUAL = Path(__file__).resolve().parents[2] / "docs" / "api.md"


def recipe(update: bool) -> str:
    section = _MANUAL.read_text(encoding="utf-8").partition("\n## Launchers\n")[2]
    code = section.partition("```python\n")[2].partition("```")[0]
    return code if update else re.sub(r".*torch_environ\(\).*\n", "", code)


def wait_for_all_ranks(folder: Path, total_ranks: int) -> None:
    """Waits until every job has begun, so that all jobs have their ports open at the same time."""
    (folder / f"{os.getpid()}.began").touch()
    deadline = time.monotonic() + 200
    while len(list(folder.glob("*.began"))) < total_ranks:
        if time.monotonic() > deadline:
            raise TimeoutError("some ranks never began to train")
        time.sleep(0.1)


def main() -> None:
    folder, (job, total_ranks, update) = Path(sys.argv[1]), map(int, sys.argv[2:])
    namespace: dict[str, Any] = {}
    steps: list[dict[str, Any]] = []
    samples: list[int] = []

    def record_samples(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if "model" in namespace and module is namespace["model"].get_input_embeddings():
            samples.extend(inputs[0][:, 0].tolist())  # each sample starts with its own number

    def record_step(*_: object) -> None:
        weights = torch.cat([p.detach().flatten() for p in namespace["model"].parameters()])
        digest = hashlib.sha256(weights.float().cpu().numpy().tobytes()).hexdigest()
        steps.append({"samples": samples.copy(), "weights": digest})
        samples.clear()
        wait_for_all_ranks(folder, total_ranks)

    torch.nn.modules.module.register_module_forward_pre_hook(record_samples)
    register_optimizer_step_post_hook(record_step)
    os.chdir(folder)
    saved: dict[str, Any] = {"job": job, "steps": steps}
    try:
        exec(recipe(bool(update)), namespace)
    except Exception as error:
        if update:
            raise
        saved["error"] = f"{type(error).__name__}: {error}"
    plan = namespace["plan"]
    saved["planned"] = plan.micro_batch * plan.grad_accum * plan.world_size
    saved["port"] = os.environ.get("MASTER_PORT")
    (folder / f"{os.getpid()}.json").write_text(json.dumps(saved))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


if __name__ == "__main__":
    main()
