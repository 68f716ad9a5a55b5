"""A record opens wherever it was cut, and any other file gets a clear error."""

import codecs
import gzip
import io
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz import run_record
from hwcfg._watch import record_format
from hwcfg._watch.record import Entry, Remark
from hwcfg._watch.record_format import read_record
from support import DATA
from support.records import record_of, sample, to_bytes

RECORD = run_record.with_every_entry()
CONTENTS = to_bytes(RECORD)
LINES = CONTENTS.splitlines(keepends=True)
FIRST_SAMPLE = next(n for n, line in enumerate(LINES) if line.startswith(b'{"sample"'))


def parse(contents):
    return record_format.parse(io.BytesIO(contents))


def test_every_type_of_entry_is_read_back_as_it_was_written():
    assert {type(entry) for entry in RECORD.entries()} == set(Entry.__args__)
    read = parse(CONTENTS)
    assert (read.header, read.entries()) == (RECORD.header, RECORD.entries())


def test_a_record_cut_at_any_byte_gives_the_entries_before_the_cut():
    entries = RECORD.entries()
    line_ends = [end - 1 for end in itertools.accumulate(map(len, LINES))]
    for size in range(len(CONTENTS) + 1):
        read, complete = parse(CONTENTS[:size]), sum(end <= size for end in line_ends)
        assert read.entries() == entries[: max(complete - 1, 0)], size
        assert (read.header == RECORD.header) == (complete > 0)
        assert read.breaks_off == (complete < len(LINES))


@pytest.mark.parametrize("size", [0, 5, len(LINES[0]), len(LINES[0]) + 9])
def test_a_record_that_was_cut_early_is_explained(size):
    assert run_record.check(CONTENTS[:size])


@pytest.mark.parametrize(
    "contents",
    [
        CONTENTS.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + CONTENTS,
        codecs.BOM_UTF8 + b"\r\n \n" + CONTENTS.replace(b"\n", b" \n\n\t"),
        CONTENTS.rstrip(),
        CONTENTS + bytes(4096),
    ],
    ids=["crlf", "bom", "blank-lines", "no-last-newline", "zeros-at-the-end"],
)
def test_line_endings_and_blank_lines_change_nothing(contents):
    assert parse(contents).entries() == RECORD.entries()


def test_a_block_that_never_reached_the_disk_loses_only_its_own_lines():
    lost = LINES[FIRST_SAMPLE][:30] + bytes(100) + b"1]]]}\n"
    read = parse(b"".join([*LINES[:FIRST_SAMPLE], lost, *LINES[FIRST_SAMPLE + 1 :]]))
    assert (read.samples, read.end) == (RECORD.samples[1:], RECORD.end)
    assert any(isinstance(event, Remark) and "is lost" in event.text for event in read.events)


def test_the_later_of_two_samples_with_one_time_counts():
    samples = sample(1, job_bytes=1), sample(1, job_bytes=2)
    assert parse(to_bytes(record_of(*samples))).samples == [samples[1]]


FOREIGN = {
    "binary": (random.Random(0).randbytes(5000), "not a record"),
    "blank-lines": (b"\n \r\n\n", "not a record"),
    "zeros": (bytes(100), "not a record"),
    "script": (b"import torch", "not a record"),
    "report": ((DATA / "report-v1.json").read_bytes(), "not a record"),
    "gzip": (gzip.compress(CONTENTS), "zcat"),
    "utf-16": (CONTENTS.decode().encode("utf-16"), "UTF-16"),
    "cr-alone": (CONTENTS.replace(b"\n", b"\r"), "CR alone"),
    "reordered": (b'{"attached":false,' + CONTENTS[1:], "another program"),
    "version-as-text": (CONTENTS.replace(b'run":1', b'run":"1"'), "first line is damaged"),
    "newer": (CONTENTS.replace(b'run":1', b'run":2'), "version 2.*upgrade"),
    "two-records": (CONTENTS * 2, f"second record starts in line {len(LINES) + 1}"),
    "bad-header": (CONTENTS.replace(b'"node1"', b"7"), "first line is damaged"),
    "deep-header": (record_format.MAGIC + b"[" * 50_000 + b"\n", "first line is damaged"),
    "deep-line": (LINES[0] + b"[" * 50_000 + b"\n", "line 2 of the record is damaged"),
    "text-inside": (LINES[0] + b"Epoch 1\n" + LINES[1], "line 2 .* not JSON"),
    "backwards": (CONTENTS + LINES[FIRST_SAMPLE], "time runs backwards"),
    "tiny-time": (CONTENTS.replace(b'"sample":[1.0', b'"sample":[1e-320'), "out of range"),
    "negative": (CONTENTS.replace(b",1024]", b",-1]"), "open_files_limit is not a count"),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_or_damaged_file_is_refused_by_name(kind, tmp_path):
    contents, words = FOREIGN[kind]
    (tmp_path / "given").write_bytes(contents)
    with pytest.raises(ValueError, match=f"given: .*{words}"):
        read_record(tmp_path / "given")


def test_a_folder_is_no_record(tmp_path):
    with pytest.raises(OSError):
        read_record(tmp_path)


@pytest.mark.parametrize("filling", [b"x", b"\n", b"\0", b" "])
def test_a_huge_foreign_file_is_refused_from_its_start(filling):
    file = io.BytesIO(filling * (16 << 20))
    with pytest.raises(ValueError, match="not a record"):
        record_format.parse(file)
    assert file.tell() < 8 << 20


def test_a_record_beyond_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(record_format, "MAX_FILE_MIB", 1)
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        parse(LINES[0] + (b" " * 1023 + b"\n") * 1025)


def test_a_mutated_record_is_refused_or_explained():
    accepted = []

    @settings(max_examples=200)
    @given(st.sampled_from(range(len(run_record.SEEDS))), st.integers(0, 2**32))
    def mutate_and_check(index, seed):
        contents = run_record.mutated(run_record.SEEDS[index], random.Random(seed))
        accepted.append(run_record.check(contents))

    mutate_and_check()
    assert 0.2 < sum(accepted) / len(accepted) < 0.9
