"""Times loading 2 GB into host memory, from the disk and from the page cache.

Needs Linux, transformers and fio. Each rate is the best of its rounds, because other users of the
disk or the host can only slow a round down.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from bench import _model_loads
from bench._loaders import PEERS, TWO_GB, checkpoint, ours, rate, warm
from bench.harness import Row, alternate, at_least, at_most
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


def _peak_row(measure: str, loads: dict[str, list[_model_loads.Load]], target: float | None) -> Row:
    """The weights are the model's, in the dtype that it was loaded in."""
    mine, peer = (max(load.peak_bytes for load in loads[name]) for name in _model_loads.LOADERS)
    weights = loads["load_model"][0].weight_bytes
    peer_text = f"from_pretrained {peer / 1e9:.2f} GB"
    row = at_most(measure, f"{mine / 1e9:.2f} GB", peer_text, mine / weights, target or 0)
    return row if target else replace(row, target="", met=None)


def _rate_row(measure: str, loads: dict[str, list[_model_loads.Load]], target: float | None) -> Row:
    mine, peer = (max(load.rate for load in loads[name]) for name in _model_loads.LOADERS)
    row = _vs_best_peer(measure, mine, {"from_pretrained": peer}, target or 0)
    return row if target else replace(row, target="", met=None)


def model_rows() -> Iterator[Row]:
    """Races load_model against from_pretrained, with every weight touched."""
    race = _model_loads.race
    with _model_loads.saved_model(_model_loads.LLAMA) as folder:
        cold = race(folder, evict, ROUNDS)
        yield _rate_row("load_model of 2 GB, cold", cold, 1.7)
        yield _peak_row("Its peak memory, over the weights", cold, 1.1)
        path = f"{folder}/model.safetensors"
        disk = {"fio on huge pages": max(_fio(path, huge_pages=True) for _ in range(ROUNDS))}
        mine = max(load.rate for load in cold["load_model"])
        yield replace(_vs_best_peer("load_model of 2 GB, cold", mine, disk, 0), target="", met=None)
        yield _rate_row("load_model of 2 GB, page cache warm", race(folder, warm, ROUNDS), None)
    with _model_loads.saved_model(_model_loads.LLAMA, "float32") as folder:
        cold = race(folder, evict, 3, dtype="bfloat16")
        yield _rate_row("load_model of 4 GB of float32 as bfloat16, cold", cold, None)
        yield _peak_row("Its peak memory, over the weights", cold, None)
    with _model_loads.saved_model(_model_loads.EXPERTS) as folder:
        cold = race(folder, evict, 3)
        yield _rate_row("load_model of 2 GB of experts to stack, cold", cold, None)
        yield _peak_row("Its peak memory, over the weights", cold, None)


def rows() -> Iterator[Row]:
    yield from model_rows()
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
