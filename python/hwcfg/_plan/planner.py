"""plan(): from a model and the caller's keywords to a Plan."""

import os
from collections.abc import Iterable, Mapping
from typing import Literal

from hwcfg._model.settings import (
    Attention,
    Device,
    Loss,
    Method,
    Optimizer,
    Quantization,
)
from hwcfg._model.sources import describe
from hwcfg._plan.choices.batch import read_batch
from hwcfg._plan.choices.decision import Decision, Pins, decide, make_job
from hwcfg._plan.hardware.machine import describe_machine
from hwcfg._plan.hardware.node import read_hardware
from hwcfg._plan.result import Plan, explained
from hwcfg._plan.wording.assumptions import assumptions_of
from hwcfg._plan.wording.reasons import explain

# The settings that change the numerics or need another package, and so are never chosen.
RECIPE = (
    *("optimizer", "loss", "keep_logits", "attention_mask"),
    *("lora_rank", "lora_targets", "lora_dropout", "quantization"),
)


def plan(
    model: object,
    *,
    seq_len: int | None = None,
    global_batch: int | None = None,
    global_batch_tokens: int | None = None,
    optimizer: Optimizer = "adamw",
    loss: Loss = "plain",
    keep_logits: bool = False,
    attention_mask: bool = True,
    lora_rank: int | None = None,
    lora_targets: Literal["all-linear"] | Iterable[str] | None = None,
    lora_dropout: float | None = None,
    quantization: Quantization | None = None,
    method: Method = "auto",
    example: Mapping[str, object] | None = None,
    device: Device | None = None,
    precision: Literal["32-true", "bf16-true", "bf16-mixed", "16-mixed"] | None = None,
    micro_batch: int | None = None,
    grad_accum: int | None = None,
    eval_batch: int | None = None,
    world_size: int | None = None,
    checkpointing: bool | None = None,
    zero: int | None = None,
    attn_implementation: Attention | None = None,
    num_threads: int | None = None,
    dataloader_workers: int | None = None,
    gpu: str | None = None,
    gpu_count: int | None = None,
    gpu_memory_gib: float | None = None,
    ram_gib: float | None = None,
    cpu_count: int | None = None,
    sysroot: str | os.PathLike[str] | None = None,
) -> Plan:
    """Training settings that fit a model on this machine and keep the global batch exactly.

    It never picks another optimizer or loss, LoRA or quantization by itself. Where one of them
    would make the job fit, the plan's reasons offer it.

    Args:
        model: A Hugging Face config (a dict, a config.json, its folder, a name on the Hub or an
            object with `to_dict()`), a size such as "7B" or 7, or a `torch.nn.Module`.
        seq_len: Tokens in a sequence. The default is 2048, or the model's longest if that is less.
        global_batch: Sequences in a step, over all ranks. The default is 64, rounded up to divide
            among the ranks.
        global_batch_tokens: The global batch in tokens, in place of `global_batch`.
        optimizer: "adamw" (fused), "adamw-foreach", "adamw-8bit" or "adafactor".
        loss: "plain"; "fused", one kernel over whole logits; or "chunked", with no whole logits.
            The last two are Liger's, with its fused norms and rotations.
        keep_logits: Whether the loop holds the model's output during backward. Trainer does not.
        attention_mask: False promises that batches are neither padded nor packed.
        lora_rank: Trains LoRA adapters of this rank, and freezes the model. Where `model` is a
            saved adapter, its own rank, targets and dropout are the defaults.
        lora_targets: "all-linear", the default, or names of modules such as ["q_proj", "v_proj"].
        lora_dropout: The probability of dropout on the adapters' inputs. The default is 0.
        quantization: "nf4" or "nf4-double" packs the frozen weights, as QLoRA does.
        method: "formula", "trace", or "auto" for a formula where the model has one.
        example: One sample's inputs by name, for a module. `seq_len` is then not needed.
        device, precision, micro_batch, grad_accum, world_size: Each pins the Plan's field.
        checkpointing, zero, attn_implementation, num_threads, dataloader_workers: So do these.
        eval_batch: Pins the sequences in one pass of an evaluation on one rank.
        gpu: A card to plan for in place of this node's, such as "H100" or "rtx 4090".
        gpu_count: A node's GPUs, each with one rank; 0 for none. Under a launcher, the plan is
            still for all the ranks that it started.
        gpu_memory_gib: The memory of each GPU, for a card that `gpu` does not know.
        ram_gib: A node's RAM.
        cpu_count: A node's CPUs.
        sysroot: A file from `hwcfg capture`, or a folder with proc/ and sys/, to plan for that
            machine with one rank on each GPU.

    Returns:
        The plan, whether or not it fits.

    Raises:
        ValueError: A value is wrong, two contradict each other, the global batch does not divide
            among the ranks, the launcher does not state their number, or the model cannot be
            described.
        TypeError: An argument has the wrong type.
        OSError: The model's config cannot be found or fetched.
        ImportError: The model needs the `trace` or the `hub` extra.
        DeviceError: The machine is not described, and a fault leaves it no usable GPU, or its
            accelerator is one that hwcfg does not support, or `device` is "cuda" and it has no
            GPU. With `device="cpu"` this is never raised.

    Example:
        >>> import hwcfg
        >>> hwcfg.plan("7B", gpu="rtx 4090").fits
        False
        >>> hwcfg.plan("7B", gpu="rtx 4090", lora_rank=16, quantization="nf4").fits
        True
    """
    batch = read_batch(
        global_batch=global_batch,
        global_batch_tokens=global_batch_tokens,
        micro_batch=micro_batch,
        grad_accum=grad_accum,
    )
    hardware = read_hardware(
        device=device,
        world_size=world_size,
        gpu=gpu,
        gpu_count=gpu_count,
        gpu_memory_gib=gpu_memory_gib,
        ram_gib=ram_gib,
        cpu_count=cpu_count,
        sysroot=sysroot,
    )
    pins = Pins(
        seq_len=seq_len,
        precision=precision,
        checkpointing=checkpointing,
        zero=zero,
        attn_implementation=attn_implementation,
        num_threads=num_threads,
        dataloader_workers=dataloader_workers,
        eval_batch=eval_batch,
    )
    recipe = {
        "optimizer": optimizer,
        "loss": loss,
        "keep_logits": keep_logits,
        "attention_mask": attention_mask,
        "lora_rank": lora_rank,
        "lora_targets": lora_targets,
        "lora_dropout": lora_dropout,
        "quantization": quantization,
    }
    machine = describe_machine(hardware)
    job = make_job(describe(model, method=method, example=example), machine, batch, pins, recipe)
    return _plan_of(decide(job, pins))


def _plan_of(decision: Decision) -> Plan:
    assumptions = assumptions_of(decision)
    option, job = decision.option, decision.job
    copied = (*RECIPE, "seq_len", "precision", "attn_implementation")
    return explained(
        explain(decision, assumptions),
        fits=decision.fits,
        device=job.machine.device,
        micro_batch=option.micro_batch,
        grad_accum=decision.grad_accum,
        world_size=job.machine.world_size,
        checkpointing=option.checkpointing,
        zero=option.zero,
        num_threads=decision.num_threads,
        dataloader_workers=decision.dataloader_workers,
        capacity_bytes=job.machine.capacity_bytes,
        budget_bytes=job.machine.budget_bytes,
        memory=decision.memory,
        assumptions=assumptions,
        task_type=job.model.task,
        prequantized=job.model.quantization is not None,
        dequantize=job.model.dequantize,
        host_bytes=option.host_ram.node_bytes or None,
        eval_batch=decision.evaluation.batch,
        eval_loss_only=decision.evaluation.outputs == "loss",
        ddp=option.settings.ddp,
        described=job.machine.described,
        **{name: getattr(job.settings, name) for name in copied},
    )
