"""Samples more often, and checks at once, while the job is closing in on a limit."""

from hwcfg._watch.sample import Sample
from hwcfg._watch.usage import nearest_limit

INTERVAL, SHORTEST_INTERVAL = 1.0, 0.1
_SAMPLES_BEFORE_THE_LIMIT = 4
# The checks run again once this much of the room that was left at their last run is gone.
_ROOM_LOST = 0.15


def _room_left(sample: Sample) -> dict[object, float]:
    room: dict[object, float] = {disk.disk: disk.free_bytes for disk in sample.disks}
    room["files"] = 100 - sample.system.open_files_percent
    if memory := nearest_limit(sample.system):
        room["memory"] = memory.free_bytes
    return room


class Pace:
    """Follows the room that is left under each limit.

    Attributes:
        interval: The seconds until the next sample.
        is_closing_in: Much of the room under some limit has gone since `checked` was called.
    """

    def __init__(self) -> None:
        self.interval = SHORTEST_INTERVAL
        self.is_closing_in = False
        self._time = 0.0
        self._room: dict[object, float] = {}
        self._least: dict[object, float] = {}
        self._at_check: dict[object, float] = {}

    def note(self, sample: Sample) -> None:
        # The interval starts short, so that even a brief job is measured.
        self.interval = min(2 * self.interval, INTERVAL)
        room = _room_left(sample)
        for limit, left in room.items():
            lost = self._room.get(limit, left) - left
            # Use that only rises and falls within its old range is not closing in.
            if left < self._least.setdefault(limit, left) and lost > 0:
                self._least[limit] = left
                seconds_left = left / lost * (sample.time - self._time)
                self.interval = min(self.interval, seconds_left / _SAMPLES_BEFORE_THE_LIMIT)
            self.is_closing_in |= left < self._at_check.setdefault(limit, left) * (1 - _ROOM_LOST)
        self.interval = max(self.interval, SHORTEST_INTERVAL)
        self._time, self._room = sample.time, room

    def checked(self) -> None:
        self._at_check, self.is_closing_in = dict(self._room), False
