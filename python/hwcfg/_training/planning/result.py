"""What plan() returns."""

import warnings

from hwcfg._base import Record
from hwcfg._training.planning.estimate import MemoryEstimate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Plan(Record):
    """Training settings. `reasons` has a line for each, and if `fits` is false, what would fit."""

    __module__ = "hwcfg"

    fits: bool
    device: str
    precision: str
    micro_batch: int
    grad_accum: int
    world_size: int
    checkpointing: bool
    zero: int
    attn_implementation: str
    num_threads: int
    dataloader_workers: int
    capacity_bytes: int
    budget_bytes: int
    memory: MemoryEstimate
    reasons: tuple[str, ...]

    def to_dict(self) -> "dict[str, Any]":
        """Every field, ready for JSON."""
        return self._asdict() | {"memory": self.memory.to_dict(), "reasons": list(self.reasons)}

    def hf_args(self) -> "dict[str, Any]":
        """Keywords for transformers.TrainingArguments.

        Trainer does not load the model: pass it `attn_implementation`, and a dtype of bfloat16
        if the precision is bf16-true, else float32.
        """
        if not self.fits:
            warnings.warn("this plan does not fit; see its reasons", RuntimeWarning, stacklevel=2)
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": self.micro_batch,
            "gradient_accumulation_steps": self.grad_accum,
            "bf16": self.precision == "bf16-mixed",
            "fp16": self.precision == "16-mixed",
            "gradient_checkpointing": self.checkpointing,
            "optim": "adamw_torch_fused",
            "dataloader_num_workers": self.dataloader_workers,
            "dataloader_pin_memory": self.device == "cuda",
            "use_cpu": self.device == "cpu",
        }
        if self.checkpointing:
            arguments["gradient_checkpointing_kwargs"] = {"use_reentrant": False}
        if self.zero:
            arguments |= {
                "fsdp": True,
                "fsdp_config": {"version": 2, "reshard_after_forward": self.zero == 3},
                # Otherwise FSDP keeps whole gradients until a step's last micro batch.
                "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
            }
        elif self.world_size > 1:
            arguments["ddp_find_unused_parameters"] = False
        return arguments
