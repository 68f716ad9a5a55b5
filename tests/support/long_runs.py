"""Builds the record that a watcher would hold after days, without waiting for days."""

from hwcfg._watch import thinning
from hwcfg._watch.record import Record
from hwcfg._watch.sample import Sample, System
from support.records import sound_run


def thinned_times(seconds: int, thin_every: int = thinning.FULL_SECONDS) -> list[float]:
    """Returns the times of the samples that are left of one a second."""
    record, system = sound_run(0, ended=False), System()
    for second in range(1, seconds + 1):
        record.add(Sample(float(second), system))
        if second % thin_every == 0 and second < seconds:
            thinning.thin(record)
    return [sample.time for sample in record.samples]


def long_run(seconds: int, **job) -> Record:
    """Returns `sound_run(seconds, **job)` with the samples that thinning would have kept."""
    record = sound_run(seconds, step=seconds, **job)
    times = thinned_times(seconds)[1:]
    record.samples[1:] = [sound_run(time, step=time, **job).samples[-1] for time in times]
    return record
