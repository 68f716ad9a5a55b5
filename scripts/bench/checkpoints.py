"""Loading 2 GB into host memory, from the disk and from the page cache. Needs Linux and fio."""

import json
import subprocess
from collections.abc import Iterator
from functools import partial

from bench._loaders import PEERS, TWO_GB, checkpoint, ours, rate, warm
from bench.harness import Row, alternate, at_least
from support.disk import evict


def _fio(path: str) -> float:
    """Direct and sequential, with as many bytes outstanding as hwcfg has."""
    options = "--rw=read --direct=1 --ioengine=libaio --bs=4M --iodepth=8 --readonly"
    command = ["fio", "--name=read", f"--filename={path}", "--output-format=json", *options.split()]
    done = subprocess.run(command, capture_output=True, check=True)
    return float(json.loads(done.stdout)["jobs"][0]["read"]["bw_bytes"] / 1e9)


def _row(measure: str, mine: float, peers: dict[str, float], target: float) -> Row:
    name = max(peers, key=peers.__getitem__)
    peer = f"{name} {peers[name]:.2f} GB/s"
    return at_least(measure, f"{mine:.2f} GB/s", peer, mine / peers[name], target)


def rows() -> Iterator[Row]:
    with checkpoint(TWO_GB) as path:
        loaders = [partial(rate, load, path, "cpu") for load in (ours, *PEERS.values())]
        mine, *others = alternate(*(partial(load, warm) for load in loaders), rounds=5)
        yield _row("Load 2 GB, page cache warm", mine, dict(zip(PEERS, others, strict=True)), 1)

        cold = [partial(load, evict) for load in loaders]
        disk, mine, *others = alternate(partial(_fio, path), *cold, rounds=3)
        peers = dict(zip(PEERS, others, strict=True))
        yield _row("Load 2 GB, cold", mine, {"safetensors": peers.pop("safetensors")}, 1.7)
        yield _row("The same", mine, peers, 1.3)
        yield _row("The same", mine, {"fio": disk}, 0.9)
