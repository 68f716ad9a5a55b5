"""Words the Python stacks that were read for a finding."""

from collections import Counter

from hwcfg._base.printable import escaped
from hwcfg._base.units import capitalized, short_list
from hwcfg._watch.record import Record, Stack
from hwcfg._watch.roles import Roles

_FRAMES_SHOWN, _LINES_SHOWN = 3, 4


def stacks_between(record: Record, start: float, stop: float) -> dict[int, Stack]:
    """Returns the latest stack of each process in that time."""
    stacks = (event for event in record.events if isinstance(event, Stack))
    return {stack.id: stack for stack in stacks if start <= stack.time <= stop}


def _shown_frames(frames: list[str]) -> str:
    """Keeps the innermost frames, and always the innermost one of the user's own code."""
    shown = frames[:_FRAMES_SHOWN]
    own = next((frame for frame in frames if "/" not in frame), None)
    return escaped(" < ".join(shown if not own or own in shown else [*shown[:-1], "...", own]))


def odd_stack(stacks: dict[int, Stack]) -> int | None:
    """Returns the one process whose stack differs from a stack that all the others share."""
    shown = {process: _shown_frames(stack.frames) for process, stack in stacks.items()}
    counts = Counter(shown.values())
    if len(counts) != 2 or len(shown) < 3 or "" in counts:
        return None
    return next((process for process, frames in shown.items() if counts[frames] == 1), None)


def stack_lines(roles: Roles, stacks: dict[int, Stack]) -> tuple[str, ...]:
    """Returns a line for each different stack, the rarest first, or else why there are none."""
    groups: dict[str, list[str]] = {}
    for process, stack in stacks.items():
        if stack.frames:
            groups.setdefault(_shown_frames(stack.frames), []).append(roles.label(process))
    if not groups:
        errors = [stack.error for stack in stacks.values() if stack.error]
        return tuple(
            f"There are no Python stacks, because {escaped(error)}." for error in errors[:1]
        )
    rarest = sorted(groups.items(), key=lambda group: len(group[1]))[:_LINES_SHOWN]
    return tuple(f"{capitalized(short_list(who, 2))}: {frames}" for frames, who in rarest)
