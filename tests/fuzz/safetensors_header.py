"""Fuzzes the reader of safetensors headers, with the safetensors library as the oracle.

Needs atheris. From tests/: python -m fuzz.safetensors_header CORPUS_FOLDER -max_total_time=60
"""

import sys
from pathlib import Path

import numpy as np
import safetensors

from hwcfg.device import _dtypes, _safetensors
from support.checkpoints import BITS, encoded

SEEDS = [
    encoded({"a": ("BF16", [2, 3]), "b": ("F4", [2, 2]), "c": ("I64", [])}),
    encoded({"": ("U8", [0, 9]), "é": ("F6_E2M3", [4]), "z": ("F32", [1])}, padding=3),
]
# hwcfg's errors for files that safetensors accepts and hwcfg rejects on purpose.
STRICTER = ("appears twice", "overflows", "up to 32", "not a JSON object", "unknown dtype {")
# safetensors' error for files that hwcfg may accept, because the fault is in a part of the header
# that hwcfg does not use.
HARMLESS = "invalid JSON"


def check(contents):
    """Returns whether hwcfg accepts the file. Any exception that this raises is a bug."""
    try:
        theirs = dict(safetensors.deserialize(contents))
    except safetensors.SafetensorError as error:
        theirs = error
    try:
        entries = _safetensors.read_header(lambda at, size: contents[at : at + size], len(contents))
    except ValueError as error:
        assert str(error).isprintable()
        assert not isinstance(theirs, dict) or any(words in str(error) for words in STRICTER)
        return False
    ours = {entry.name: contents[entry.start : entry.end] for entry in entries}
    for entry in entries:
        dtype = _dtypes.numpy_dtype(entry.dtype.name)
        assert np.ndarray(entry.shape, dtype, contents, entry.start).nbytes == len(ours[entry.name])
    if isinstance(theirs, dict):
        assert ours == {name: fields["data"] for name, fields in theirs.items()}
    else:
        assert HARMLESS in str(theirs)
    return True


def check_with_fixed_length(contents):
    """Mutations rarely keep the length field right, so this also tries the input with it fixed."""
    check(contents)
    if (length := contents.rfind(b"}") - 7) > 0:
        check(length.to_bytes(8, "little") + contents[8:])


def main():
    import atheris

    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for n, seed in enumerate([*SEEDS, *(encoded({"w": (dtype, [4])}) for dtype in BITS)]):
        (corpus / f"seed-{n}").write_bytes(seed)
    for value in vars(_safetensors).values():
        if getattr(value, "__module__", None) == _safetensors.__name__ and hasattr(
            value, "__code__"
        ):
            atheris.instrument_func(value)
    atheris.Setup(sys.argv, check_with_fixed_length)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
