"""plan(), which turns a model and the caller's keywords into a Plan."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from hwcfg._cost.estimate import estimate_step
from hwcfg._model.kernel_rules import Attention, Device
from hwcfg._model.recipe import Loss, Optimizer, Quantization
from hwcfg._model.sources import Method
from hwcfg._model.trainers import Trainer
from hwcfg._plan.choices.decision import decide
from hwcfg._plan.hardware.keywords import read_hardware
from hwcfg._plan.hardware.machine import describe_machine
from hwcfg._plan.request import read_request
from hwcfg._plan.result import Plan
from hwcfg._plan.timing import time_step
from hwcfg._plan.wording.assumptions import list_assumptions
from hwcfg._plan.wording.reason import Spelling, as_keywords, with_reasons
from hwcfg._plan.wording.reasons import list_reasons
from hwcfg._plan.wording.timing import time_assumptions


def plan(
    model: object,
    *,
    seq_len: int | None = None,
    global_batch: int | None = None,
    global_batch_tokens: int | None = None,
    tokens: float | str | None = None,
    trainer: Trainer = "trainer",
    beta: float | None = None,
    precompute_ref_log_probs: bool = False,
    completion_len: int | None = None,
    num_generations: int | None = None,
    generation_batch_size: int | None = None,
    optimizer: Optimizer = "adamw",
    loss: Loss | None = None,
    keep_logits: bool = False,
    attention_mask: bool = True,
    lora_rank: int | None = None,
    lora_targets: Literal["all-linear"] | Iterable[str] | None = None,
    lora_dropout: float | None = None,
    lora_modules_to_save: str | Iterable[str] | None = None,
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
    """Chooses training settings that fit a model on this machine, for an exact global batch.

    It never changes the optimizer or the loss, or turns on LoRA or quantization, by itself. If one
    of those would make the job fit, the plan's reasons suggest it.

    Args:
        model: A Hugging Face config (a dict, a config.json, its folder, a name on the Hub or an
            object with `to_dict()`), a size such as "7B" or 7, or a `torch.nn.Module`.
        seq_len: Tokens in a sequence, with the prompt and the completion together. The default is
            2048, or the model's maximum if that is less.
        global_batch: Samples in a step, over all ranks: sequences, pairs for DPO, or completions
            for GRPO. The default is 64, rounded up to divide among the ranks.
        global_batch_tokens: The global batch in tokens, in place of `global_batch`.
        tokens: The tokens of the whole run, such as 2e9 or "2B", for its duration and GPU-hours.
        trainer: "trainer" for transformers' Trainer or a plain loop, or "sft", "dpo" or "grpo" for
            TRL's SFTTrainer, DPOTrainer or GRPOTrainer.
        beta: DPO's or GRPO's `beta`. GRPO needs a reference model only if it is above its default
            of 0. It does not change DPO's memory.
        precompute_ref_log_probs: Whether DPO runs its reference once before training, so that it
            need not keep a second model.
        completion_len: The most tokens that GRPO generates for a prompt, which has the rest of
            `seq_len`. The default is 512, or half of `seq_len` if that is less.
        num_generations: GRPO's completions for each prompt. The default is 8.
        generation_batch_size: The completions that GRPO generates at once, over all ranks. The
            default is the global batch.
        optimizer: "adamw" (fused), "adamw-foreach", "adamw-8bit" or "adafactor".
        loss: "plain"; "fused", one kernel over the full logits; or "chunked", which never builds
            them. The last two are Liger's, with its fused norms and rotary embeddings. None is the
            trainer's own: "plain" for Trainer, and for TRL its own "chunked" loss, which is the
            only one that it takes.
        keep_logits: Whether the loop holds the model's output during backward. Trainer does not.
        attention_mask: False promises that batches are neither padded nor packed.
        lora_rank: Trains LoRA adapters of this rank, and freezes the model. If `model` is a
            saved adapter, its own rank, targets and dropout are the defaults.
        lora_targets: "all-linear", the default, or names of modules such as ["q_proj", "v_proj"].
        lora_dropout: The probability of dropout on the adapters' inputs. The default is 0.
        lora_modules_to_save: The embeddings or the head to train in full beside the adapters, such
            as ["embed_tokens", "lm_head"].
        quantization: "nf4" or "nf4-double" quantizes the frozen weights, as QLoRA does.
        method: "formula", "trace", or "auto" for a formula where the model has one.
        example: One sample's inputs by name, for a module. `seq_len` is then not needed.
        device, precision, micro_batch, grad_accum, eval_batch, world_size: Each of these pins the
            Plan's field of the same name, which the plan would otherwise choose.
        checkpointing, zero, attn_implementation, num_threads, dataloader_workers: These too pin
            the Plan's fields.
        gpu: A card to plan for in place of this node's, such as "H100" or "rtx 4090". With a
            count, as in "8xH100", it is a node of so many, or several whole nodes.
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
            among the ranks, the launcher does not state their number, the model cannot be
            described, or the installed TRL is older than 1.21.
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
    return make_plan(dict(locals()))


def make_plan(keywords: Mapping[str, Any], spell: Spelling = as_keywords) -> Plan:
    """Takes plan()'s keywords, of which only `model` is required. `spell` writes the remedies."""
    machine = describe_machine(read_hardware(keywords))
    request = read_request(keywords)
    decision = decide(request, machine)
    option, job = decision.option, decision.option.job
    evaluation, recipe = decision.evaluation, job.workload.recipe
    eval_batch = evaluation.batch.value if evaluation.peak_bytes else None
    memory = estimate_step(option.step, option.micro_batch, eval_batch)
    timing = time_step(option, request.tokens)
    assumptions = (*memory.assumptions, *list_assumptions(decision), *time_assumptions(timing, job))
    chosen = {name: c.value for name, c in decision.choices.items() if name in Plan._fields}
    return with_reasons(
        Plan,
        list_reasons(decision, timing, assumptions, spell),
        **recipe._asdict() | chosen,
        fits=decision.fits,
        capacity_bytes=job.machine.capacity_bytes,
        budget_bytes=job.machine.budget_bytes,
        memory=memory,
        assumptions=assumptions,
        task_type=job.model.task,
        prequantized=job.model.quantization is not None,
        dequantize=job.model.dequantize,
        host_bytes=option.host_ram.node_bytes or None,
        eval_loss_only=evaluation.loss_only,
        ddp=option.workload.uses_ddp,
        described=job.machine.described,
        step_flops=timing.step_flops,
        peak_flops=timing.peak_flops,
        step_seconds=timing.step_seconds,
        step_seconds_range=timing.step_seconds_range,
        tokens=timing.tokens,
        run_seconds_range=timing.run_seconds_range,
    )
