"""What a plan takes for granted about the job and the machine, beyond what its estimate does."""

from collections.abc import Iterator

from hwcfg._plan.choices.decision import Decision
from hwcfg._plan.host_ram import ONE_RANK_UPCASTS
from hwcfg._plan.hugging_face import dtype_name
from hwcfg._plan.versions import named, planned_for


def assumptions_of(decision: Decision) -> tuple[str, ...]:
    return (*decision.memory.assumptions, *_of_the_job(decision), *_of_the_machine(decision))


def _of_the_job(decision: Decision) -> Iterator[str]:
    model, settings = decision.job.model, decision.job.settings
    yield (
        "the trainer is transformers' Trainer or a plain loop; TRL's trainers, generation and "
        "resuming from a checkpoint are not counted"
    )
    yield "torch.compile is not used"
    if not model.loaded_dtype:
        yield "the model is loaded with model_args()"
    elif model.loaded_dtype != dtype_name(settings.precision):
        yield f"the module's {model.loaded_dtype} weights are converted by its to(plan.dtype)"
    if settings.seq_len:
        yield f"no sample is longer than {settings.seq_len:,} tokens"
    if settings.quantization and settings.precision == "bf16-true":
        yield "prepare_model_for_kbit_training is not called, as it converts weights to float32"
    if decision.evaluation.outputs != "loss" and model.vocabulary:
        yield "the predictions that Trainer collects for compute_metrics fit in RAM"
    if decision.option.zero and planned_for("accelerate") >= ONE_RANK_UPCASTS:
        yield f"the job has {named('accelerate', ONE_RANK_UPCASTS)} or later"


def _of_the_machine(decision: Decision) -> Iterator[str]:
    machine, kernel = decision.job.machine, decision.job.settings.attn_implementation
    if machine.world_size > 1:
        cards = "like cards and " if machine.device == "cuda" else ""
        yield f"every node has {cards}as much RAM"
    if machine.source == "sized":
        yield "the GPUs have native bfloat16" + f" and run {kernel}" * kernel.startswith("flash")
    yield f"no other job holds the {'RAM' if machine.in_ram else 'memory of the GPUs'}"
    for problem in machine.captured_problems:
        yield f"this problem of the captured machine is mended: {problem.removesuffix('.')}"
    if not machine.limits_known:
        yield "the MPS daemon, which nvidia-cuda-mps-control could not ask, sets no memory limit"
    if not machine.in_ram and not machine.ram.shared_bytes:
        yield "a node has the host RAM that the job takes"
