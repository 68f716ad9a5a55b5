"""Safetensors files written byte by byte, so that they can be unaligned or wrong."""

import json
import math
import random

import numpy as np

BITS = {"BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "BF16": 16, "C64": 64}
BITS |= {f"F8_{layout}": 8 for layout in ("E4M3", "E4M3FNUZ", "E5M2", "E5M2FNUZ", "E8M0")}
BITS |= {
    f"{kind}{bits}": bits for kind in "IUF" for bits in (8, 16, 32, 64) if (kind, bits) != ("F", 8)
}


def framed(header, data=b"", padding=0):
    """A file's bytes. The data starts `padding` bytes past a multiple of eight."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    return len(text).to_bytes(8, "little") + text + data


def encoded(tensors, padding=0, seed=0):
    """A file of random bits, from {name: (dtype, shape)} in the order given."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = dict(sorted(header.items())) | {"__metadata__": {"format": "pt"}}
    return framed(header, np.random.default_rng(seed).bytes(end), padding)


def saved(path, tensors, **options):
    path.write_bytes(encoded(tensors, **options))
    return path


def sharded(folder, shards):
    """A model's folder, from {file: {name: (dtype, shape)}}."""
    folder.mkdir(exist_ok=True)
    for seed, (file, tensors) in enumerate(shards.items()):
        saved(folder / file, tensors, seed=seed)
    write_index(folder, {name: file for file, tensors in shards.items() for name in tensors})
    return folder


def write_index(folder, weight_map, name="model.safetensors.index.json"):
    index = {"metadata": {"total_size": 0}, "weight_map": weight_map}
    (folder / name).write_text(json.dumps(index, indent=2))


def sparse(path, *sizes):
    """Tensors of zeros that take no room on the disk. They start 64 KiB into the file."""
    ends = np.cumsum([0, *sizes]).tolist()
    header = {
        f"w{n}": {"dtype": "U8", "shape": [size], "data_offsets": ends[n : n + 2]}
        for n, size in enumerate(sizes)
    }
    with path.open("wb") as file:
        file.truncate(file.write(framed(json.dumps(header).encode().ljust(65536 - 8))) + ends[-1])
    return path


def bits_by_safetensors(*paths):
    """What the safetensors library reads."""
    import safetensors

    tensors = (item for path in paths for item in safetensors.deserialize(path.read_bytes()))
    return {name: bytes(fields["data"]) for name, fields in tensors}


def random_files(count):
    """The bytes of files with any types and shapes, in any order and at any alignment."""
    draw = random.Random(0)
    for seed in range(count):
        tensors = {}
        for _ in range(draw.randrange(9)):
            name = "".join(draw.choices('ab."é😀', k=draw.randrange(5)))
            dtype = draw.choice(sorted(BITS))
            small = [draw.randrange(8) for _ in range(draw.randrange(4))]
            shape = draw.choice([small, small, small, [4096], [257, 68]])
            if math.prod(shape) * BITS[dtype] % 8 == 0:
                tensors[name] = dtype, shape
        yield encoded(tensors, draw.randrange(8), seed)
