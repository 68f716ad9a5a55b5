"""Checks whether a trainer waits for its loader's workers, and what they spend their time on."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hwcfg._base.units import capitalized, counted, cpu_list, duration
from hwcfg._watch.checks.windows import (
    LEAST_WINDOWS,
    Window,
    activity_of,
    could_be_lasting,
    gpus_in_use,
    is_lasting,
    mean,
    seconds_in,
    windows_of,
)
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Record
from hwcfg._watch.roles import WORKER_NAME, Roles

# Workers stop once they are a few batches ahead, so they stay occupied only if the trainer takes
# each batch as soon as it is ready.
_OCCUPIED_WORKER, _IDLE_WORKER = 0.75, 0.02
_WAITING_TRAINER, _WAITING_GPU = 0.6, 0.7
_START_UP_SECONDS = 120
_CAUSES = (
    (
        "were busy on the CPU",
        "Raise num_workers if there are CPUs to spare. Otherwise decode, tokenize or augment the "
        "data beforehand, or on the GPU.",
    ),
    (
        "waited for the disk",
        "Copy the data to a local SSD, pack small files into shards, or raise num_workers so that "
        "more reads are under way at once.",
    ),
    (
        "slept or waited for the network",
        "Raise num_workers so that more requests are under way at once, or keep a local copy of "
        "the data.",
    ),
)


class _Wait(NamedTuple):
    """A window in which a trainer waited. `causes` splits its workers' time as _CAUSES does."""

    window: Window
    trainer: int
    trainer_busy: float
    workers: int
    causes: tuple[float, float, float]


def _wait_in(record: Record, window: Window, trainer: int, workers: list[int]) -> _Wait | None:
    own = activity_of(record, window, trainer)
    if not own or own.main_thread > _WAITING_TRAINER:
        return None
    if gpus := gpus_in_use(record):
        # The main thread also sleeps during a backward pass on a GPU, which is no wait for data.
        its_gpus = [gpu for gpu in gpus if trainer in record.gpus[gpu].processes]
        use = window.gpu_utilization(its_gpus or gpus)
        if (own.cpu if use is None else use) > _WAITING_GPU:
            return None
    activities = filter(None, (activity_of(record, window, worker) for worker in workers))
    shares = [(min(a.cpu + a.wait, 1), a.disk_wait, a.other_wait) for a in activities]
    # The persistent workers of an evaluation's loader are idle during training.
    shares = [share for share in shares if sum(share) > _IDLE_WORKER]
    if not shares or mean(min(sum(share), 1) for share in shares) < _OCCUPIED_WORKER:
        return None
    cpu, disk, other = map(mean, zip(*shares, strict=True))
    return _Wait(window, trainer, own.main_thread, len(shares), (cpu, disk, other))


def _trainer_of(record: Record, roles: Roles, window: Window, worker: int) -> int | None:
    """A fork server is the workers' parent, but it does next to nothing."""
    activities = {p: activity_of(record, window, p) for p in roles.possible_trainers(worker)}
    busy = {p: activity.main_thread for p, activity in activities.items() if activity}
    if not busy:
        return None
    parent = next(iter(busy))
    return parent if busy[parent] > _IDLE_WORKER / 4 else max(busy, key=busy.__getitem__)


def _waits_in(record: Record, roles: Roles, window: Window) -> list[_Wait]:
    workers: dict[int | None, list[int]] = {}
    for process in filter(roles.is_worker, window.last.processes):
        workers.setdefault(record.processes[process].parent, []).append(process)
    trainers = ((_trainer_of(record, roles, window, ws[0]), ws) for ws in workers.values())
    waits = (_wait_in(record, window, t, ws) for t, ws in trainers if t is not None)
    return [wait for wait in waits if wait]


def _observed_seconds(record: Record, wait: _Wait) -> float:
    """A trainer may have started just before a window's end."""
    return min(wait.window.seconds, wait.window.last.time - record.processes[wait.trainer].time)


def _is_the_rule(record: Record, waits: list[_Wait]) -> bool:
    first_worker = min(p.time for p in record.processes.values() if p.name == WORKER_NAME)
    training_seconds = record.seconds - min(first_worker, _START_UP_SECONDS)
    if is_lasting(record, sum(_observed_seconds(record, wait) for wait in waits), training_seconds):
        return True
    # Of a sweep's many short trials, only the one at the end of each window is seen.
    spanned = seconds_in(wait.window for wait in waits)
    is_most = len(waits) >= LEAST_WINDOWS and spanned >= training_seconds / 2
    return is_most and is_lasting(record, spanned, training_seconds)


def check_input_bound(record: Record, roles: Roles) -> Iterator[Finding]:
    has_workers = any(process.name == WORKER_NAME for process in record.processes.values())
    if not has_workers or not could_be_lasting(record):
        return
    by_window = [w for window in windows_of(record) if (w := _waits_in(record, roles, window))]
    counts = Counter(wait.trainer for waits in by_window for wait in waits)
    steady = [max(waits, key=lambda wait: counts[wait.trainer]) for waits in by_window]
    if not steady or not _is_the_rule(record, steady):
        return
    trainer, most = counts.most_common(1)[0]
    waits = [wait for wait in steady if wait.trainer == trainer] or steady[:1]
    trainer, others = waits[0].trainer, [p for p, count in counts.items() if count > most / 2]
    ranks = roles.ranks_of(trainer, *others)
    seconds = sum(_observed_seconds(record, wait) for wait in waits)
    shares = [min(mean(column), 1) for column in zip(*(w.causes for w in waits), strict=True)]
    doing, remedy = _CAUSES[shares.index(max(shares))]
    message = (
        f"{capitalized(roles.label(trainer))} was starved of data for {duration(seconds)}. It "
        f"worked only {mean(wait.trainer_busy for wait in waits):.0%} of that time, while its "
        f"{counted(waits[-1].workers, 'loader worker')} {doing} {max(shares):.0%} of it."
    )
    if waits[-1].workers == 1:
        message = message.replace(" were busy", " was busy")
    if len(ranks) > 1:
        message += f" The same holds for ranks {cpu_list(ranks)}."
    elif len(others) > 1:
        message += " The same holds for other training processes of the job."
    yield Finding("input-bound", "warning", message, remedy, waits[0].window.first.time, ranks)
