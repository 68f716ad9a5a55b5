"""Runs the recipe under "Launchers" in docs/api.md: `training.py FOLDER JOB EVERYONE UPDATE`.

It saves which samples reached the model in each step, and a digest of the weights after it.
EVERYONE is the number of ranks in all the jobs. If UPDATE is 0, the recipe loses its line with
torch_environ(), and what is saved is the error that follows.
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


def wait_for_everyone(folder: Path, everyone: int) -> None:
    """No job may end before all have begun, so that they hold their ports at the same time."""
    (folder / f"{os.getpid()}.began").touch()
    deadline = time.monotonic() + 200
    while len(list(folder.glob("*.began"))) < everyone:
        if time.monotonic() > deadline:
            raise TimeoutError("some ranks never began to train")
        time.sleep(0.1)


def main() -> None:
    folder, (job, everyone, update) = Path(sys.argv[1]), map(int, sys.argv[2:])
    names: dict[str, Any] = {}
    steps: list[dict[str, Any]] = []
    samples: list[int] = []

    def see_samples(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if "model" in names and module is names["model"].get_input_embeddings():
            samples.extend(inputs[0][:, 0].tolist())  # each sample starts with its own number

    def see_step(*_: object) -> None:
        weights = torch.cat([p.detach().flatten() for p in names["model"].parameters()])
        digest = hashlib.sha256(weights.float().cpu().numpy().tobytes()).hexdigest()
        steps.append({"samples": samples.copy(), "weights": digest})
        samples.clear()
        wait_for_everyone(folder, everyone)

    torch.nn.modules.module.register_module_forward_pre_hook(see_samples)
    register_optimizer_step_post_hook(see_step)
    os.chdir(folder)
    saved: dict[str, Any] = {"job": job, "steps": steps}
    try:
        exec(recipe(bool(update)), names)
    except Exception as error:
        if update:
            raise
        saved["error"] = f"{type(error).__name__}: {error}"
    plan = names["plan"]
    saved["planned"] = plan.micro_batch * plan.grad_accum * plan.world_size
    saved["port"] = os.environ.get("MASTER_PORT")
    (folder / f"{os.getpid()}.json").write_text(json.dumps(saved))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


if __name__ == "__main__":
    main()
