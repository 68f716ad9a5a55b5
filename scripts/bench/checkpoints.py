"""Times loading 2 GB into host memory, from the disk and from the page cache.

Needs Linux and fio. Each figure is the best of its rounds, because other users of the disk or the
host can only slow a round down.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from bench._loaders import PEERS, TWO_GB, checkpoint, ours, rate, warm
from bench.harness import Row, alternate, at_least
from support.disk import evict

ROUNDS = 7


def _fio(path: str, *, huge_pages: bool) -> float:
    """Returns fio's GB/s for sequential direct reads.

    fio reuses its buffers, so unlike a loader it has no new memory to zero. On ordinary pages the
    kernel splits each request into many pieces, which some disks serve far more slowly.
    """
    evict(path)
    options = "--rw=read --direct=1 --ioengine=libaio --bs=4M --iodepth=32 --readonly"
    command = ["fio", "--name=read", f"--filename={path}", "--output-format=json", *options.split()]
    env = {**os.environ, "GLIBC_TUNABLES": f"glibc.malloc.hugetlb={huge_pages:d}"}
    done = subprocess.run(command, capture_output=True, check=True, env=env)
    return float(json.loads(done.stdout)["jobs"][0]["read"]["bw_bytes"] / 1e9)


def _as_one_of_two_ranks(path: str, device: str) -> dict[str, Any]:
    """Loads as the first of a node's ranks does, which fills the page cache for the others."""
    job = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, job):
        return ours(path, device)


def _vs_best_peer(measure: str, mine: float, peers: dict[str, float], target: float) -> Row:
    name = max(peers, key=peers.__getitem__)
    peer = f"{name} {peers[name]:.2f} GB/s"
    return at_least(measure, f"{mine:.2f} GB/s", peer, mine / peers[name], target)


def rows() -> Iterator[Row]:
    best_rates = partial(alternate, rounds=ROUNDS, summary=max)
    with checkpoint(TWO_GB) as path:
        evict(path)  # so that the file's write-back does not slow a round
        loaders = [partial(rate, load, path, "cpu") for load in (ours, *PEERS.values())]
        mine, *others = best_rates(*(partial(load, warm) for load in loaders))
        yield _vs_best_peer(
            "Load 2 GB, page cache warm", mine, dict(zip(PEERS, others, strict=True)), 1
        )

        fio = [partial(_fio, path, huge_pages=huge) for huge in (False, True)]
        loaders.insert(0, partial(rate, _as_one_of_two_ranks, path, "cpu"))
        cold = (partial(load, evict) for load in loaders)
        plain, on_huge_pages, of_two_ranks, mine, *others = best_rates(*fio, *cold)
        peers = dict(zip(PEERS, others, strict=True))
        safetensors = {"safetensors": peers.pop("safetensors")}
        yield _vs_best_peer("Load 2 GB, cold", mine, safetensors, 1.7)
        yield _vs_best_peer("Load 2 GB, cold", mine, peers, 1.3)
        yield _vs_best_peer("Load 2 GB, cold", mine, {"fio": plain}, 0.9)
        yield _vs_best_peer("Load 2 GB, cold", mine, {"fio on huge pages": on_huge_pages}, 0.9)
        shared = _vs_best_peer(
            "Load 2 GB, cold, as one of a node's ranks", of_two_ranks, safetensors, 0
        )
        yield replace(shared, target="", met=None)
