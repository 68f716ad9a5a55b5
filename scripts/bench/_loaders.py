"""A synthetic checkpoint, and the loaders that the host and GPU benchmarks compare on it.

hwcfg's extras omit the other libraries: pip install runai-model-streamer fastsafetensors
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hwcfg.device import load_weights

Loader = Callable[[str, str], dict[str, Any]]
# A transformer block of width 2,560 in bf16: norms and biases of 5 kB, matrices of 3 to 35 MB.
BLOCK = [(2560,), (2560, 2560), (640, 2560), (640, 2560), (2560, 2560), (2560,), (2560,)]
BLOCK += [(6912, 2560), (6912, 2560), (2560, 6912)]
EMBEDDING = (50_000, 2560)
TWO_GB = [EMBEDDING, *BLOCK * 13]


def folder_on_disk() -> "tempfile.TemporaryDirectory[str]":
    """Makes a folder in BENCH_FOLDER, or else in build/, because the default may be a tmpfs."""
    parent = Path(os.environ.get("BENCH_FOLDER") or Path(__file__).parents[2] / "build")
    parent.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=parent)


@contextlib.contextmanager
def checkpoint(shapes: list[tuple[int, ...]]) -> Iterator[str]:
    """Writes a temporary file of random bf16 tensors, and yields its path."""
    import torch
    from safetensors.torch import save_file

    draw = np.random.default_rng(0).integers
    with folder_on_disk() as folder:
        path = os.path.join(folder, "model.safetensors")
        bits = (torch.from_numpy(draw(0, 1 << 14, shape, np.int16)) for shape in shapes)
        save_file({f"w{n:03}": t.view(torch.bfloat16) for n, t in enumerate(bits)}, path)
        yield path


def warm(path: str) -> None:
    buffer = bytearray(16 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def touch_free_memory(size: int) -> None:
    """Makes the hypervisor back this much free memory before a load is timed.

    A VM's host reclaims free pages, and getting them back can be slower than reading the disk.
    Without this, a loader's rate would depend on which loader had just freed its memory.
    """
    np.ones(size, np.uint8)


def ours(path: str, device: str) -> dict[str, Any]:
    import torch

    return {name: torch.from_dlpack(t) for name, t in load_weights(path, device).items()}


def safetensors(path: str, device: str) -> dict[str, Any]:
    """On the CPU load_file only maps the file, so it is the clone that reads it."""
    from safetensors.torch import load_file

    tensors = load_file(path, device)
    return {name: t.clone() if device == "cpu" else t for name, t in tensors.items()}


def runai(path: str, device: str) -> dict[str, Any]:
    """The streamer's tensors are views of one buffer, which is not reused for a file this small."""
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return {name: t.to(device) for name, t in streamer.get_tensors()}


def fastsafetensors(path: str, device: str) -> dict[str, Any]:
    from fastsafetensors import fastsafe_open

    with fastsafe_open([path], device=device, nogds=True) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}


PEERS: dict[str, Loader] = {
    "safetensors": safetensors,
    "runai-model-streamer": runai,
    "fastsafetensors": fastsafetensors,
}


def installed_peers() -> dict[str, Loader]:
    return {name: load for name, load in PEERS.items() if find_spec(name.replace("-", "_"))}


def rate(load: Loader, path: str, device: str, prepare: Callable[[str], None]) -> float:
    """Returns a loader's GB/s, timed until every tensor is usable, and then verifies the bytes."""
    import torch

    prepare(path)
    touch_free_memory(2 * os.path.getsize(path))  # for the tensors and the page cache
    start = time.perf_counter()
    tensors = load(path, device)
    if device != "cpu":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    _verify(tensors, path)
    return os.path.getsize(path) / seconds / 1e9


def _verify(tensors: dict[str, Any], path: str) -> None:
    """Compares each tensor's first and last row, which is enough to catch a reused buffer."""
    import torch
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        names = file.keys()
        for name in names:
            expected = file.get_tensor(name)
            if not all(torch.equal(tensors[name][row].cpu(), expected[row]) for row in (0, -1)):
                raise RuntimeError(f"a loader gave wrong bytes for {name}")
