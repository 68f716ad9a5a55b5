"""Compares the peaks of plans for TRL with what its real trainers allocate.

Each case loads a model by name, and trains it for two steps with the plan's hf_args(). It evaluates
and saves after each step, while this script counts the live bytes of the CPU tensors.

A case with "world_size" is planned for GPUs. It runs as one rank of a fake process group, as in
check_sharding.py. Triton's kernels need no memory of their own, so the temporaries of the torch
code that replaces them on a CPU are not counted in those cases.

The cases and their measurements are in tests/planning/trl_runs.jsonl. To add a case, add a line
without "measured" there, and run with --fill. To measure every line again, run with --again.
"""

import argparse
import contextlib
import gc
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import hwcfg
from _trl_job import config_for, trainer_for
from check_sharding import TABLES, Case, fake_ranks, live_bytes_counter

LOWEST, HIGHEST = -0.05, 0.15
TABLE = TABLES / "trl_runs.jsonl"
_DEFAULTS: Case = {"seq_len": 256, "micro_batch": 2, "grad_accum": 2, "attn_implementation": "sdpa"}
_GRPO_DEFAULTS: Case = {"completion_len": 32, "num_generations": 2}
# No other rank exists to broadcast the weights, and there is no GPU to pin memory for.
_ON_THE_CPU = {"use_cpu": True, "dataloader_pin_memory": False, "dataloader_num_workers": 0}


def read_cases() -> Iterator[tuple[dict[str, Any], Case]]:
    """Yields each case with its model's config."""
    configs = json.loads((TABLES / "configs.json").read_text(encoding="utf-8"))
    for line in TABLE.read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        yield configs[case["model"]] | {"dtype": "bfloat16"}, case


def plan_for(config: dict[str, Any], case: Case) -> hwcfg.Plan:
    settings = {name: value for name, value in case.items() if name not in ("model", "measured")}
    hardware: Case = {"device": "cpu", "ram_gib": 64}
    if "world_size" in case:
        hardware = {"gpu_count": case["world_size"], "gpu_memory_gib": 80}
    defaults = _DEFAULTS | (_GRPO_DEFAULTS if case["trainer"] == "grpo" else {})
    return hwcfg.plan(config, **defaults | hardware | settings)


@contextlib.contextmanager
def _as_with_triton(counter: Any) -> Iterator[None]:
    from trl.kernels import chunked_logprob

    def uncounted(function: Callable[..., None]) -> Callable[..., None]:
        def run(*args: Any, **kwargs: Any) -> None:
            peak = counter.peak
            function(*args, **kwargs)
            counter.peak = peak

        return run

    names = "_forward_tile", "_backward_tile", "_addmm_fp32"
    kernels: dict[str, Any] = {name: uncounted(getattr(chunked_logprob, name)) for name in names}
    # With Triton, TRL also leaves out the tokens that have no label.
    only_labelled = mock.patch("trl.trainer.utils._use_triton", return_value=True)
    with mock.patch.multiple(chunked_logprob, **kernels), only_labelled:
        yield


def _config_on_cpu(plan: hwcfg.Plan, folder: str) -> Any:
    from accelerate.utils import DistributedType

    arguments = plan.hf_args()
    changes: dict[str, Any] = _ON_THE_CPU | {"model_init_kwargs": arguments["model_init_kwargs"]}
    changes["model_init_kwargs"]["device_map"] = None
    if not plan.zero:
        return config_for(plan, folder, **changes)
    changes["fsdp_config"] = arguments["fsdp_config"] | {"cpu_ram_efficient_loading": False}
    # The tensors that saving collects in RAM could not be told from those on a GPU.
    config = config_for(plan, folder, **changes, save_strategy="no")
    config.distributed_state.distributed_type = DistributedType.MULTI_GPU
    return config


def measure(config: dict[str, Any], plan: hwcfg.Plan, counter: Any = None) -> int:
    """Returns the peak bytes from the start of training to its end."""
    import datasets
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    counter = counter or live_bytes_counter()

    class ResetPeak(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            """Until now, the count has included the checkpoint's mapped file."""
            gc.collect()
            counter.peak = counter.live

    # The counter sees only this thread, and TRL would otherwise report the run to the Hub.
    variables = {"HF_DEACTIVATE_ASYNC_LOAD": "1", "CI": "1", "TQDM_DISABLE": "1"}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model_config = transformers.AutoConfig.for_model(**config)
        transformers.AutoModelForCausalLM.from_config(model_config).save_pretrained(folder)
        stack.enter_context(mock.patch.dict(os.environ, variables))
        if plan.device == "cuda":
            stack.enter_context(_as_with_triton(counter))
        if plan.world_size > 1:
            stack.enter_context(fake_ranks(plan.world_size))
            resize = mock.patch.object(
                torch.UntypedStorage, "resize_", lambda storage, n: counter.resize(storage, n)
            )
            stack.enter_context(resize)
        with counter:
            trainer = trainer_for(plan, folder, _config_on_cpu(plan, f"{folder}/out"))
            trainer.add_callback(ResetPeak)
            trainer.train()
        assert isinstance(trainer.model, torch.distributed.fsdp.FSDPModule) == bool(plan.zero)
        assert any("eval_loss" in entry for entry in trainer.state.log_history)
    return int(counter.peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fill", action="store_true", help="measure the lines with no result")
    parser.add_argument("--again", action="store_true", help="measure every line")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    cases, errors = list(read_cases()), []
    for config, case in cases:
        plan = plan_for(config, case)
        if args.again or (args.fill and "measured" not in case):
            case["measured"] = measure(config, plan)
            TABLE.write_text("".join(f"{json.dumps(row)}\n" for _, row in cases), encoding="utf-8")
        if "measured" in case:
            errors.append(plan.memory.peak_bytes / case["measured"] - 1)
            print(
                f"{errors[-1]:+6.1%} at {plan.memory.peak_moment:10} {json.dumps(case)}", flush=True
            )
    print(f"{len(errors)} cases, from {min(errors):+.1%} to {max(errors):+.1%}")
    return int(min(errors) < LOWEST or max(errors) > HIGHEST)


if __name__ == "__main__":
    raise SystemExit(main())
