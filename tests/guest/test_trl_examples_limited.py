"""The examples for TRL finish with SmolLM2-135M under a real limit 10% above what they should need.

They should need the plan's peak and the interpreter's own memory. The latter is the cgroup's
anonymous memory after the same process has run the same example on a tiny model.

The limit is set just after the example has made its plan. A plan made under so tight a limit would
not fit, because a plan leaves much more than 10% of the RAM free.
"""

import importlib.util
import json
import subprocess
import sys

import pytest

from support import REPOSITORY
from support.guest import has_version_2, new_group
from support.process import environment

pytestmark = [
    pytest.mark.guest,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ("trl", "peft"))), reason="needs trl and peft"
    ),
]

# Importing TRL takes minutes under emulation, so one process does that and forks for each request.
SERVER = """
import gc, json, os, runpy, sys, tempfile, time, traceback
from pathlib import Path
from unittest import mock

answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
import hwcfg
from support.models import save_tiny_checkpoint
from trl import DPOTrainer, GRPOTrainer, SFTTrainer

group, tiny = Path(sys.argv[1]), save_tiny_checkpoint(tempfile.mkdtemp())


def counter(file, name):
    return int(dict(line.split() for line in (group / file).read_text().splitlines())[name])


def run(example, *arguments):
    sys.argv = [example, *arguments]
    runpy.run_path(example, run_name="__main__")


def run_limited(example, flags, factor, out):
    run(example, tiny, *flags)
    gc.collect()
    own, make_plan = counter("memory.stat", "anon"), hwcfg.plan

    def plan_and_limit(*args, **keywords):
        plan = make_plan(*args, **keywords)
        limit = int(factor * (plan.memory.peak_bytes + own))
        (group / "memory.max").write_text(str(limit))
        print("planned", plan.memory.peak_bytes, "own", own, "limit", limit, flush=True)
        return plan

    with mock.patch.object(hwcfg, "plan", plan_and_limit):
        run(example, *flags, "--out", out)


for line in sys.stdin:
    (group / "memory.max").write_text("max")
    kills, peak = counter("memory.events", "oom_kill"), 0
    if not (child := os.fork()):
        try:
            run_limited(*json.loads(line))
            sys.stdout.flush()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        peak = max(peak, counter("memory.stat", "anon"))
        time.sleep(0.2)
    print("highest anonymous memory seen", peak, flush=True)
    kills = counter("memory.events", "oom_kill") - kills
    print(json.dumps([os.waitstatus_to_exitcode(ended[1]), kills]), file=answers)
"""


@pytest.fixture(scope="module")
def run_limited():
    """Returns a function that runs an example, and gives its exit status and the OOM kills."""
    if not has_version_2():
        pytest.skip("takes too long to repeat under cgroup v1")
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"):
        pytest.skip("needs SmolLM2-135M-Instruct in the Hugging Face cache")
    env = environment({"PYTHONPATH": str(REPOSITORY / "tests"), "TQDM_DISABLE": "1"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with new_group(cpus="0") as group:
        command = [*group.joining(), sys.executable, "-c", SERVER, group.folder("memory")]
        with subprocess.Popen(command, env=env, **pipes) as server:

            def run(trainer, batch, factor, out):
                example = str(REPOSITORY / "examples" / f"train_{trainer}.py")
                # The second step is the first that starts with the optimizer's state.
                flags = ["--steps=2", f"--batch={batch}", "--held-out=1"]
                print(json.dumps([example, flags, factor, str(out)]), file=server.stdin, flush=True)
                return tuple(json.loads(server.stdout.readline()))

            yield run


def test_an_example_is_killed_under_half_of_what_it_needs(run_limited, tmp_path):
    assert run_limited("sft", 1, 0.5, tmp_path) == (-9, 1)


@pytest.mark.parametrize(("trainer", "batch"), [("sft", 1), ("dpo", 1), ("grpo", 4)])
def test_an_example_finishes_with_a_tenth_to_spare(run_limited, trainer, batch, tmp_path):
    assert run_limited(trainer, batch, 1.1, tmp_path) == (0, 0)
    assert (tmp_path / "checkpoint-2" / "optimizer.pt").exists()
