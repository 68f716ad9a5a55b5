"""The pages of `hwcfg plan`, in colour and at the terminal's width."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rich.text import Text

from hwcfg._base.units import GIB
from hwcfg._cli.render.terminal import bar, console, write
from hwcfg._cost.fsdp2 import expert_sharding_note
from hwcfg._plan.choices.job import Job
from hwcfg._plan.choices.remedies import MOST_GPUS
from hwcfg._plan.compare_gpus import CardResult
from hwcfg._plan.wording.page import Page, StyledRow, wrapped
from hwcfg._plan.wording.timing import gpu_hours_span, time_span

_STYLES = {
    "label": "dim",
    "strong": "bold",
    "part": "cyan",
    "good": "green",
    "bad": "red",
    "warning": "yellow",
}
_COLUMNS = ("GPU", "GiB", "fewest", "zero", "ckpt", "batch")


def _show(rows: Iterable[StyledRow]) -> None:
    page = console()
    lines = (Text.assemble(*((text, _STYLES.get(style, "")) for text, style in r)) for r in rows)
    with page.capture() as captured:
        page.print(Text("\n").join(lines), soft_wrap=True)
    write(captured.get())


def show_page(page: Page) -> None:
    _show(page.rows(console().width, bar))


def show_comparison(job: Job, cards: list[CardResult], tokens: int | None) -> None:
    width, model = console().width, job.model
    experts = [expert_sharding_note(model)] if model.experts else []
    about = "; ".join((model.headline, *model.assumptions, *experts))
    sections = [wrapped([("model: ", "strong")], about, width, 2)]
    if enough := [card for card in cards if card.gpu_count]:
        titles = (*_COLUMNS, *(("run time", "GPU-hours") if tokens else ("step time",)))
        # Predictions come first, so that nobody takes a best case between them for one.
        enough.sort(key=lambda card: not card.step_seconds)
        sections.append(_table(titles, [_cells(card, tokens) for card in enough], width))
        sections.append(wrapped([], " ".join(_notes(job, enough)), width, 0, "label"))
    if too_small := [card.gpu for card in cards if not card.gpu_count]:
        which = ", ".join(too_small) if enough else "any known card"
        text = f"The job does not run on up to {MOST_GPUS:,} of {'these: ' * bool(enough)}{which}."
        sections.append(wrapped([], text, width, 0, "label" if enough else "bad"))
    _show([row for section in sections for row in ([], *section)][1:])


def _notes(job: Job, cards: list[CardResult]) -> Iterator[str]:
    if job.workload.seq_len:
        yield f"A sequence has {job.workload.seq_len:,} tokens."
    by_precision = defaultdict(list)
    for card in cards:
        by_precision[card.precision].append(card.gpu)
    usual, *others = sorted(by_precision, key=lambda name: -len(by_precision[name]))
    exceptions = (f", but {name} on {', '.join(by_precision[name])}" for name in others)
    yield f"The precision is {usual}{''.join(exceptions)}."
    yield (
        "The counts are those that can be rented, 'ckpt' is checkpointing, and the batch is the "
        "global one, rounded up to divide among the GPUs."
    )
    if job.workload.recipe.trainer == "grpo":
        yield "GRPO's generation batch is rounded up too, and --json gives it."
    yield (
        "Times are predicted from others' runs. '>' marks a best case, where PCIe, the network, "
        "AMD's kernels or generating decides. Such a job can take many times as long, so do not "
        "compare it with a prediction."
    )
    untimed = (card.why_not_predicted for card in cards if not card.step_seconds_range[0])
    for cause in dict.fromkeys(untimed):
        yield f"A time is unknown where {cause}."
    in_racks = (card for card in cards if card.step_seconds and card.gpu_count != card.node_gpus)
    if names := ", ".join(card.gpu for card in in_racks):
        yield f"The times of {names} assume that all the nodes are in one rack."
    yield (
        "For a full plan, with its assumptions and the RAM that a node needs, use a flag such as "
        "--gpu 8xH100 instead."
    )


def _cells(card: CardResult, tokens: int | None) -> tuple[str, ...]:
    assert card.gpu_count
    times = [time_span(card.run_seconds_range if tokens else card.step_seconds_range)]
    if tokens:
        times.append(gpu_hours_span(card.run_seconds_range, card.gpu_count))
    choices = card.gpu_count, card.zero, "yes" if card.checkpointing else "no", card.global_batch
    brief = (text.replace(" to ", "-").replace("at least ", ">") for text in times)
    return card.gpu, f"{card.total_bytes / GIB:.0f}", *map(str, choices), *brief


def _table(titles: tuple[str, ...], rows: list[tuple[str, ...]], width: int) -> Iterator[StyledRow]:
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    gap = " " * min((width - sum(widths)) // (len(widths) - 1), 2)
    if not gap:  # Print a paragraph for each card.
        for name, *cells in rows:
            text = ", ".join(map(" ".join, zip(titles[1:], cells, strict=True)))
            yield from wrapped([(f"{name}: ", "strong")], text, width, 2)
        return
    for row in (titles, *rows):
        name, *cells = row
        line = gap.join((name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])))
        yield [(line, "label" if row is titles else "")]
