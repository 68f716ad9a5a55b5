"""hwcfg plan: settings for training or inference, with a picture of where the memory goes."""

import argparse
import re
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeVar

from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._cli.render.terminal import write_json
from hwcfg._model.kernel_rules import ATTENTION_IMPLEMENTATIONS, DEVICES
from hwcfg._model.recipe import ALL_LINEAR, LOSSES, OPTIMIZERS, QUANTIZATIONS
from hwcfg._model.sources import METHODS
from hwcfg._model.trainers import DEFAULT_COMPLETION_LEN, DEFAULT_NUM_GENERATIONS, TRAINERS
from hwcfg._plan.batch import DEFAULT_GLOBAL_BATCH
from hwcfg._plan.choices.settings import DEFAULT_SEQ_LEN
from hwcfg._plan.compare_gpus import compare_gpus
from hwcfg._plan.hardware.keywords import HARDWARE_KEYWORDS
from hwcfg._plan.inference.request import DEFAULT_GPU_MEMORY_UTILIZATION, DTYPES, ENGINES, MEASURE
from hwcfg._plan.planner import make_plan
from hwcfg._plan.request import PLANNED_PRECISIONS, read_request
from hwcfg._plan.result import Plan, page_of
from hwcfg._plan.wording.reason import as_keywords

if TYPE_CHECKING:
    from hwcfg._plan.inference.result import InferencePlan
    from hwcfg._plan.wording.page import Page

_Plan = TypeVar("_Plan", Plan, "InferencePlan")

EXAMPLES = (
    ("hwcfg plan HuggingFaceTB/SmolLM2-135M-Instruct", "Plan full training on this machine."),
    (
        "hwcfg plan 8B --gpu 8xH100 --seq-len 8K --tokens 2B",
        "Plan for a node of eight H100s that you do not have yet, and see how long it takes.",
    ),
    ("hwcfg plan 8B --gpu T4 --lora-rank 16 --quantization nf4", "See whether QLoRA fits on a T4."),
    ("hwcfg plan 8B --gpu H100 --trainer dpo --lora-rank 16", "Plan for TRL's DPOTrainer."),
    (
        "hwcfg plan 8B --compare-gpus",
        "List how many GPUs of each kind the job needs, and its time.",
    ),
    (
        "hwcfg plan HuggingFaceTB/SmolLM2-135M-Instruct --inference --context 2K",
        "See whether it can generate here, and for how many users at once.",
    ),
)

_SCHEMA_VERSION = 1
_ONLY_FOR_INFERENCE = (
    *("context", "concurrency", "engine", "prompt_len", "dtype", "kv_dtype"),
    *("gpu_memory_utilization", "memory_bandwidth"),
)
_FOR_BOTH = (
    *("model", "method", "attn_implementation", "device"),
    *("gpu", "gpu_count", "gpu_memory_gib", "ram_gib", "sysroot"),
)
_WITH_SUFFIX = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?|\.[0-9]{1,15}) *([km])", re.IGNORECASE)


