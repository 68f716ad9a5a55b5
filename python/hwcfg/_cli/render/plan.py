"""The pages of `hwcfg plan`, in colour and at the terminal's width."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from hwcfg._base.units import GIB
from hwcfg._cli.render.terminal import bar, console, write
from hwcfg._cost.fsdp2 import expert_sharding_note
from hwcfg._plan.choices.job import Job
from hwcfg._plan.choices.remedies import MOST_GPUS
from hwcfg._plan.compare_gpus import CardResult
from hwcfg._plan.result import Plan, page_of
from hwcfg._plan.wording.page import StyledRow, wrapped

_STYLES = {
    "label": "dim",
    "strong": "bold",
    "part": "cyan",
    "good": "green",
    "bad": "red",
    "warning": "yellow",
}
_COLUMNS = ("GPU", "GiB", "fewest", "precision", "zero", "checkpoint", "peak", "batch")


def _show(rows: Iterable[StyledRow]) -> None:
    page = console()
    lines = (Text.assemble(*((text, _STYLES.get(style, "")) for text, style in r)) for r in rows)
    with page.capture() as captured:
        page.print(Text("\n").join(lines), soft_wrap=True)
    write(captured.get())


def show_plan(plan: Plan) -> None:
    _show(page_of(plan).rows(console().width, bar))


def show_comparison(job: Job, cards: list[CardResult]) -> None:
    width, seq_len = console().width, job.workload.seq_len
    least = f"a micro batch of {job.batch.micro_batch or 1}"
    least = "the micro batch that follows from --grad-accum" if job.batch.grad_accum else least
    note = (
        f"The peak is for {least}{f' and {seq_len:,} tokens per sequence' if seq_len else ''}. "
        "The batch is the global one, rounded up to divide among the GPUs. "
        f"'none' means that not even {MOST_GPUS:,} would do. For a full plan, with the RAM "
        "that a node needs, use --gpu and --gpu-count instead."
    )
    if job.workload.recipe.trainer == "grpo":
        note += " GRPO's generation batch is rounded up too, and --json gives it."
    model = job.model
    experts = [expert_sharding_note(model)] if model.experts else []
    about = "; ".join((model.headline, *model.assumptions, *experts))
    _show(
        [
            *wrapped([("model: ", "strong")], about, width, 2),
            [],
            *_table([*map(_cells, cards)], width),
            [],
            *wrapped([], note, width, 0, "label"),
        ]
    )


def _cells(card: CardResult) -> tuple[str, ...]:
    name = (card.gpu, f"{card.total_bytes / GIB:.1f}")
    if not card.gpu_count or not card.peak_bytes:
        return (*name, "none")
    choices = (card.gpu_count, card.precision, card.zero, "yes" if card.checkpointing else "no")
    return (*name, *map(str, choices), f"{card.peak_bytes / GIB:.1f}", str(card.global_batch))


def _table(rows: list[tuple[str, ...]], width: int) -> Iterator[StyledRow]:
    widths = [
        max(len(row[column]) for row in (_COLUMNS, *rows) if column < len(row))
        for column in range(len(_COLUMNS))
    ]
    if sum(widths) + 2 * (len(widths) - 1) > width:  # Print a paragraph for each card.
        for name, *cells in rows:
            pairs = zip(_COLUMNS[1:], cells, strict=False)
            text = ", ".join(f"{title} {cell}" for title, cell in pairs)
            yield from wrapped([(f"{name}: ", "strong")], text, width, 2)
        return
    for row in (_COLUMNS, *rows):
        name, *cells = row
        line = "".join(f"  {cell:>{room}}" for cell, room in zip(cells, widths[1:], strict=False))
        yield [(name.ljust(widths[0]) + line, "label" if row is _COLUMNS else "")]
