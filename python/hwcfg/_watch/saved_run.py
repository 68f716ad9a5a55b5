"""Reads the saved records of one job, one for each node, and explains them together."""

import os
from collections.abc import Iterator, Sequence

from hwcfg._base.units import duration
from hwcfg._base.user_files import STANDARD_INPUT
from hwcfg._watch.explanation import Explanation, NodeFinding, explain
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Record
from hwcfg._watch.record_format import MAGIC, SUFFIX, has_end, read_record
from hwcfg._watch.record_liveness import being_written


def read_records(arguments: Sequence[str]) -> list[Record]:
    """Reads files and folders of them. A record that is given twice, or with a copy, counts once.

    Raises OSError or ValueError.
    """
    by_path = {path: read_record(path) for path in dict.fromkeys(_expand_folders(arguments))}
    unfinished = [p for p, record in by_path.items() if not record.end and p != STANDARD_INPUT]
    growing = being_written(unfinished)
    for path in unfinished:
        if path in growing:
            by_path[path].is_growing = True
        elif _has_ended_since(path):
            by_path[path] = read_record(path)
    by_run: dict[object, Record] = {}
    for record in by_path.values():
        run = record.header, record.processes[0].pid if 0 in record.processes else None
        by_run[run] = max(by_run.get(run, record), record, key=_completeness)
    return list(by_run.values())


def explain_saved(records: Sequence[Record]) -> Explanation:
    """Explains the records, and adds a note if they cannot be from one job."""
    explanation = explain(records)
    gap = gap_between(records)
    if not gap:
        return explanation
    message = (
        f"These records are not from one job, unless their hosts' clocks differ: one ends "
        f"{duration(gap)} before another starts."
    )
    note = Finding("not-one-job", "note", message, "Explain each job's records separately.", 0.0)
    return explanation._replace(notes=[NodeFinding(0, note), *explanation.notes])


def gap_between(records: Sequence[Record]) -> float:
    """Returns the seconds from the first record's end to the last one's start, if there are any."""
    dated = [record for record in records if record.header.started]
    last_start = max((record.header.started for record in dated), default=0.0)
    ends = (record.header.started + record.seconds for record in dated if not record.is_growing)
    return max(last_start - min(ends, default=last_start), 0.0)


def _expand_folders(arguments: Sequence[str]) -> Iterator[str]:
    for argument in arguments:
        if argument == STANDARD_INPUT or not os.path.isdir(argument):
            yield argument
            continue
        # Hidden files include a watcher's temporary copy, and macOS's "._NAME" in archives.
        names = sorted(name for name in os.listdir(argument) if not name.startswith("."))
        paths = [*filter(_is_record, (os.path.join(argument, name) for name in names))]
        if not paths:
            raise ValueError(f"{argument}: there is no record from 'hwcfg run' in this folder")
        yield from paths


def _is_record(path: str) -> bool:
    """Whether a file in a folder is a record. `--out` may have given it any name."""
    if not os.path.isfile(path):
        return False
    if path.lower().endswith(SUFFIX):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _has_ended_since(path: str) -> bool:
    """Whether the watcher finished the record between our reading it and our trying its lock."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return has_end(file.fileno())


def _completeness(record: Record) -> tuple[bool, bool, float]:
    return record.end is not None, record.is_growing, record.seconds
