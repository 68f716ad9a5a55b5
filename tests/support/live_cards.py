"""Simulated NVIDIA cards whose readings change while a program runs."""

import os
from pathlib import Path

from support import health, sim

# An idle H100. tests/sim/nvml/usage.c reads the keys that are added here. Besides those, the key
# "every_call" makes a whole card hang or fail, and "first_pid" is the PID of its first process.
IDLE = health.HEALTHY | {"busy": 0, "used_mib": 0, "power_mw": 70_000, "energy_mj": 5_000_000}
_SCHEDULER = dict.fromkeys(("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"))


def training(pid=None, **changes):
    """Returns the readings of a card on which process `pid`, or else this one, trains."""
    own = {"processes": 1, "first_pid": pid or os.getpid(), "used_mib": 40_000}
    return IDLE | own | {"busy": 95, "power_mw": 600_000, "reasons": 4} | changes


def set_readings(*cards, path=None):
    """Gives each card in order its readings, in the form that health.of_cards takes."""
    path = Path(path or os.environ["SIM_HEALTH_FILE"])
    path.with_suffix(".new").write_text(health.of_cards(*cards)["SIM_HEALTH"])
    path.with_suffix(".new").replace(path)


def environment(folder, cards, **options):
    """Returns sim.environment for idle cards. A program in it may call `set_readings`."""
    path = folder / "readings"
    set_readings(*[IDLE] * len(cards), path=path)
    tests = str(Path(__file__).parents[1])
    variables = {"SIM_HEALTH_FILE": path, "PYTHONPATH": tests, **_SCHEDULER}
    return sim.environment(cards, **variables | options)
