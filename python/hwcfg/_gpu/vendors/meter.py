"""The `Meter`, through which `hwcfg run` reads what any vendor's GPU is doing."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hwcfg._gpu.card_health import CardHealth

# The parts of a reading, as in hw_gpu_usage_part.
ACTIVITY, COUNTERS, PROCESSES = range(3)
# The field of CardHealth that each bit of `Reading.slowdowns` stands for, from the lowest bit.
SLOWDOWN_FIELDS = (
    "hardware_slowdown",
    "thermal_slowdown",
    "power_brake",
    "software_thermal_slowdown",
)


class Reading(NamedTuple):
    """One part of what a GPU is doing. The fields of the other parts and unknown ones are None.

    Attributes:
        error: The driver's code for a call that failed, or 0.
        busy_percent: ACTIVITY. The share of the last moment, up to a second, in which a kernel ran.
        memory_bytes, power_mw: ACTIVITY. The memory in use by all processes, and the power.
        slowdowns: ACTIVITY. The reasons for which the clocks are throttled; see SLOWDOWN_FIELDS.
        energy_mj, ecc_uncorrected: COUNTERS. The totals since the driver was loaded.
        pids: PROCESSES. The compute processes, whose PIDs may be those of another PID namespace.
    """

    error: int = 0
    busy_percent: int | None = None
    memory_bytes: int | None = None
    power_mw: int | None = None
    slowdowns: int | None = None
    energy_mj: int | None = None
    ecc_uncorrected: int | None = None
    pids: list[int] | None = None


class Meter(NamedTuple):
    """One card, MIG slice or AMD partition. Its two functions call the driver, and can hang.

    Attributes:
        card: Its card, with no readings. `card.index` is None if a mask hides this GPU.
        name, total_bytes: The same as the fields of `Gpu`.
        read: Reads ACTIVITY, COUNTERS or PROCESSES.
        read_health: Reads its card's health, for `health.with_readings`.
    """

    card: CardHealth
    name: str | None
    total_bytes: int | None
    read: Callable[[int], Reading]
    read_health: Callable[[], dict[str, Any] | None]


def make_meter(
    entry: dict[str, Any],
    visible: list[dict[str, Any]],
    read: Callable[[int], Reading],
    read_health: Callable[[], dict[str, Any] | None],
) -> Meter:
    """Makes the meter for one entry of a driver's listing."""
    index = next((i for i, other in enumerate(visible) if other is entry), None)
    name = entry["name"] or entry["arch"]
    card = CardHealth(index, entry["number"], name, entry["pci_bus_id"])
    return Meter(card, name, entry["total_bytes"], read, read_health)
