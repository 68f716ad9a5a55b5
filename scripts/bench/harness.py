"""Helpers that time hwcfg against other tools and print the results as a Markdown table."""

import compileall
import importlib
import pkgutil
import statistics
import timeit
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType

import hwcfg


@dataclass(frozen=True)
class Row:
    """One row of the table. `peer` is the result of the tool that hwcfg is compared with."""

    measure: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool | None  # None if the row has no pass/fail target.


def alternate(
    *contenders: Callable[[], float],
    rounds: int,
    summary: Callable[[list[float]], float] = statistics.median,
) -> list[float]:
    """Returns the `summary` of each contender's results.

    The contenders take turns, so that changes in the machine's speed affect them all equally.
    """
    samples = [[contender() for contender in contenders] for _ in range(rounds)]
    return [summary(list(column)) for column in zip(*samples, strict=True)]


def timed(work: Callable[[], object]) -> Callable[[], float]:
    return lambda: timeit.timeit(work, number=1)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"


def at_least(measure: str, ours: str, peer: str, ratio: float, target: float) -> Row:
    return Row(measure, ours, peer, f"{ratio:.2f}x", f"at least {target:g}x", ratio >= target)


def at_most(measure: str, ours: str, peer: str, ratio: float, target: float) -> Row:
    return Row(measure, ours, peer, f"{ratio:.2f}x", f"at most {target:g}x", ratio <= target)


def _print_cells(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_table(package: ModuleType, names: Sequence[str]) -> int:
    """Prints the `rows()` of the named modules of `package`, or of all its modules.

    Returns the exit status, which is 1 if any row misses its target.
    """
    available = [m.name for m in pkgutil.iter_modules(package.__path__) if m.name != "harness"]
    available = [name for name in available if not name.startswith("_")]
    if unknown := set(names) - set(available):
        raise SystemExit(f"no such part: {', '.join(unknown)}; choose from {', '.join(available)}")
    # pip has compiled the other tools to bytecode, so hwcfg must be compiled for a fair comparison.
    compileall.compile_dir(hwcfg.__path__[0], quiet=1)
    _print_cells(["Measure", "hwcfg", "Peer", "Result", "Target", "Met"])
    _print_cells(["---"] * 6)
    missed = False
    for name in names or available:
        try:
            for row in importlib.import_module(f"{package.__name__}.{name}").rows():
                met = {True: "yes", False: "NO", None: ""}[row.met]
                _print_cells([row.measure, row.ours, row.peer, row.result, row.target, met])
                missed |= row.met is False
        except Exception as error:  # The other modules still run.
            _print_cells([name, "", "", f"failed: {error!r}", "", "NO"])
            missed = True
    return int(missed)
