"""plan(): each choice, in order, with its reason."""

from hwcfg._base.units import counted
from hwcfg._training.planning.batch import largest_divisor, sequences_per_rank
from hwcfg._training.planning.checks import (
    ATTENTION_IMPLEMENTATIONS,
    count,
    flag,
    one_of,
    precision_name,
    zero_stage,
)
from hwcfg._training.planning.machine import FIXED_HEADROOM, GIB, Machine, describe_machine
from hwcfg._training.planning.result import Plan
from hwcfg._training.planning.search import Job, Option, can_shard, remedies, search
from hwcfg._training.planning.shape import read_shape

_GIVEN = "as given"
_MOST_LOADER_WORKERS = 4  # tokenized text needs few, and each costs RAM and shared memory
_SHARDED = (
    None,
    "optimizer state",
    "optimizer state and gradients",
    "optimizer state, gradients and weights",
)


def plan(
    model: object,
    *,
    seq_len: int,
    global_batch_tokens: int,
    lora_rank: int | None = None,
    attention_mask: bool = True,
    device: str | None = None,
    precision: str | None = None,
    micro_batch: int | None = None,
    grad_accum: int | None = None,
    world_size: int | None = None,
    checkpointing: bool | None = None,
    zero: int | None = None,
    attn_implementation: str | None = None,
    num_threads: int | None = None,
    dataloader_workers: int | None = None,
    gpu_count: int | None = None,
    gpu_memory_gib: float | None = None,
    ram_gib: float | None = None,
    cpu_count: int | None = None,
) -> Plan:
    """Training settings that fit `model` on this machine and keep the global batch exactly.

    `model`, `lora_rank` and `attention_mask` are as for estimate_memory(). The keywords from
    `device` to `dataloader_workers` pin the Plan's field of that name. The last four describe
    one node, in place of this one.
    """
    shape = read_shape(model)
    seq_len = count("seq_len", seq_len)
    tokens = count("global_batch_tokens", global_batch_tokens)
    lora_rank = None if lora_rank is None else count("lora_rank", lora_rank)
    micro_batch = None if micro_batch is None else count("micro_batch", micro_batch)
    grad_accum = None if grad_accum is None else count("grad_accum", grad_accum)
    machine = describe_machine(
        device=device,
        world_size=world_size,
        gpu_count=gpu_count,
        gpu_memory_gib=gpu_memory_gib,
        ram_gib=ram_gib,
        cpu_count=cpu_count,
    )
    sequences = sequences_per_rank(tokens, seq_len, machine.world_size, micro_batch, grad_accum)
    pinned_batch = micro_batch or (sequences // grad_accum if grad_accum else None)

    precision, precision_reason = _choose_precision(precision, machine, lora_rank)
    attention, attention_reason = _choose_attention(attn_implementation, machine, precision)
    job = Job(
        shape=shape,
        machine=machine,
        world_size=machine.world_size,
        seq_len=seq_len,
        precision=precision,
        lora_rank=lora_rank,
        attention_mask=flag("attention_mask", attention_mask),
        eager=attention == "eager",
        least_micro_batch=pinned_batch or 1,
        zero=None if zero is None else zero_stage(zero),
        checkpointing=None if checkpointing is None else flag("checkpointing", checkpointing),
    )
    option = search(job)

    most = option.step.largest_micro_batch(option.budget_bytes)
    batch = pinned_batch or largest_divisor(sequences, max(most, 1))
    if pinned_batch:
        batch_reason = _GIVEN if micro_batch else "follows from grad_accum"
    elif not most:
        batch_reason = "the least there is"
    elif batch == sequences:
        batch_reason = "all of a rank's share of the global batch"
    else:
        batch_reason = f"the largest divisor of a rank's {sequences:,} sequences up to {most:,}"
        batch_reason += ", the most that fit"
    product = f"{batch} x {sequences // batch} x {counted(machine.world_size, 'rank')} x {seq_len}"

    choices = {
        "device": (machine.device, machine.device_reason),
        "world_size": (machine.world_size, machine.world_reason),
        "precision": (precision, precision_reason),
        "zero": (option.zero, _zero_reason(job, option)),
        "checkpointing": (option.checkpointing, _checkpointing_reason(job, option)),
        "micro_batch": (batch, batch_reason),
        "grad_accum": (sequences // batch, f"{product} keeps {tokens:,} tokens a step"),
        "attn_implementation": (attention, attention_reason),
        **_share_cpus(machine, num_threads, dataloader_workers),
    }
    memory = option.step.estimate(batch)
    reasons = [f"model: {shape.parameters:,} parameters, {shape.description}"]
    if 0 < shape.positions < seq_len:
        reasons.append(f"seq_len: the model has only {shape.positions} positions and will fail")
    reasons += [f"{name}={value}: {reason}" for name, (value, reason) in choices.items()]
    reasons.append(f"fits={option.fits}: {_memory_reason(memory.peak_bytes, machine, option)}")
    if not option.fits:
        changes = remedies(job, option, sequences * machine.world_size)
        reasons += [f"would fit: {change}" for change in changes]
    return Plan(
        fits=option.fits,
        capacity_bytes=machine.capacity_bytes,
        budget_bytes=option.budget_bytes,
        memory=memory,
        reasons=tuple(reasons),
        **{name: value for name, (value, _) in choices.items()},
    )


def _choose_precision(pinned: str | None, machine: Machine, lora: int | None) -> tuple[str, str]:
    if pinned is not None:
        emulated = precision_name(pinned).startswith("bf16") and not machine.bf16
        caveat = ", though a GPU lacks native bfloat16" if machine.device != "cpu" else ""
        return pinned, _GIVEN + (caveat if emulated else "")
    if machine.device == "cpu":
        return "32-true", "most CPUs only emulate 16-bit arithmetic"
    if not machine.bf16:
        return "16-mixed", "a GPU lacks native bfloat16; float16 needs loss scaling"
    native = "native bfloat16" + ("" if machine.cards_seen else " is assumed of the hardware given")
    if lora:
        return "bf16-true", f"{native}; frozen weights need no float32 copy, and adapters keep one"
    return "bf16-mixed", native


def _choose_attention(pinned: str | None, machine: Machine, precision: str) -> tuple[str, str]:
    if pinned is not None:
        return one_of("attn_implementation", pinned, ATTENTION_IMPLEMENTATIONS), _GIVEN
    if machine.flash_attention and precision != "32-true":
        return "flash_attention_2", "it is installed, and every visible GPU runs it"
    return "sdpa", "torch's own, which needs no other package"


def _zero_reason(job: Job, option: Option) -> str:
    if job.zero is not None:
        return _GIVEN
    if not can_shard(job):
        return "sharding needs several GPUs"
    if not option.fits:
        return "the stage that needs least memory"
    if not option.zero:
        return "each GPU holds a whole copy of the model"
    return f"the lowest stage that fits; it shards {_SHARDED[option.zero]}"


def _checkpointing_reason(job: Job, option: Option) -> str:
    if job.checkpointing is not None:
        return _GIVEN
    if not option.fits:
        return "the choice that needs least memory"
    if option.checkpointing:
        return "nothing fits without it; it costs a second forward pass"
    return "the activations fit"


def _memory_reason(peak_bytes: int, machine: Machine, option: Option) -> str:
    if machine.in_ram:
        kind = "of RAM a rank" if machine.local_ranks > 1 else "of RAM"
        uses = "the system", "Python and torch"
    else:
        kind, uses = "a GPU", ("fragmentation", "the CUDA context")
    shard = f" and {option.reserved_bytes / GIB:.1f} GiB for FSDP's shard of the weights"
    return (
        f"the peak is {peak_bytes / GIB:,.1f} GiB and the budget {option.budget_bytes / GIB:,.1f}: "
        f"{machine.capacity_bytes / GIB:,.1f} GiB {kind}, less headroom of "
        f"{machine.headroom_percent}% for {uses[0]}{',' if option.reserved_bytes else ' and'} "
        f"{FIXED_HEADROOM // GIB} GiB for {uses[1]}{shard if option.reserved_bytes else ''}"
    )


def _share_cpus(
    machine: Machine, threads: int | None, workers: int | None
) -> dict[str, tuple[int, str]]:
    threads = None if threads is None else count("num_threads", threads)
    share = counted(machine.cpus, "usable CPU")
    if machine.local_ranks > 1:
        share += f" for each of {machine.local_ranks} local ranks"
    if workers is not None:
        workers, workers_reason = count("dataloader_workers", workers, minimum=0), _GIVEN
    elif machine.device == "cpu":
        workers, workers_reason = 0, "the CPUs are busy with the model"
    else:
        workers = max(min(machine.cpus - (threads or 1), _MOST_LOADER_WORKERS), 0)
        workers_reason = f"up to {_MOST_LOADER_WORKERS} of the CPUs that training can spare"
    rest = (max(machine.cpus - workers, 1), share + (", less the workers" if workers else ""))
    return {
        "num_threads": (threads, _GIVEN) if threads else rest,
        "dataloader_workers": (workers, workers_reason),
    }
