"""Fuzzes the reader of the records of runs, and everything that is made from what it accepts.

Needs atheris. From tests/: python -m fuzz.run_record CORPUS_FOLDER -max_total_time=60
"""

import contextlib
import io
import json
import random
import re
import sys
from pathlib import Path

from hwcfg._base.printable import escaped
from hwcfg._cli.render import explanation as render
from hwcfg._cli.render.live_view import view_lines
from hwcfg._watch import record, record_format
from hwcfg._watch.process_rows import ProcessRows
from hwcfg._watch.saved_run import explain_saved
from hwcfg._watch.summary import summary_lines
from support.records import GIB, sound_run, to_bytes

_VALUE = re.compile(rb'(?<=[\[,:])(?:[\d.]+|null|true|false|"[^"]*"(?!:))')
ODD_NUMBERS = (0, 1, 2, 3, 7, 9, 11, 68, 84, 100, 139, 256, 1000, 10**6, 2**35, 2**62, 2**63 - 1)
ODD_VALUES = (
    *(b"null", b"true", b"[]", b"{}", b"-1", b"0.5", b"1e-320", b"1e999", b"NaN", b"9" * 400),
    *(b'""', b'"\\u001b[2J\\n"', b'"\\ud800"', b'"pt_data_worker"', b'"pt_elastic"', b'"/dev/shm"'),
)


def with_every_entry():
    """Returns a small record that has an entry of every type."""
    run = sound_run(2, ranks=1, workers=1, gpus=1, limit=2 * GIB, status=9)
    run.add(record.FailedSharedMemory(2, 0.5, GIB))
    run.add(record.Signal(1.25, 15))
    run.add(record.Gap(1.3, 1.4))
    run.add(record.Stack(1, 1.5, ["step (träin.py:3)"]))
    run.add(record.GpuHealth(1.5, {"index": 0, "pci_bus_id": "0000:01:00.0"}))
    run.add(record.Alert(1.6, "stalled", "The job made no progress."))
    run.add(record.Remark(1.75, "The disk could not be read."))
    return run


SEEDS = [
    to_bytes(with_every_entry()),
    to_bytes(sound_run(600, step=60, ranks=3, workers=1, gpus=2, limit=4 * GIB, status=256)),
    to_bytes(sound_run(300, step=10, workers=2, limit=5 * GIB // 4, ended=False)),
]
OTHER_NODE = sound_run(600, step=60, ranks=2, host="node2")


def _with_other_rates(lines, draw):
    """Makes some columns of the samples stand still or grow steadily, as running totals do."""
    part, row = draw.choice((1, 2, 3, 4, 4)), draw.choice((None, 0, 1, 2))
    rates = {draw.random(): draw.choice((0, 0, 10, 900, 1000, 64_000, 10**7)) for _ in range(5)}
    for line in lines:
        with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
            sample = json.loads(line)["sample"]
            rows = [sample[1]] if part == 1 else sample[part]
            for values in rows if row is None or part == 1 else rows[row : row + 1]:
                first = {1: 0, 4: 2}.get(part, 1)  # A row's id and state stay as they are.
                for place, rate in rates.items():
                    values[first + int(place * (len(values) - first))] = int(rate * sample[0])
            line = json.dumps({"sample": sample}, separators=(",", ":")).encode() + b"\n"
        yield line


def mutated(contents, draw):
    """Changes values and whole lines. Unlike most changes of bytes, these keep the JSON valid."""
    lines = contents.splitlines(keepends=True) or [b""]
    for _ in range(draw.randint(1, 6)):
        at, choice = draw.randrange(len(lines)), draw.random()
        values = list(_VALUE.finditer(lines[at]))
        if choice < 0.1:
            lines[at] = b""
        elif choice < 0.15:
            lines.insert(draw.randrange(len(lines)), lines[at])
        elif choice < 0.35:
            lines[at:] = _with_other_rates(lines[at:], draw)
        elif values:
            column = draw.randrange(len(values))
            new = draw.choice(ODD_VALUES) if choice < 0.45 else b"%d" % draw.choice(ODD_NUMBERS)
            # Most checks react only to what lasts, so a change may carry on to the end.
            for index in range(at, len(lines) if choice > 0.7 and column else at + 1):
                others = list(_VALUE.finditer(lines[index]))
                if len(others) == len(values):
                    start, end = others[column].span()
                    lines[index] = lines[index][:start] + new + lines[index][end:]
    return b"".join(lines)


def check(contents):
    """Returns whether hwcfg accepts the file. Any exception that this raises is a bug."""
    try:
        run = record_format.parse(io.BytesIO(contents))
    except ValueError as error:
        assert str(error) == escaped(error)
        return False
    explanation = explain_saved([run])
    json.dumps(explanation.to_json(), allow_nan=False)
    json.dumps(explain_saved([OTHER_NODE, run]).to_json(), allow_nan=False)
    lines = summary_lines(explanation, "run.hwrun")
    if run.samples:
        lines += view_lines(run, ProcessRows(run).between(run.samples[0], run.samples[-1]), 80, 24)
    with contextlib.redirect_stdout(io.StringIO()) as page:
        render.show([run], explanation)
    assert all(line == escaped(line) for line in lines + page.getvalue().split("\n"))
    return True


def main():
    import atheris

    def mutate(contents, max_size, seed):
        if seed % 4 == 0:
            return atheris.Mutate(contents, max_size)
        return mutated(contents, random.Random(seed))[:max_size]

    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for n, seed in enumerate(SEEDS):
        (corpus / f"seed-{n}").write_bytes(seed)
    for name, module in list(sys.modules.items()):
        if name.startswith("hwcfg._watch."):
            owners = [module, *(v for v in vars(module).values() if isinstance(v, type))]
            for value in (value for owner in owners for value in vars(owner).values()):
                if getattr(value, "__module__", None) == name and hasattr(value, "__code__"):
                    atheris.instrument_func(value)
    atheris.Setup(sys.argv, check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
