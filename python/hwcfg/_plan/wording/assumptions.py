"""What a plan assumes about the job and the machine, beyond what its memory estimate assumes."""

from collections.abc import Iterator

from hwcfg._cost.host_ram import ONE_RANK_UPCASTS
from hwcfg._cost.library_versions import release_name
from hwcfg._cost.workload import weight_dtype_name
from hwcfg._model.kernel_rules import FLASH_ATTENTION_KERNELS
from hwcfg._plan.choices.decision import Decision
from hwcfg._plan.choices.job import Job


def list_assumptions(decision: Decision) -> tuple[str, ...]:
    return (*_about_the_job(decision), *_about_the_machine(decision.option.job))


def _about_the_job(decision: Decision) -> Iterator[str]:
    model, workload = decision.option.job.model, decision.option.job.workload
    recipe = workload.recipe
    if recipe.uses_trl:
        yield "resuming from a checkpoint is not counted"
    else:
        yield (
            "the trainer is transformers' Trainer or a plain loop; for TRL's, set trainer to "
            "'sft', 'dpo' or 'grpo'"
        )
        yield "generation and resuming from a checkpoint are not counted"
    yield "torch.compile is not used"
    if not model.loaded_dtype and recipe.uses_trl:
        yield "the trainer is given the model's name, or a model that was loaded with model_args()"
    elif not model.loaded_dtype:
        yield "the model is loaded with model_args()"
    elif model.loaded_dtype != weight_dtype_name(workload.precision):
        yield f"the module's {model.loaded_dtype} weights are converted with its to(plan.dtype)"
    if recipe.trainer in ("sft", "dpo"):
        yield f"TRL cuts each sequence to {workload.seq_len:,} tokens, as hf_args() tells it to"
    elif workload.seq_len and not recipe.uses_trl:
        yield f"no sample is longer than {workload.seq_len:,} tokens"
    if workload.recipe.quantization and workload.precision == "bf16-true":
        yield "prepare_model_for_kbit_training, which converts weights to float32, is not called"
    if model.vocabulary and not decision.evaluation.loss_only and recipe.trainer != "grpo":
        yield "the predictions that Trainer collects for compute_metrics fit in RAM"
    if (
        decision.option.zero
        and decision.option.job.machine.versions["accelerate"] >= ONE_RANK_UPCASTS
    ):
        yield f"the job has {release_name('accelerate', ONE_RANK_UPCASTS)} or later"


def _about_the_machine(job: Job) -> Iterator[str]:
    machine, kernel = job.machine, job.workload.attn_implementation
    if machine.world_size > 1:
        gpus = "the same GPUs and " if machine.device == "cuda" else ""
        yield f"every node has {gpus}the same amount of RAM"
    if machine.gpus.source == "sized":
        runs_kernel = f" and can run {kernel}" if kernel in FLASH_ATTENTION_KERNELS else ""
        yield f"the GPUs have native bfloat16{runs_kernel}"
    yield "no other job is using the RAM" if machine.in_ram else "no other job is using the GPUs"
    for problem in machine.gpus.captured_problems:
        yield f"this problem of the captured machine has been fixed: {problem.removesuffix('.')}"
    if not machine.gpus.limits_known:
        yield "the MPS daemon, which nvidia-cuda-mps-control could not reach, sets no memory limit"
    if not machine.in_ram and not machine.ram.shared_bytes:
        yield "each node has enough host RAM for the job"
