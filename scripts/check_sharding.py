"""Compares the memory of sharded plans with what the real Trainer allocates.

Trainer runs each plan's hf_args() as one rank of a fake process group. accelerate wraps the model
with FSDP2 as it does on GPUs, and this script counts the live bytes of the CPU tensors.

The cases and their measurements are in tests/planning/sharded.jsonl. To add a case, add a line
without "measured" there, and run with --fill. To measure every line again, run with --again.

The estimates follow the newest releases of the libraries, and may be too high for older ones. With
--older, every line is measured, nothing is saved, and only an estimate that is too low fails.
"""

import argparse
import gc
import json
import os
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import hwcfg

TABLES = Path(__file__).resolve().parents[1] / "tests" / "planning"
TOLERANCE = 0.03
Case = dict[str, Any]


def plan_for(config: dict[str, Any], case: Case) -> hwcfg.Plan:
    settings = {name: value for name, value in case.items() if name not in ("model", "measured")}
    sequences = case["micro_batch"] * case["grad_accum"] * case["world_size"]
    return hwcfg.plan(
        config,
        global_batch_tokens=sequences * case["seq_len"],
        gpu_count=case["world_size"],
        gpu_memory_gib=80,
        attn_implementation="sdpa",
        dataloader_workers=0,
        **settings,
    )


def estimate_for(config: dict[str, Any], case: Case, **more: Any) -> hwcfg.MemoryEstimate:
    """Unlike a plan's memory, this leaves out an evaluation, as the measurement does."""
    settings = {name: value for name, value in case.items() if name not in ("model", "measured")}
    return hwcfg.estimate_memory(config, fsdp_version=2, **settings, **more)


def live_bytes_counter() -> Any:
    """Returns a context manager whose `live` and `peak` count the bytes of CPU tensors."""
    import torch
    from torch.distributed.tensor import DTensor
    from torch.utils._python_dispatch import TorchDispatchMode

    class LiveBytes(TorchDispatchMode):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            # By the id of a storage: a weak reference to it, and the bytes counted for it.
            self.storages: dict[int, tuple[object, int]] = {}
            self.live = self.peak = 0

        def count(self, storage: Any) -> None:
            key = id(storage)
            if key not in self.storages:
                self.storages[key] = weakref.ref(storage, lambda _: self.release(key)), 0
            reference, counted = self.storages[key]
            self.storages[key] = reference, storage.nbytes()
            self.live += storage.nbytes() - counted
            self.peak = max(self.peak, self.live)

        def release(self, key: int) -> None:
            self.live -= self.storages.pop(key)[1]

        def resize(self, storage: Any, size: int) -> None:
            """FSDP frees and gathers a weight by resizing its storage, which is not dispatched."""
            torch._C.StorageBase.resize_(storage, size)
            self.count(storage)

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if DTensor in types:  # DTensor dispatches the operation again on its local shards.
                return NotImplemented
            if op is torch.ops.aten.mm.default:  # Skip the slow part, as values do not matter.
                result = args[0].new_zeros(len(args[0]), args[1].shape[1])
            elif op is torch.ops.aten.mm.out:
                result = kwargs["out"].zero_()
            elif op is torch.ops.aten.addmm_.default:
                result = args[0]
            else:
                result = op(*args, **(kwargs or {}))
            for tensor in result if isinstance(result, tuple | list) else (result,):
                # This leaves out the full-size fake tensors that DTensor uses to infer shapes.
                if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
                    self.count(tensor.untyped_storage())
            return result

    return LiveBytes()


@contextmanager
def fake_ranks(world_size: int) -> Iterator[None]:
    import torch.distributed as dist
    from accelerate.state import AcceleratorState, GradientState
    from torch.testing._internal.distributed.fake_pg import FakeStore

    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(world_size)}
    variables |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}  # Nothing connects to it.
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        dist.destroy_process_group()


def measure(config: dict[str, Any], case: Case) -> int:
    """Returns the peak bytes of the second step, by which time the optimizer's state exists."""
    import peft
    import torch
    import transformers
    from accelerate.utils import DistributedType

    transformers.logging.set_verbosity_error()
    plan, counter = plan_for(config, case), live_bytes_counter()

    class ResetPeakAtEachStep(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            gc.collect()
            counter.peak = 0

    with (
        fake_ranks(plan.world_size),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(torch.UntypedStorage, "resize_", lambda s, n: counter.resize(s, n)),
        counter,
    ):
        hf_args = plan.hf_args()
        # No other rank exists to broadcast the weights, and there is no GPU to pin memory for.
        hf_args["fsdp_config"] |= {"cpu_ram_efficient_loading": False}
        hf_args |= {"use_cpu": True, "dataloader_pin_memory": False}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, max_steps=2, **quiet, **hf_args)
        # accelerate shards only on accelerators.
        arguments.distributed_state.distributed_type = DistributedType.MULTI_GPU
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config, use_cache=False),
            dtype=plan.dtype,
            attn_implementation=plan.attn_implementation,
        )
        if case.get("lora_rank"):
            model = peft.get_peft_model(model, peft.LoraConfig(**plan.lora_args()))
        tokens = [0] * case["seq_len"]
        sample = {
            "input_ids": tokens,
            "labels": tokens,
            "attention_mask": [1] * (len(tokens) - 1) + [0],  # The padding forces a mask.
        }
        samples = [sample] * 2 * plan.micro_batch * plan.grad_accum * plan.world_size
        trainer = transformers.Trainer(
            model, arguments, train_dataset=samples, callbacks=[ResetPeakAtEachStep]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        assert isinstance(trainer.model, torch.distributed.fsdp.FSDPModule)
    return int(counter.peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fill", action="store_true", help="measure the lines with no result")
    parser.add_argument("--again", action="store_true", help="measure every line")
    parser.add_argument(
        "--older", action="store_true", help="check older releases of the libraries"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    table = TABLES / "sharded.jsonl"
    configs = json.loads((TABLES / "configs.json").read_text(encoding="utf-8"))
    cases = [json.loads(line) for line in table.read_text(encoding="utf-8").splitlines()]
    errors = []
    for case in cases:
        config = configs[case["model"]]
        should_save = args.again or (args.fill and "measured" not in case)
        if should_save or args.older:
            case["measured"] = measure(config, case)
        if should_save:
            table.write_text("".join(f"{json.dumps(row)}\n" for row in cases), encoding="utf-8")
        if "measured" in case:
            memory = estimate_for(config, case)
            errors.append(memory.peak_bytes / case["measured"] - 1)
            print(f"{errors[-1]:+6.1%} at {memory.peak_moment:9} {json.dumps(case)}", flush=True)
    print(f"{len(errors)} cases, from {min(errors):+.1%} to {max(errors):+.1%}")
    return int(min(errors) < -TOLERANCE or (max(errors) > TOLERANCE and not args.older))


if __name__ == "__main__":
    raise SystemExit(main())
