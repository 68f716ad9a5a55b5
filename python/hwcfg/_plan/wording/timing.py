"""Puts a step's work and time, and the run's duration, into words."""

import math
from collections.abc import Iterator

from hwcfg._base.units import counted, figure
from hwcfg._plan.choices.job import Job
from hwcfg._plan.timing import Obstacle, Range, Timing, scaled

_SECONDS_PER_HOUR = 3600
# Each unit's seconds, its name, and the fewest of it that a time is given in.
_TIME_UNITS = ((86400, "days", 2), (3600, "h", 2), (60, "min", 2), (1, "s", 0.995))
_FLOP_UNITS = ((1e18, "EFLOP"), (1e15, "PFLOP"), (1e12, "TFLOP"), (1e9, "GFLOP"), (1e6, "MFLOP"))
OBSTACLES: dict[Obstacle, str] = {
    "no gpu": "it does not run on an NVIDIA or AMD GPU",
    "unknown card": "hwcfg has no rates for this card",
    "emulated": "the card has no native rate for the precision",
    "rnn": "a GPU runs torch's recurrent layers in cuDNN's kernels, which a trace does not see",
    "shared": "several ranks share a GPU",
    "vendor": "on this vendor's cards the kernels decide, and published runs vary widely",
    "network": "the network between the nodes decides, and its speed is not known",
    "pcie": "without NVLink the GPUs' traffic over PCIe decides, and that varies with the host",
    "other": "the links between the GPUs decide, and their speed is not known",
    "grpo": "generating decides, and that depends on the completions and on the host",
}


def describe_timing(timing: Timing, job: Job, *, fits: bool) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each line about time."""
    condition = "if the job fitted, " if timing.step_seconds_range[0] and not fits else ""
    yield "step time", condition + _step(timing)
    if not (timing.tokens and timing.steps):
        return
    verb = "takes" if timing.tokens == 1 else "take"
    run = f"{counted(timing.tokens, 'token')} {verb} {counted(timing.steps, 'step')}"
    if timing.run_seconds_range[0]:
        hours = gpu_hours_span(timing.run_seconds_range, job.machine.world_size)
        run += (
            f" and {time_span(timing.run_seconds_range)}, or {hours} GPU-hours, without loading, "
            "evaluating or saving"
        )
    yield "run time", condition + run


def _step(timing: Timing) -> str:
    unit, name = next((pair for pair in _FLOP_UNITS if timing.step_flops >= pair[0]), (1, "FLOP"))
    work = f"{figure(timing.step_flops / unit)} {name}"
    span = time_span(timing.step_seconds_range)
    if timing.obstacle:
        cause = OBSTACLES[timing.obstacle]
        if not timing.step_seconds_range[0]:
            return f"a step has {work}, but its time is not known, since {cause}"
        return f"{span} for {work}; that is only the best case, since {cause}"
    assert timing.step_seconds and timing.peak_flops
    mfu = timing.step_flops / timing.step_seconds / timing.peak_flops
    return (
        f"about {_time(timing.step_seconds)} for {work}, which is {mfu:.0%} MFU; expect {span}, "
        "since this is predicted from others' runs"
    )


def time_assumptions(timing: Timing, job: Job) -> Iterator[str]:
    yield from timing.link_assumptions
    if timing.step_seconds_range[0]:
        full = " and every sequence has the full length" if job.workload.seq_len else ""
        yield f"for the time, the data loader keeps up{full}"


def _time(seconds: float, *, in_unit_of: float = 0) -> str:
    longest = max(seconds, in_unit_of)
    fitting = ((unit, name) for unit, name, fewest in _TIME_UNITS if longest >= fewest * unit)
    unit, name = next(fitting, (1e-3, "ms"))
    return f"{_two_digits(seconds / unit)} {name}"


def _two_digits(value: float) -> str:
    """A prediction is not worth more digits."""
    decimals = max(1 - math.floor(math.log10(rounded := float(f"{value:.2g}"))), 0)
    return f"{rounded:,.{decimals}f}"


def time_span(span: Range) -> str:
    low, high = span
    if not (low and high):
        return f"at least {_time(low)}" if low else "unknown"
    return f"{_time(low, in_unit_of=high).partition(' ')[0]} to {_time(high)}"


def gpu_hours_span(seconds: Range, gpus: int) -> str:
    low, high = scaled(seconds, gpus / _SECONDS_PER_HOUR)
    if not (low and high):
        return f"at least {_two_digits(low)}" if low else "unknown"
    return f"{_two_digits(low)} to {_two_digits(high)}"