def _tokens(text: str) -> int:
    """Reads a count, in which K and M are powers of two, as lengths and batches usually are."""
    try:
        suffixed = _WITH_SUFFIX.fullmatch(text.strip())
        if not suffixed:
            return int(text)
        number = Fraction(suffixed[1]) * (1 << 10 if suffixed[2].lower() == "k" else 1 << 20)
        if number.denominator == 1:
            return int(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number such as 4096, 8K or 4M")


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _bandwidth(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    tokens: dict[str, Any] = {"type": _tokens, "metavar": "N"}
    size: dict[str, Any] = {"type": float, "metavar": "GIB"}
    names: dict[str, Any] = {"type": _names, "nargs": "+", "metavar": "NAMES"}
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

    add = parser.add_argument_group("the job").add_argument
    add(
        "model",
        metavar="MODEL",
        help="a config.json, its folder, a name on the Hub, an adapter, or a size such as 7B",
    )
    add("--seq-len", **tokens, help=f"tokens in a sequence, such as 8K (default {DEFAULT_SEQ_LEN})")
    add(
        "--global-batch",
        **tokens,
        help=f"samples in an optimizer step, over all ranks (default {DEFAULT_GLOBAL_BATCH})",
    )
    add("--global-batch-tokens", **tokens, help="the global batch in tokens; 4M is 4,194,304")
    add("--tokens", metavar="N", help="the whole run, such as 500M or 2B, for its duration")
    add("--method", choices=METHODS, help="how the model's memory is estimated (default auto)")

    add = parser.add_argument_group("how the model is trained").add_argument
    add("--trainer", choices=TRAINERS, help="transformers' Trainer (the default), or one of TRL's")
    add("--optimizer", choices=OPTIMIZERS, help="the default is fused adamw")
    add("--loss", choices=LOSSES, help="Trainer's is plain or Liger's, and TRL's is chunked")
    add("--keep-logits", **switch, help="the loop keeps the output during backward")
    add(
        "--no-attention-mask",
        dest="attention_mask",
        action="store_false",
        default=None,
        help="batches are neither padded nor packed",
    )
    add("--lora-rank", **number, help="train LoRA adapters of this rank")
    add(
        "--lora-targets",
        **names,
        help=f"the modules to adapt, such as q_proj,v_proj (default {ALL_LINEAR})",
    )
    add("--lora-dropout", type=float, metavar="P", help="the adapters' dropout (default 0)")
    add(
        "--lora-modules-to-save",
        **names,
        help="the embeddings or head to train in full, such as embed_tokens,lm_head",
    )
    add("--quantization", choices=QUANTIZATIONS, help="quantize the frozen weights, as QLoRA does")

    add = parser.add_argument_group("TRL's DPO and GRPO").add_argument
    add("--beta", type=float, metavar="B", help="above 0, GRPO needs a reference model (default 0)")
    add(
        "--precompute-ref-log-probs",
        action="store_true",
        default=None,
        help="DPO runs its reference once, before training",
    )
    add(
        "--completion-len",
        **tokens,
        help=f"the part of --seq-len that GRPO generates (default {DEFAULT_COMPLETION_LEN})",
    )
    add(
        "--num-generations",
        **number,
        help=f"GRPO's completions for each prompt (default {DEFAULT_NUM_GENERATIONS})",
    )
    add(
        "--generation-batch-size",
        **tokens,
        help="completions that GRPO generates at once, over all ranks (default: the global batch)",
    )

    add = parser.add_argument_group("generating text, instead of training").add_argument
    add("--inference", action="store_true", help="plan for generating text; needs --context")
    add("--context", **tokens, help="the most tokens in a prompt and its answer, such as 32K")
    add("--concurrency", **number, help="sequences at once (default 1)")
    add("--engine", choices=ENGINES, help="what runs the model (default transformers)")
    add("--prompt-len", **tokens, help="the most tokens in a prompt (default: all but one)")
    add("--dtype", metavar="TYPE", help=f"{', '.join(DTYPES)} (default: the checkpoint's)")
    add("--kv-dtype", metavar="TYPE", help="fp8, for vLLM's cache (default: the same as --dtype)")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help=f"the share of each GPU that vLLM takes (default {DEFAULT_GPU_MEMORY_UTILIZATION})",
    )
    add(
        "--memory-bandwidth",
        type=_bandwidth,
        metavar="RATE",
        help=f"for the speed's ceiling: bytes a second, such as 400e9, or '{MEASURE}' for this CPU",
    )

    add = parser.add_argument_group("hardware to plan for, instead of this node's").add_argument
    add("--gpu", metavar="NAME", help="a card, such as H100, 'rtx 4090', A100-40GB or 8xH100")
    add("--gpu-count", **number, help="GPUs in a node, each with one rank; 0 for none")
    add("--gpu-memory-gib", **size, help="the memory of each GPU, instead of --gpu")
    add("--ram-gib", **size, help="a node's RAM")
    add("--cpu-count", **number, help="a node's CPUs")
    add("--sysroot", metavar="PATH", help="a machine that 'hwcfg capture' saved")

    add = parser.add_argument_group("choices to pin, which the plan otherwise makes").add_argument
    add("--device", choices=DEVICES, help="the type of device to run on")
    add("--world-size", **number, help="ranks on all nodes")
    add("--precision", choices=PLANNED_PRECISIONS, help="the types of weights and arithmetic")
    add("--zero", type=int, choices=range(4), help="the ZeRO stage; FSDP's full sharding is 3")
    add("--checkpointing", **switch, help="recompute each layer's activations in backward")
    add("--micro-batch", **number, help="samples in one pass on one rank")
    add("--grad-accum", **number, help="micro batches in an optimizer step")
    add("--eval-batch", **number, help="samples in one pass of an evaluation on one rank")
    add("--attn-implementation", choices=ATTENTION_IMPLEMENTATIONS, help="the attention kernel")
    add("--num-threads", **number, help="torch's CPU threads on each rank")
    add("--dataloader-workers", **number, help="the data loader's workers on each rank")

    add = parser.add_argument_group("output").add_argument
    add("--compare-gpus", action="store_true", help="list the fewest of each known card that fit")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    keywords = {
        name: value
        for name, value in vars(args).items()
        if value is not None and name not in ("compare_gpus", "inference", "json", "run")
    }
    for keyword in keywords.keys() & {"lora_targets", "lora_modules_to_save"}:
        keywords[keyword] = [name for names in keywords[keyword] for name in names]
    try:
        _require_one_purpose([*keywords, *["compare_gpus"] * args.compare_gpus], args.inference)
        command = _infer if args.inference else _compare if args.compare_gpus else _train
        return command(keywords, as_json=args.json)
    except KeywordError as error:
        raise ValueError(error.message(_flag)) from None
    except ImportError as error:  # Its message names the extra to install.
        raise ValueError(str(error)) from None


def _flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def _as_flags(changes: dict[str, Any]) -> str:
    def written(name: str, value: object) -> str:
        if isinstance(value, bool):
            return _flag(name if value else f"no_{name}")
        return f"{_flag(name)} {value}"

    return " ".join(written(name, value) for name, value in changes.items())


def _require_one_purpose(names: list[str], is_inference: bool) -> None:
    if is_inference and "quantization" in names:
        raise KeywordError(
            "{quantization} is for training; for inference, give a checkpoint or a config that "
            "has a quantization_config"
        )
    for name in names:
        if is_inference and name not in (*_ONLY_FOR_INFERENCE, *_FOR_BOTH):
            raise KeywordError(
                f"{field(name)} is for training, and contradicts {field('inference')}"
            )
        if not is_inference and name in _ONLY_FOR_INFERENCE:
            raise KeywordError(f"{field(name)} needs {field('inference')}")
    if is_inference and "context" not in names:
        raise KeywordError(
            "{inference} needs {context}, the most tokens in a prompt and its answer"
        )


def _train(keywords: dict[str, Any], *, as_json: bool) -> int:
    return _show(make_plan(keywords, as_keywords if as_json else _as_flags), page_of, as_json)


def _infer(keywords: dict[str, Any], *, as_json: bool) -> int:
    from hwcfg._inference import measure_bandwidth
    from hwcfg._plan.inference import planner, result

    plan = planner.make_inference_plan(
        keywords, as_keywords if as_json else _as_flags, measure_bandwidth
    )
    return _show(plan, result.page_of, as_json)


def _show(plan: _Plan, page: Callable[[_Plan], "Page"], as_json: bool) -> int:
    if as_json:
        write_json({"schema_version": _SCHEMA_VERSION, **plan.to_dict()})
    else:
        from hwcfg._cli.render.plan import show_page

        show_page(page(plan))
    return 0 if plan.fits else 1


def _compare(keywords: dict[str, Any], *, as_json: bool) -> int:
    for name in HARDWARE_KEYWORDS:
        if name in keywords:
            raise KeywordError(
                f"{field('compare_gpus')} contradicts {field(name)}: it tries every card and count"
            )
    request = read_request(keywords)
    job, cards = compare_gpus(request)
    if as_json:
        about = {"model": job.model.summary, "seq_len": job.workload.seq_len}
        about["tokens"] = request.tokens
        rows = [card._asdict() for card in cards]
        write_json({"schema_version": _SCHEMA_VERSION, **about, "gpus": rows})
    else:
        from hwcfg._cli.render.plan import show_comparison

        show_comparison(job, cards, request.tokens)
    return 0 if any(card.gpu_count for card in cards) else 1
