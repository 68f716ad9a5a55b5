"""Writes safetensors files byte by byte, so that tests can make unaligned or corrupt ones."""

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
    """Returns a safetensors file's bytes. The data starts `padding` bytes past a multiple of 8."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    return len(text).to_bytes(8, "little") + text + data


def encoded(tensors, padding=0, seed=0):
    """Returns the bytes of a file with random tensors, from {name: (dtype, shape)} in order."""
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
    """Writes a sharded checkpoint and its index, from {file: {name: (dtype, shape)}}."""
    folder.mkdir(exist_ok=True)
    for seed, (file, tensors) in enumerate(shards.items()):
        saved(folder / file, tensors, seed=seed)
    write_index(folder, {name: file for file, tensors in shards.items() for name in tensors})
    return folder


def write_index(folder, weight_map, name="model.safetensors.index.json"):
    index = {"metadata": {"total_size": 0}, "weight_map": weight_map}
    (folder / name).write_text(json.dumps(index, indent=2))


def sparse(path, *sizes):
    """Writes a sparse file of all-zero tensors, whose data starts 64 KiB into the file."""
    ends = np.cumsum([0, *sizes]).tolist()
    header = {
        f"w{n}": {"dtype": "U8", "shape": [size], "data_offsets": ends[n : n + 2]}
        for n, size in enumerate(sizes)
    }
    with path.open("wb") as file:
        file.truncate(file.write(framed(json.dumps(header).encode().ljust(65536 - 8))) + ends[-1])
    return path


def bits_by_safetensors(*paths):
    """Returns each tensor's bytes as the safetensors library reads them."""
    import safetensors

    tensors = (item for path in paths for item in safetensors.deserialize(path.read_bytes()))
    return {name: bytes(fields["data"]) for name, fields in tensors}


def random_files(count):
    """Yields the bytes of `count` files with random dtypes, shapes, order and alignment."""
    rng = random.Random(0)
    for seed in range(count):
        tensors = {}
        for _ in range(rng.randrange(9)):
            name = "".join(rng.choices('ab."é😀', k=rng.randrange(5)))
            dtype = rng.choice(sorted(BITS))
            small = [rng.randrange(8) for _ in range(rng.randrange(4))]
            shape = rng.choice([small, small, small, [4096], [257, 68]])
            if math.prod(shape) * BITS[dtype] % 8 == 0:
                tensors[name] = dtype, shape
        yield encoded(tensors, rng.randrange(8), seed)
