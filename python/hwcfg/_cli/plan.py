"""hwcfg plan: training settings for a model, with a picture of where the memory goes."""

import argparse
import os
import re
from typing import TYPE_CHECKING, Any

from hwcfg._cli.render.terminal import bar, console, plain, write, write_json
from hwcfg._training import planning
from hwcfg._training.planning.checks import ATTENTION_IMPLEMENTATIONS, DEVICES, PRECISIONS
from hwcfg._training.planning.machine import GIB

if TYPE_CHECKING:
    from rich.console import Console

_SCHEMA_VERSION = 1
_SIZE = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) *([bm]?)", re.IGNORECASE)
_WIDEST_BAR = 48
_MOMENTS = {
    "forward": "in the forward pass",
    "loss": "in the loss's gradient",
    "backward": "in the backward pass",
    "embedding": "in the embedding's gradient",
    "optimizer": "in the optimizer's step",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    size: dict[str, Any] = {"type": float, "metavar": "GIB"}
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

    add = parser.add_argument
    add("model", metavar="CONFIG", help="a config.json, its folder, or a size such as 7B or 125M")
    add("--seq-len", required=True, **number, help="tokens in a sequence")
    add("--global-batch-tokens", required=True, **number, help="tokens in a step, over all ranks")
    add("--lora-rank", **number, help="train LoRA adapters on every linear layer")
    add(
        "--no-attention-mask",
        dest="attention_mask",
        action="store_false",
        help="batches are neither padded nor packed",
    )
    add("--json", action="store_true", help="print one JSON object")

    add = parser.add_argument_group("hardware to plan for, in place of this node's").add_argument
    add("--gpu-count", **number, help="GPUs in a node, each with one rank; 0 for none")
    add("--gpu-memory-gib", **size, help="memory of each GPU")
    add("--ram-gib", **size, help="a node's RAM")
    add("--cpu-count", **number, help="a node's CPUs")

    add = parser.add_argument_group("choices to pin").add_argument
    add("--device", choices=DEVICES)
    add("--world-size", **number, help="ranks on all nodes")
    add("--precision", choices=PRECISIONS)
    add("--zero", type=int, choices=range(4), help="the sharding stage; FSDP is 3")
    add("--checkpointing", **switch, help="recompute each layer's activations")
    add("--micro-batch", **number, help="sequences in one pass on one rank")
    add("--grad-accum", **number, help="passes in a step")
    add("--attn-implementation", choices=ATTENTION_IMPLEMENTATIONS)
    add("--num-threads", **number)
    add("--dataloader-workers", **number)


def _model(text: str) -> str | float:
    size = _SIZE.fullmatch(text.strip())
    if not size or os.path.exists(text):
        return text
    return float(size[1]) / (1000 if size[2].lower() == "m" else 1)


def run(args: argparse.Namespace) -> int:
    keywords = {k: v for k, v in vars(args).items() if k not in ("model", "json", "run")}
    try:
        plan = planning.plan(_model(args.model), **keywords)
    except ValueError as error:
        raise ValueError(_with_flags(str(error))) from None
    if args.json:
        write_json({"schema_version": _SCHEMA_VERSION, **plan.to_dict()})
    else:
        page = console()
        with page.capture() as captured:
            _lay_out(page, plan)
        write(captured.get())
    return 0 if plan.fits else 1


def _with_flags(message: str) -> str:
    """Names the hardware's keywords as the flags that set them."""
    keyword = r"(?<!\S)(gpu_count|gpu_memory_gib|ram_gib|cpu_count)\b"
    return re.sub(keyword, lambda match: f"--{match[0].replace('_', '-')}", message)


def _lay_out(page: "Console", plan: planning.Plan) -> None:
    from rich.table import Table
    from rich.text import Text

    choices = Table.grid(padding=(0, 2))
    choices.add_column(style="dim", no_wrap=True)
    choices.add_column(style="bold", no_wrap=True)
    choices.add_column(overflow="fold")
    verdict, changes = "", []
    for line in plan.reasons:
        subject, _, reason = plain(line).partition(": ")
        name, _, value = subject.partition("=")
        if name == "fits":
            verdict = reason
        elif name == "would fit":
            changes.append(reason)
        elif value:
            choices.add_row(name, value, reason)
        else:
            page.print(Text.assemble((f"{name}: ", "bold"), reason))
    page.print()
    page.print(choices)

    memory = plan.memory
    page.print(f"\nMemory on each rank, at its peak {_MOMENTS[memory.peak_moment]}", style="bold")
    rows = [(name, size, "cyan") for name, size in memory.breakdown.items()]
    colour = "green" if plan.fits else "red"
    rows += [("peak", memory.peak_bytes, colour), ("budget", plan.budget_bytes, "dim")]
    scale = max(memory.peak_bytes, plan.budget_bytes)
    digits = len(f"{scale / GIB:,.2f}")
    width = max(min(page.width - digits - len("activations   GiB  "), _WIDEST_BAR), 1)
    for name, size, style in rows:
        label = f"{name:<13}{size / GIB:>{digits},.2f} GiB  "
        line_of_bar = Text.assemble(label, (bar(size / scale, width), style))
        line_of_bar.rstrip()
        page.print(line_of_bar)

    page.print()
    page.print(Text.assemble(("Fits: " if plan.fits else "Does not fit: ", colour), verdict))
    if changes:
        page.print("\nAny one of these would fit:", style="bold")
        for change in changes:
            page.print(f"  {change}")
