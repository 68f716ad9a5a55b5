"""Memory as labelled terms, and the sums over them that give a peak and its breakdown."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal, NamedTuple, cast, get_args

TrainingCategory = Literal["weights", "gradients", "optimizer", "activations", "logits", "buffers"]
Category = TrainingCategory | Literal["cache"]
CATEGORIES: tuple[Category, ...] = get_args(TrainingCategory)

Size = int | Sequence[int]
Scale = Callable[[int], int]  # Its argument is the number of sequences in a pass.

_MOST_GUESSES = 5


def per_sample(batch: int) -> int:
    """The scale of a term that is needed once for each sample."""
    return batch


def _once(batch: int) -> int:
    return 1


class Term(NamedTuple):
    """A labelled number of bytes.

    Attributes:
        category: The line of the breakdown that it counts toward.
        label: What the bytes are, in a few words.
        size: One number that holds through a whole phase, or one for each of the phase's moments.
        scale: How many times `size` is needed for a given batch size. It must not shrink as the
            batch grows.
    """

    category: Category
    label: str
    size: Size
    scale: Scale = _once

    def bytes_at(self, moment: int, batch: int) -> int:
        return self.scale(batch) * (self.size if isinstance(self.size, int) else self.size[moment])


class Phase:
    """A stretch of a job, such as the optimizer's step, with its moments and the terms that count.

    Attributes:
        moments: The name of each moment, as MemoryEstimate.peak_moment gives it.
        terms: Everything that is in memory at any of those moments.
    """

    def __init__(self, moments: Sequence[str], terms: Iterable[Term]) -> None:
        self.moments, self.terms = moments, tuple(terms)
        # A search asks for many batch sizes, so terms that scale alike are added up only once.
        columns: dict[Scale, list[Sequence[int]]] = {}
        constants: dict[Scale, int] = {_once: 0}
        for _, _, size, scale in self.terms:
            if isinstance(size, int):
                constants[scale] = constants.get(scale, 0) + size
            else:
                columns.setdefault(scale, []).append(size)
        self._sums = {scale: [size] * len(moments) for scale, size in constants.items()}
        for scale, group in columns.items():
            if scale in self._sums:
                group.append(self._sums[scale])
            self._sums[scale] = [*map(sum, zip(*group, strict=True))]

    def _totals(self, batch: int) -> list[int]:
        totals = self._sums[_once]
        for scale, sizes in self._sums.items():
            if scale is not _once:
                times = scale(batch)
                totals = [total + times * size for total, size in zip(totals, sizes, strict=True)]
        return totals

    def peak_bytes(self, batch: int) -> int:
        return max(self._totals(batch))

    def peak_bytes_per_sample(self) -> int:
        """Returns the most that the per-sample terms hold at once, for one sample."""
        return max(self._sums.get(per_sample, [0]))

    def at_peak(self, batch: int) -> tuple[str, list[Term]]:
        """Returns the name of the fullest moment, and each term with its bytes at that moment."""
        totals = self._totals(batch)
        moment = totals.index(max(totals))
        terms = [Term(t.category, t.label, t.bytes_at(moment, batch)) for t in self.terms]
        return self.moments[moment], terms


class FixedBatchPhase(Phase):
    """A phase with a batch of its own, which does not follow the micro batch."""

    def __init__(self, phase: Phase, batch: int) -> None:
        self.moments, self.terms, self._sums = phase.moments, phase.terms, {}
        self._phase, self._batch, self._peak_bytes = phase, batch, phase.peak_bytes(batch)

    def peak_bytes(self, batch: int) -> int:
        return self._peak_bytes

    def at_peak(self, batch: int) -> tuple[str, list[Term]]:
        return self._phase.at_peak(self._batch)


def peak_bytes(phases: Iterable[Phase], batch: int) -> int:
    return max((phase.peak_bytes(batch) for phase in phases), default=0)


def at_peak(phases: Iterable[Phase], batch: int) -> tuple[str, list[Term]]:
    """Returns the name of the fullest moment, and each term with its bytes at that moment."""
    return max(phases, key=lambda phase: phase.peak_bytes(batch)).at_peak(batch)


def largest_batch(
    phases_at: Callable[[int], list[Phase]], limit_bytes: int, batches: range, guess: int = 0
) -> int:
    """Returns the largest of `batches` that is known to stay within a limit, or 0 if none does.

    Phases may be exact only at the batch that they were made for. So each guess is checked against
    its own phases, and those then give the next guess. The first is the smallest batch by default.
    """
    fitting, guess, last_phases = 0, guess or batches[0], None
    for _ in range(_MOST_GUESSES):
        phases = phases_at(guess)
        if peak_bytes(phases, guess) <= limit_bytes:
            fitting = guess
        else:
            batches = range(batches.start, guess, batches.step)
        if phases == last_phases:  # They gave this guess, so they would give it again.
            break
        count = bisect.bisect_right(batches, limit_bytes, key=partial(peak_bytes, phases))
        guess, last_phases = batches[count - 1] if count else 0, phases
        if guess <= fitting:
            break
    return fitting


def total_bytes(terms: Iterable[Term]) -> int:
    """Adds up terms that are each one plain number, as those of a single moment are."""
    return sum(cast("list[int]", [term.size for term in terms]))


def breakdown(terms: Iterable[Term], categories: Iterable[str] = CATEGORIES) -> dict[str, int]:
    """Adds up such terms by category."""
    totals: dict[str, int] = dict.fromkeys(categories, 0)
    for term in terms:
        totals[term.category] += cast(int, term.size)
    return totals
