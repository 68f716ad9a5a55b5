"""The Plan that plan() returns."""

import warnings
from typing import TYPE_CHECKING, Any

from hwcfg._base import Record, no_fork
from hwcfg._base.arguments import finite_number
from hwcfg._base.migrations import pickles
from hwcfg._cost.estimate import MemoryEstimate
from hwcfg._cost.workload import Precision, weight_dtype_name
from hwcfg._model.kernel_rules import Attention, Device
from hwcfg._model.recipe import LoraTargets, Loss, Optimizer, Quantization
from hwcfg._model.trainers import Trainer
from hwcfg._plan import hugging_face
from hwcfg._plan.trainer_checks import require_trainer_runs_plan
from hwcfg._plan.wording.reason import PRINTED_WIDTH, reasons_of

if TYPE_CHECKING:
    import torch

    from hwcfg._plan.wording.page import Page

_ABOVE_THE_PEAK = (
    "this MFU is above 100%. The time may be for one micro batch, or taken without "
    "torch.cuda.synchronize(); sequences may be shorter than seq_len; float32 may run as TF32; or "
    "the kernels may skip most of the attention scores"
)


class Plan(Record):
    """Training settings for a model and a machine. `print(plan)` shows them with their reasons.

    Attributes:
        fits: Whether the whole job's peak is within the budget, the host has the RAM to load the
            model and to save it, and the model takes sequences of this length.
        device: "cuda" (AMD's GPUs too), "mps" or "cpu".
        precision: "32-true", "bf16-true", "bf16-mixed" or "16-mixed".
        micro_batch: Samples in one forward and backward pass on one rank. A sample is a sequence,
            or for DPO a pair of them.
        grad_accum: Micro batches in an optimizer step.
        world_size: Ranks on all nodes.
        checkpointing: Whether each layer's activations are recomputed in backward.
        zero: The ZeRO stage: 0 shards nothing, 2 the optimizer's state and the gradients, and 3
            the weights too. It is 1 only if that was pinned.
        attn_implementation: transformers' name for the attention kernel.
        num_threads: The argument for `torch.set_num_threads()`.
        dataloader_workers: The `num_workers` of each rank's DataLoader.
        capacity_bytes: A rank's memory: its GPU's total or limit, or its share of RAM.
        budget_bytes: How much of that the tensors may take.
        memory: The estimate of the peak, over loading, training, evaluating and saving.
        reasons: A line for each choice, warning and assumption, and if the plan does not fit,
            what would.
        seq_len: Tokens in a sequence, or None for a model whose inputs have no length to set.
        trainer, optimizer, keep_logits, attention_mask: As plan() was given them.
        loss: As plan() was given it, or else the trainer's own.
        lora_rank, lora_targets, lora_dropout, lora_modules_to_save, quantization: As plan() was
            given them, or else as a saved adapter or the model's config has them.
        precompute_ref_log_probs: Whether DPO's reference runs only before training.
        beta: As plan() was given it. Otherwise it is 0 for GRPO, and None for any other trainer.
        completion_len, num_generations, generation_batch_size: GRPO's settings, or else None.
        task_type: peft's name for the model's head, such as "CAUSAL_LM", or None.
        host_bytes: The RAM that a node needs to load the model onto its GPUs and to save a
            checkpoint. It is None if training itself runs in RAM.
        prequantized: Whether the checkpoint is already quantized, according to its config.
        dequantize: Whether the checkpoint is MXFP4, which is dequantized as it is loaded.
        eval_batch: Samples in one pass of an evaluation on one rank.
        eval_loss_only: Whether an evaluation has room only for the loss, and not for logits.
        described: Whether the plan is for a machine that was described or captured, and not for
            this one.
        ddp: Whether DistributedDataParallel wraps the model, and so keeps a second copy of the
            gradients.
        assumptions: What the plan takes for granted about the model, the job and the machine.
        step_flops: The model's FLOPs in one optimizer step over all ranks, as MFU counts them:
            matrix products and convolutions, with all of the attention scores and with no
            recomputation. It is None only in a plan that an earlier release pickled.
        peak_flops: The dense peak of all the ranks' GPUs together, in FLOP/s of the plan's
            precision, or None if that is not known.
        step_seconds: The predicted time of one optimizer step, or None where the network, PCIe or
            anything else that hwcfg cannot know decides it. The reasons say which.
        step_seconds_range: The least and the most that a step is expected to take. Where
            `step_seconds` is None, so is the most, and the least is the best case or None.
        tokens: The tokens of the whole run, as plan() was given them.
        run_seconds_range: The same pair for all the steps that `tokens` take.

    Example:
        >>> import hwcfg
        >>> plan = hwcfg.plan("1B", seq_len=1024, global_batch=256, gpu="H100", gpu_count=8)
        >>> plan.fits, plan.micro_batch * plan.grad_accum * plan.world_size
        (True, 256)
    """

    __module__ = "hwcfg"

    fits: bool
    device: Device
    precision: Precision
    micro_batch: int
    grad_accum: int
    world_size: int
    checkpointing: bool
    zero: int
    attn_implementation: Attention
    num_threads: int
    dataloader_workers: int
    capacity_bytes: int
    budget_bytes: int
    memory: MemoryEstimate
    reasons: tuple[str, ...]
    seq_len: int | None
    optimizer: Optimizer
    loss: Loss
    keep_logits: bool
    attention_mask: bool
    lora_rank: int | None
    lora_targets: LoraTargets
    lora_dropout: float
    quantization: Quantization | None
    task_type: str | None
    host_bytes: int | None
    prequantized: bool
    dequantize: bool
    eval_batch: int
    eval_loss_only: bool
    described: bool
    ddp: bool
    assumptions: tuple[str, ...]
    lora_modules_to_save: tuple[str, ...]
    trainer: Trainer
    beta: float | None
    precompute_ref_log_probs: bool
    completion_len: int | None
    num_generations: int | None
    generation_batch_size: int | None
    step_flops: int | None
    peak_flops: float | None
    step_seconds: float | None
    step_seconds_range: tuple[float | None, float | None]
    tokens: int | None
    run_seconds_range: tuple[float | None, float | None]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickles.upgrade_plan(state))

    @property
    def global_batch(self) -> int:
        """Samples in a step, over all ranks."""
        return self.micro_batch * self.grad_accum * self.world_size

    @property
    def dtype_name(self) -> str:
        """The type to hold the weights in: "bfloat16" for bf16-true, and else "float32"."""
        return weight_dtype_name(self.precision)

    @property
    def dtype(self) -> "torch.dtype":
        """The torch.dtype called `dtype_name`. Reading this imports torch."""
        try:
            import torch
        except ImportError as error:
            advice = f"Plan.dtype needs torch ({error}); dtype_name is {self.dtype_name!r}"
            raise ImportError(advice, name="torch") from error
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    def mfu(self, step_seconds: float) -> float | None:
        """The model FLOPs utilisation of a step that took so long, as a share of `peak_flops`.

        It warns if the result is above 1, which means that the step did less than `step_flops`.

        Args:
            step_seconds: The measured time of one optimizer step, with all of its micro batches.

        Returns:
            A share such as 0.41, or None if the GPUs' peak is not known.

        Raises:
            TypeError, ValueError: `step_seconds` is not a finite number above zero.

        Example:
            >>> import hwcfg
            >>> plan = hwcfg.plan("7B", seq_len=4096, global_batch=64, gpu="8xH100")
            >>> 0.3 < plan.mfu(4.0) < 0.5
            True
        """
        seconds = finite_number("step_seconds", step_seconds)
        if self.step_flops is None or not self.peak_flops:
            return None
        share = self.step_flops / seconds / self.peak_flops
        if share > 1:
            warnings.warn(_ABOVE_THE_PEAK, RuntimeWarning, stacklevel=2)
        return share

    def to_dict(self) -> dict[str, Any]:
        """Every field, with `global_batch` and `dtype_name`, ready for JSON."""
        derived = {"global_batch": self.global_batch, "dtype_name": self.dtype_name}
        return super().to_dict() | derived

    def hf_args(self) -> dict[str, Any]:
        """Keywords for the trainer's config class, as the installed version names them.

        That class is `transformers.TrainingArguments`, or TRL's `SFTConfig`, `DPOConfig` or
        `GRPOConfig`. For TRL, they include the lengths, and `model_args()` as `model_init_kwargs`.
        It warns if the plan does not fit.

        Raises:
            ValueError: The plan is for TRL, and the installed release is older than 1.21.
            RuntimeError: Trainer would not run the plan in this process. It cannot see the
                launcher's ranks, it would have another number of them, it would take several
                GPUs for one rank, or it cannot shard here. Or the plan is sharded, and
                transformers is older than 5.17 or accelerate than 1.15.
        """
        require_trainer_runs_plan(self)
        if not self.fits:
            warnings.warn("this plan does not fit; see its reasons", RuntimeWarning, stacklevel=2)
        return hugging_face.training_arguments(self)

    def model_args(self) -> dict[str, Any]:
        """Keywords for `from_pretrained`: the type, the attention kernel and any quantization.

        They keep each rank from holding its own copy of the model in RAM. An unsharded model goes
        straight to this rank's GPU, and a sharded one is mapped from its files. For an MXFP4
        checkpoint this imports transformers, to make the object that asks for dequantizing it.
        """
        return hugging_face.model_arguments(self)

    def lora_args(self) -> dict[str, Any]:
        """Keywords for `peft.LoraConfig`: the rank, the modules, the dropout and the task.

        Raises:
            ValueError: The plan has no `lora_rank`.
        """
        return hugging_face.lora_arguments(self)

    def __str__(self) -> str:
        return page_of(self).text(PRINTED_WIDTH)

    def _repr_html_(self) -> str:
        return page_of(self).html()


def page_of(plan: Plan) -> "Page":
    with no_fork:
        from hwcfg._plan.wording.page import Page

    memory = plan.memory
    peak = memory.peak_moment, memory.breakdown, memory.peak_bytes
    return Page(reasons_of(plan), "on each rank", *peak, plan.budget_bytes, plan.fits)
