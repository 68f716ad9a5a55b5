"""The pages of `hwcfg plan`, in colour and at the terminal's width."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from hwcfg._cli.render.terminal import bar, console, write
from hwcfg._cost.step import whole_experts
from hwcfg._plan.choices.comparison import CardCount
from hwcfg._plan.choices.remedies import MOST_GPUS
from hwcfg._plan.choices.search import Job
from hwcfg._plan.hardware.node import GIB
from hwcfg._plan.result import Plan, page_of
from hwcfg._plan.wording.page import Row, wrapped
from hwcfg._plan.wording.reasons import about_model

_STYLES = {
    "label": "dim",
    "strong": "bold",
    "part": "cyan",
    "good": "green",
    "bad": "red",
    "warning": "yellow",
}
_COLUMNS = ("GPU", "GiB", "fewest", "precision", "zero", "checkpointing", "peak GiB", "batch")


def _show(rows: Iterable[Row]) -> None:
    page = console()
    lines = (Text.assemble(*((text, _STYLES.get(style, "")) for text, style in r)) for r in rows)
    with page.capture() as captured:
        page.print(Text("\n").join(lines), soft_wrap=True)
    write(captured.get())


def show_plan(plan: Plan) -> None:
    _show(page_of(plan).rows(console().width, bar))


def show_comparison(job: Job, cards: list[CardCount]) -> None:
    width, seq_len = console().width, job.settings.seq_len
    least = f"a micro batch of {job.batch.micro_batch or 1}"
    least = "the micro batch that --grad-accum leaves" if job.batch.grad_accum else least
    note = (
        f"The peak is for {least}{f' and {seq_len:,} tokens a sequence' if seq_len else ''}. "
        "The batch is the global one, rounded up to divide among the GPUs. "
        f"'none' means that not even {MOST_GPUS:,} would do. Plan with --gpu and --gpu-count "
        "for the rest, such as the RAM that a node needs."
    )
    model = job.model
    assumptions = (*model.assumptions, whole_experts(model)) if model.experts else model.assumptions
    about = "; ".join((about_model(model), *assumptions))
    _show(
        [
            *wrapped([("model: ", "strong")], about, width, 2),
            [],
            *_table([*map(_cells, cards)], width),
            [],
            *wrapped([], note, width, 0, "label"),
        ]
    )


def _cells(card: CardCount) -> tuple[str, ...]:
    name = (card.gpu, f"{card.total_bytes / GIB:.1f}")
    if not card.gpu_count or not card.peak_bytes:
        return (*name, "none")
    choices = (card.gpu_count, card.precision, card.zero, "yes" if card.checkpointing else "no")
    return (*name, *map(str, choices), f"{card.peak_bytes / GIB:.1f}", str(card.global_batch))


def _table(rows: list[tuple[str, ...]], width: int) -> Iterator[Row]:
    widths = [
        max(len(row[column]) for row in (_COLUMNS, *rows) if column < len(row))
        for column in range(len(_COLUMNS))
    ]
    if sum(widths) + 2 * (len(widths) - 1) > width:  # a paragraph for each card loses nothing
        for name, *cells in rows:
            pairs = zip(_COLUMNS[1:], cells, strict=False)
            text = ", ".join(f"{title} {cell}" for title, cell in pairs)
            yield from wrapped([(f"{name}: ", "strong")], text, width, 2)
        return
    for row in (_COLUMNS, *rows):
        name, *cells = row
        line = "".join(f"  {cell:>{room}}" for cell, room in zip(cells, widths[1:], strict=False))
        yield [(name.ljust(widths[0]) + line, "label" if row is _COLUMNS else "")]
