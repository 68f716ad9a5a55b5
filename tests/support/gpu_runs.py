"""Plays a job on imaginary GPUs through the real sampler, on a clock that the test advances."""

import io
from functools import partial
from unittest import mock

from hwcfg._gpu.card_health import CardHealth
from hwcfg._gpu.vendors.meter import ACTIVITY, COUNTERS, Meter, Reading
from hwcfg._watch import gpu_sampler, record_format
from hwcfg._watch.checks import gpu_health, gpus
from hwcfg._watch.checks.registry import findings_of
from hwcfg._watch.record import Header, Process, Record
from hwcfg._watch.sample import Sample, System

GIB = 1 << 30
CHECKS = (
    gpus.check_gpu_idle,
    gpus.check_granted_gpus,
    gpus.check_gpu_straggler,
    gpu_health.check_gpu_health,
)
HEALTHY = {
    "lost": False,
    "ecc_uncorrected": 0,
    "link_errors": 40,
    "pcie_replays": 9,
    "active_links": 18,
    "links_built_in": True,
    "power_limit_w": 700,
    "default_power_limit_w": 700,
    "pcie_width": 16,
    "pcie_max_width": 16,
    "pcie_max_generation": 5,
}
# No process has a PID this high. The job's ranks have the PIDs from here on.
FIRST_PID = 1 << 23


class Card:
    """A GPU's state. Each call to it takes the CPU seconds in `costs`, for a part or "health"."""

    def __init__(self):
        self.busy, self.memory, self.power_mw, self.energy_mj = 0, 0, 100_000, None
        self.slowdowns, self.error, self.pids, self.health = 0, 0, [], dict(HEALTHY)
        self.costs, self.calls = {}, []

    def read(self, part):
        if part == ACTIVITY:
            return Reading(self.error, self.busy, self.memory, self.power_mw, self.slowdowns)
        if part == COUNTERS:
            return Reading(energy_mj=self.energy_mj, ecc_uncorrected=self.health["ecc_uncorrected"])
        return Reading(pids=self.pids)


class Run:
    """A job under torchrun with `ranks` ranks, whose process ids start at 1."""

    def __init__(self, cards=1, *, ranks=0, hidden=(), container=False, slurm=False, **options):
        self.now = self.cpu_seconds = 0.0
        self.cards = [Card() for _ in range(cards)]
        self.record = Record(Header("node", 0.0, False, "test"))
        self.record.add(Process(0, 0.0, FIRST_PID - 1, None, "pt_elastic" if ranks else "python"))
        for rank in range(ranks):
            self.record.add(Process(rank + 1, 0.0, FIRST_PID + rank, 0, "python", rank, 0))
        visible = [number for number in range(cards) if number not in hidden]
        meters = []
        for number, card in enumerate(self.cards):
            index = visible.index(number) if number in visible else None
            identity = CardHealth(index, number, "H100", f"0000:1{number}:00.0")
            call = partial(self._call, card)
            meters.append(Meter(identity, "H100", 80 * GIB, call, partial(call, "health")))
        variables = {"SLURM_JOB_GPUS": "0" if slurm else "", "SLURM_STEP_GPUS": ""}
        with (
            mock.patch.object(gpu_sampler, "_in_host_pid_namespace", lambda: not container),
            mock.patch.dict("os.environ", variables),
        ):
            self.sampler = gpu_sampler.GpuSampler(lambda: self.now, self.record.add, **options)
            self.sampler.add_meters(meters)
        self.sampler.job_pids = {p.pid: p.id for p in self.record.processes.values()}
        self._ranks = ranks

    def _call(self, card, part):
        card.calls.append(part)
        self.cpu_seconds += card.costs.get(part, 0)
        return dict(card.health) if part == "health" else card.read(part)

    def start(self, *numbers, gib=40):
        """Starts the job on the cards with these numbers, or on all, with one rank on each."""
        self.play(2)
        for rank, number in enumerate(numbers or range(len(self.cards))):
            card = self.cards[number]
            card.pids, card.memory = [FIRST_PID + (rank if self._ranks else -1)], int(gib * GIB)
        return self

    def play(self, seconds, *busy, step=1):
        """Lets time pass. `busy` gives each card's use in percent, or one use for all of them."""
        for card, percent in zip(self.cards, busy * len(self.cards), strict=False):
            card.busy = percent
        with mock.patch.object(gpu_sampler.time, "thread_time", lambda: self.cpu_seconds):
            for _ in range(seconds // step):
                self.now += step
                self.sampler.step()
                self.record.add(Sample(self.now, System(), (), self.sampler.usage))
        return self

    def findings(self, *, live=False):
        """Returns the findings of the record as `hwcfg explain` would read it from its file."""
        lines = map(record_format.entry_line, self.record.entries())
        text = record_format.header_line(self.record.header) + b"".join(lines)
        record = record_format.parse(io.BytesIO(text))
        record.is_growing = live
        return findings_of(record, CHECKS)

    def ids(self, **options):
        return [finding.id for finding in self.findings(**options)]
