"""Torch jobs with nothing wrong. Most of them resemble one of the faults."""

import gc
import subprocess
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from job_checks.programs import CHECKPOINTS, MIB
from job_checks.programs.training import (
    BATCH,
    FEATURES,
    RANK,
    Samples,
    batch_loader,
    random_batch,
    train,
)


def loop(workers: int, seconds: int) -> None:
    train(batch_loader(workers=workers), seconds)


def array_epochs() -> None:
    """Workers share an array of 512 MiB without copying it, and are forked anew for each epoch."""
    array = np.random.default_rng(0).random((512 * MIB // FEATURES // 4, FEATURES), np.float32)
    samples = Samples(lambda index: torch.tensor(array[index]), len(array))
    epoch = torch.utils.data.RandomSampler(samples, replacement=True, num_samples=40 * BATCH)
    torch.set_num_threads(1)
    train(torch.utils.data.DataLoader(samples, BATCH, sampler=epoch, num_workers=2))


def collecting_workers() -> None:
    """A full collection writes to every imported object, so each worker copies those pages once."""
    import transformers

    def load(index: int) -> dict[str, Any]:
        if index % 200 == 0:
            gc.collect()
        tokens = (index + torch.arange(128)) % 1000
        return {"input_ids": tokens, "labels": tokens}

    class StopOnTime(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_arguments: Any, **_objects: Any) -> None:
            self.end = time.monotonic() + 25

        def on_step_end(self, _arguments: Any, _state: Any, control: Any, **_objects: Any) -> None:
            control.should_training_stop = time.monotonic() > self.end

    torch.set_num_threads(1)
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    arguments = transformers.TrainingArguments(
        output_dir=str(CHECKPOINTS),
        dataloader_num_workers=2,
        dataloader_pin_memory=False,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.LlamaForCausalLM(config)
    transformers.Trainer(model, arguments, None, Samples(load), callbacks=[StopOnTime()]).train()


def long_start_up() -> None:
    """Loads 3 GiB at a steady 128 MiB a second, and then trains."""
    shards = []
    for _ in range(96):
        shards.append(torch.ones(32 * MIB, dtype=torch.uint8))
        time.sleep(0.25)
    train(batch_loader(), 15)


def evaluation_on_rank_0() -> None:
    """After 12 s of training, the other ranks wait 15 s while rank 0 evaluates and saves."""
    evaluated = False

    def after_step(trained: float, model: Any) -> None:
        nonlocal evaluated
        if evaluated or trained < 12:
            return
        evaluated = True
        for number in range(3 if RANK == 0 else 0):
            end = time.monotonic() + 5
            while time.monotonic() < end:
                with torch.no_grad():
                    model.module(random_batch())
            torch.save(model.module.state_dict(), CHECKPOINTS / f"{number}.pt")
        dist.barrier()

    train(batch_loader(), 25, after_step)


def killed_helper() -> None:
    """Ends its own helper process with SIGKILL halfway, and trains on."""
    with subprocess.Popen(["sleep", "600"]) as helper:

        def after_step(trained: float, _model: Any) -> None:
            if trained > 5 and helper.returncode is None:
                helper.kill()
                helper.wait()

        train(batch_loader(), 10, after_step)


def killed_helper_at_exit() -> None:
    """Ends its own helper process with SIGKILL as the last thing that it does."""
    with subprocess.Popen(["sleep", "600"]) as helper:
        train(batch_loader(), 4)
        helper.kill()
