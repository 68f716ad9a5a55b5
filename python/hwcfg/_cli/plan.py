"""hwcfg plan: training settings for a model, with a picture of where the memory goes."""

import argparse
import re
from fractions import Fraction
from typing import Any

from hwcfg import _plan as planning
from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._cli.render.terminal import write_json
from hwcfg._model.settings import (
    ALL_LINEAR,
    ATTENTION_IMPLEMENTATIONS,
    DEVICES,
    LOSSES,
    METHODS,
    OPTIMIZERS,
    QUANTIZATIONS,
)
from hwcfg._model.sources import describe
from hwcfg._plan.choices.batch import DEFAULT_GLOBAL_BATCH, Batch, read_batch
from hwcfg._plan.choices.comparison import compare_cards
from hwcfg._plan.choices.decision import DEFAULT_SEQ_LEN, PLANNED_PRECISIONS, Pins
from hwcfg._plan.planner import RECIPE

_SCHEMA_VERSION = 1
_WITH_SUFFIX = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?|\.[0-9]{1,15}) *([km])", re.IGNORECASE)
_HARDWARE = (
    *("gpu", "gpu_count", "gpu_memory_gib", "ram_gib", "cpu_count", "sysroot"),
    *("device", "world_size"),
)


def _tokens(text: str) -> int:
    """K and M are powers of two, as lengths and batches are."""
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    tokens: dict[str, Any] = {"type": _tokens, "metavar": "N"}
    size: dict[str, Any] = {"type": float, "metavar": "GIB"}
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a config.json, its folder, a name on the Hub, an adapter, or a size such as 7B",
    )
    add("--seq-len", **tokens, help=f"tokens in a sequence, such as 8K (default {DEFAULT_SEQ_LEN})")
    add(
        "--global-batch",
        **tokens,
        help=f"sequences in a step, over all ranks (default {DEFAULT_GLOBAL_BATCH})",
    )
    add("--global-batch-tokens", **tokens, help="the same in tokens; 4M is 4,194,304")
    add("--method", choices=METHODS, default="auto", help="how the model's memory is worked out")
    add("--compare-gpus", action="store_true", help="list the fewest of each card that fit")
    add("--json", action="store_true", help="print one JSON object")

    add = parser.add_argument_group("how the model is trained").add_argument
    add("--optimizer", choices=OPTIMIZERS, default="adamw")
    add("--loss", choices=LOSSES, default="plain", help="the last two are Liger's kernels")
    add("--keep-logits", action="store_true", help="the loop holds the output during backward")
    add(
        "--no-attention-mask",
        dest="attention_mask",
        action="store_false",
        help="batches are neither padded nor packed",
    )
    add("--lora-rank", **number, help="train LoRA adapters of this rank")
    add(
        "--lora-targets",
        type=_names,
        nargs="+",
        metavar="NAMES",
        help=f"the modules to adapt, such as q_proj,v_proj (default {ALL_LINEAR})",
    )
    add("--lora-dropout", type=float, metavar="P")
    add("--quantization", choices=QUANTIZATIONS, help="pack the frozen weights, as QLoRA does")

    add = parser.add_argument_group("hardware to plan for, in place of this node's").add_argument
    add("--gpu", metavar="NAME", help="a card, such as H100, T4, 'rtx 4090' or A100-40GB")
    add("--gpu-count", **number, help="GPUs in a node, each with one rank; 0 for none")
    add("--gpu-memory-gib", **size, help="memory of each GPU, in place of --gpu")
    add("--ram-gib", **size, help="a node's RAM")
    add("--cpu-count", **number, help="a node's CPUs")
    add("--sysroot", metavar="PATH", help="a file from 'hwcfg capture'")

    add = parser.add_argument_group("choices to pin").add_argument
    add("--device", choices=DEVICES)
    add("--world-size", **number, help="ranks on all nodes")
    add("--precision", choices=PLANNED_PRECISIONS)
    add("--zero", type=int, choices=range(4), help="the sharding stage; FSDP is 3")
    add("--checkpointing", **switch, help="recompute each layer's activations")
    add("--micro-batch", **number, help="sequences in one pass on one rank")
    add("--grad-accum", **number, help="passes in a step")
    add("--eval-batch", **number, help="sequences in one pass of an evaluation on one rank")
    add("--attn-implementation", choices=ATTENTION_IMPLEMENTATIONS)
    add("--num-threads", **number)
    add("--dataloader-workers", **number)


def run(args: argparse.Namespace) -> int:
    keywords = {k: v for k, v in vars(args).items() if k not in ("compare_gpus", "json", "run")}
    if args.lora_targets:
        keywords["lora_targets"] = [name for names in args.lora_targets for name in names]
    try:
        return (_compare if args.compare_gpus else _plan)(keywords, as_json=args.json)
    except KeywordError as error:
        raise ValueError(error.worded(lambda name: f"--{name.replace('_', '-')}")) from None
    except ImportError as error:  # it names the extra to install
        raise ValueError(str(error)) from None


def _plan(keywords: dict[str, Any], *, as_json: bool) -> int:
    plan = planning.plan(**keywords)
    if as_json:
        write_json({"schema_version": _SCHEMA_VERSION, **plan.to_dict()})
    else:
        from hwcfg._cli.render.plan import show_plan

        show_plan(plan)
    return 0 if plan.fits else 1


def _compare(keywords: dict[str, Any], *, as_json: bool) -> int:
    for name in _HARDWARE:
        if keywords[name] is not None:
            raise KeywordError(
                f"{field('compare_gpus')} contradicts {field(name)}: it tries every card and count"
            )
    job, cards = compare_cards(
        describe(keywords["model"], method=keywords["method"], example=None),
        read_batch(**{name: keywords[name] for name in Batch._fields}),
        Pins(**{name: keywords[name] for name in Pins._fields}),
        {name: keywords[name] for name in RECIPE},
    )
    if as_json:
        about = {"model": job.model.summary, "seq_len": job.settings.seq_len}
        rows = [card.to_dict() for card in cards]
        write_json({"schema_version": _SCHEMA_VERSION, **about, "gpus": rows})
    else:
        from hwcfg._cli.render.plan import show_comparison

        show_comparison(job, cards)
    return 0 if any(card.gpu_count for card in cards) else 1
