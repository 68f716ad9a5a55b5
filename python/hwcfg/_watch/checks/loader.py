"""Checks whether a trainer waits for its loader's workers, and what they spend their time on."""

from collections.abc import Iterator
from typing import NamedTuple

from hwcfg._base.units import capitalized, counted, cpu_list, duration
from hwcfg._watch.checks.windows import (
    Window,
    activity_of,
    could_be_lasting,
    gpus_in_use,
    is_lasting,
    mean,
    windows_of,
)
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Record
from hwcfg._watch.roles import WORKER_NAME, Roles

# Workers stop once they are a few batches ahead, so they stay occupied only if the trainer takes
# each batch as soon as it is ready.
_OCCUPIED_WORKER, _IDLE_WORKER = 0.75, 0.02
_WAITING_TRAINER, _WAITING_GPU = 0.6, 0.7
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
    return _Wait(window, own.main_thread, len(shares), (cpu, disk, other))


def _waits_by_trainer(record: Record, roles: Roles) -> dict[int, list[_Wait]]:
    """Returns the waits of each trainer that waited in most of the time since it had workers."""
    waits: dict[int, list[_Wait]] = {}
    since: dict[int, float] = {}
    for window in windows_of(record):
        workers: dict[int, list[int]] = {}
        for process in window.last.processes:
            if roles.is_worker(process) and (trainer := roles.trainer_of(process)) is not None:
                workers.setdefault(trainer, []).append(process)
        for trainer, its_workers in workers.items():
            since.setdefault(trainer, window.first.time)
            if wait := _wait_in(record, window, trainer, its_workers):
                waits.setdefault(trainer, []).append(wait)
    return {
        trainer: its_waits
        for trainer, its_waits in waits.items()
        if is_lasting(record, _seconds(its_waits), record.seconds - since[trainer])
    }


def _seconds(waits: list[_Wait]) -> float:
    return sum(wait.window.seconds for wait in waits)


def check_input_bound(record: Record, roles: Roles) -> Iterator[Finding]:
    has_workers = any(process.name == WORKER_NAME for process in record.processes.values())
    if not has_workers or not could_be_lasting(record):
        return
    by_trainer = _waits_by_trainer(record, roles)
    if not by_trainer:
        return
    trainer = max(by_trainer, key=lambda process: _seconds(by_trainer[process]))
    waits, ranks = by_trainer[trainer], roles.ranks_of(*by_trainer)
    shares = [min(mean(column), 1) for column in zip(*(w.causes for w in waits), strict=True)]
    doing, remedy = _CAUSES[shares.index(max(shares))]
    message = (
        f"{capitalized(roles.label(trainer))} waited for data for {duration(_seconds(waits))}. It "
        f"worked {mean(wait.trainer_busy for wait in waits):.0%} of that time, while its "
        f"{counted(waits[-1].workers, 'loader worker')} {doing} {max(shares):.0%} of it."
    )
    if waits[-1].workers == 1:
        message = message.replace(" were busy", " was busy")
    if len(ranks) > 1:
        message += f" The same holds for ranks {cpu_list(ranks)}."
    yield Finding("input-bound", "warning", message, remedy, waits[0].window.first.time, ranks)
