"""Times and verifies all-reduces with torch.distributed, in a child process with a timeout."""

import contextlib
import datetime
import json
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from hwcfg._base import child
from hwcfg._base.deadline import DeadlinePassed, run_with_deadline
from hwcfg._base.stored import from_json, to_json
from hwcfg._preflight.store import Address, store_opener

MESSAGE_BYTES = {"nccl": 256 << 20, "gloo": 8 << 20}
# On a busy host, the best of only five repeats is sometimes so poor that a healthy link looks slow.
# A link that really is slow stops after _ENOUGH_SECONDS, or it would time out and look dead.
_MIN_REPEATS, _MAX_REPEATS, _ENOUGH_SECONDS = 5, 20, 1.0
# Integer sums are exact in any order. Taking the values modulo these primes keeps them in 32 bits.
_PATTERN_PERIOD, _RANK_PERIOD = 251, 127
# By default torch aborts the process when a peer fails, before we could record the cause.
_ENVIRONMENT = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


class Step(NamedTuple):
    """What one rank does in one round of all-reduces.

    Attributes:
        round: The round's number.
        group: Identifies the rank's process group within the round.
        position, size: Its rank in that group, and the group's size. The size is 0 if it is idle.
    """

    round: int
    group: int
    position: int
    size: int


class Outcome(NamedTuple):
    """The result of one step. Both fields are None if the rank was idle.

    Attributes:
        seconds: The shortest time of one all-reduce.
        error: A clause that says why the all-reduce failed.
    """

    seconds: float | None = None
    error: str | None = None


class Setup(NamedTuple):
    """The settings that all of a rank's steps share.

    Attributes:
        address, prefix: The store, and the prefix of this check's keys in it.
        backend, device: What torch runs the all-reduces with, such as "nccl" and "cuda:0".
        participants: The number of ranks that take part, idle or not, in every round.
        seconds: The timeout of each round.
    """

    address: Address
    prefix: str
    backend: str
    device: str
    participants: int
    seconds: float


def bus_gbps(size_bytes: int, ranks: int, seconds: float) -> float:
    """Returns nccl-tests' bus bandwidth of an all-reduce, which is comparable to a link's rate."""
    return size_bytes / seconds * 2 * (ranks - 1) / ranks / 1e9


def max_seconds(rounds: int, timeout: float) -> float:
    """Allows each round four timeouts: one to start a child, two for the barrier and one to run."""
    return 4 * rounds * timeout


def run(setup: Setup, steps: Sequence[Step]) -> list[Outcome]:
    """Runs the steps in child processes, and returns the outcome of each step.

    A failed collective can leave its process unable to run another, but the partners of a dead node
    must still show that they work. So a new child takes over after each failure.
    """
    outcomes: list[Outcome] = []
    while remaining := steps[len(outcomes) :]:
        failure = None
        with tempfile.TemporaryDirectory() as folder:
            log = os.path.join(folder, "outcomes")
            arguments = to_json(setup), to_json(remaining), log
            timeout = max_seconds(len(remaining), setup.seconds)
            try:
                child.call(f"{__name__}:run_steps", *arguments, timeout=timeout, env=_ENVIRONMENT)
            except child.ChildError as error:
                failure = Outcome(error=f"the child process {error}")
            with contextlib.suppress(FileNotFoundError), open(log, encoding="utf-8") as lines:
                outcomes += [from_json(Outcome, json.loads(line)) for line in lines]
        if failure and len(outcomes) < len(steps):
            outcomes.append(failure)
    return outcomes


def run_steps(setup_json: object, steps_json: object, log: str) -> None:
    """Runs in the child. Appends each outcome to `log`, and stops after the first failure."""
    setup = from_json(Setup, setup_json)
    open_store = store_opener(setup.address, 2 * setup.seconds, serve=False)
    for step in from_json(list[Step], steps_json):
        _barrier(open_store(), setup, step.round)
        outcome = _run_step(open_store(), setup, step) if step.size else Outcome()
        with open(log, "a", encoding="utf-8") as lines:
            print(json.dumps(to_json(outcome)), file=lines)
        if outcome.error:
            return


def _barrier(store: Any, setup: Setup, round_number: int) -> None:
    """Waits for ranks that an earlier failure delayed, so their next partners do not time out."""
    key = f"{setup.prefix}/{round_number}"
    if store.add(f"{key}/arrived", 1) == setup.participants:
        store.set(f"{key}/go", "")
    with contextlib.suppress(RuntimeError):
        store.wait([f"{key}/go"], datetime.timedelta(seconds=2 * setup.seconds))


def _run_step(store: Any, setup: Setup, step: Step) -> Outcome:
    try:
        return run_with_deadline(lambda: _all_reduce_in_group(store, setup, step), setup.seconds)
    except DeadlinePassed:
        return Outcome(error=f"it did not finish in {setup.seconds:g} s")
    except Exception as error:  # torch's backends raise many types of exception.
        first_line = str(error).strip().partition("\n")[0]
        return Outcome(error=first_line[:200].rstrip(".") or type(error).__name__)


def _all_reduce_in_group(store: Any, setup: Setup, step: Step) -> Outcome:
    import torch
    from torch import distributed

    if setup.backend == "nccl":
        torch.cuda.set_device(setup.device)
    distributed.init_process_group(
        setup.backend,
        store=distributed.PrefixStore(f"{setup.prefix}/{step.round}/{step.group}", store),
        rank=step.position,
        world_size=step.size,
        timeout=datetime.timedelta(seconds=2 * setup.seconds),
    )
    outcome = time_all_reduce(distributed.all_reduce, setup, step)
    distributed.destroy_process_group()
    return outcome


def time_all_reduce(all_reduce: Any, setup: Setup, step: Step) -> Outcome:
    """Returns the best time of several all-reduces after a warm-up, and verifies every element."""
    import torch

    count = MESSAGE_BYTES[setup.backend] // 4
    pattern = torch.arange(count, dtype=torch.int32, device=setup.device) % _PATTERN_PERIOD
    sum_of_offsets = sum(position % _RANK_PERIOD + 1 for position in range(step.size))
    times: list[float] = []
    is_correct = True
    for repeat in range(1 + _MAX_REPEATS):
        values = pattern + (repeat + step.position % _RANK_PERIOD + 1)
        # This vote starts the clock on all ranks together, and stops them all once one has measured
        # for long enough. Reading an element waits for the GPU.
        votes = torch.tensor([float(sum(times[1:]) >= _ENOUGH_SECONDS)], device=setup.device)
        all_reduce(votes)
        if votes.item() and repeat > _MIN_REPEATS:
            break
        start = time.perf_counter()
        all_reduce(values)
        values[0].item()
        times.append(time.perf_counter() - start)
        is_correct &= torch.equal(values, (pattern + repeat) * step.size + sum_of_offsets)
    return Outcome(seconds=min(times[1:])) if is_correct else Outcome(error="the sums were wrong")
