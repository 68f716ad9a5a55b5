"""Builds snapshots for tests, and runs the ranks of a job on threads with an in-memory store."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from hwcfg._cli.render.preflight import show_check
from hwcfg._machine.host import CpuLocation
from hwcfg._machine.launcher import Rank
from hwcfg._preflight.job import protocol, summary
from hwcfg._preflight.job.exchange import Exchange
from hwcfg._preflight.node.records import GpuInventory
from hwcfg._preflight.node.snapshot import HealthSample, Snapshot
from hwcfg._preflight.node.surroundings import Surroundings
from hwcfg._preflight.store import ExchangeError
from support import DATA

_STORED = json.loads((DATA / "report-v1.json").read_text())
ADDRESS = ("127.0.0.1", 29500)
_SECTIONS = ("platform", "cpu", "isa", "memory", "virtualization", "limits")


def rank_of(number=0, *, nodes=1, per_node=1):
    if nodes == per_node == 1:
        return Rank(launcher=None, rank=0, local_rank=0, world_size=1, local_world_size=1, node=0)
    return Rank(
        launcher="torchrun",
        rank=number,
        local_rank=number % per_node,
        world_size=nodes * per_node,
        local_world_size=per_node,
        node=number // per_node,
    )


def snapshot(rank=None, *, gpus=0, gpu=None, cards=(), ports=(), environment=None, **changes):
    """Returns a healthy node with 64 CPUs and `gpus` H100s. `gpu` overrides each H100's fields."""
    rank = rank or rank_of()
    visible = [
        {"index": n, "name": "H100", "arch": "sm_90", "pci_bus_id": f"0000:{n:02x}:00.0"}
        | {"total_bytes": 80 << 30, "limit_bytes": None, "driver_version": "580", "numa_node": 1}
        | (gpu or {})
        for n in range(gpus)
    ]
    report = {key: dict(_STORED[key]) for key in _SECTIONS} | {"gpus": visible}
    report["cpu"]["logical_processors"] = 64
    report["limits"]["shm_bytes"] = changes.pop("shm_bytes", 8 << 30)
    report["software"] = {"torch": "2.13.0"} | changes.pop("software", {})
    own = [*range(gpus)][rank.local_rank :: rank.local_world_size]
    sample = HealthSample(cards=list(cards), ports=list(ports), taken_at=0.0)
    limits = {name: changes.pop(name) for name in Surroundings._fields if name in changes}
    return Snapshot(
        rank=rank,
        host_name=f"host{rank.node}",
        expect_gpus=0,
        report=report,
        gpus=GpuInventory(
            usable=range(gpus),
            own=own,
            identities=[f"card {index}" for index in own],
            driver_works=True,
            supports_ranks=True,
        ),
        first=sample,
        latest=sample,
        cuda_tests=dict.fromkeys(own),
        inspection_error=None,
        surroundings=Surroundings(environment=environment or {}, **limits),
        placement=[CpuLocation(cpu=cpu, node=cpu // 32) for cpu in range(64)],
        cpu_share=64 // rank.local_world_size,
        memory_bytes=64 << 30,
    )._replace(**changes)


def by_id(result):
    """Returns the findings of a JSON result by id, and asserts that no id occurs twice."""
    findings = {finding["id"]: finding for finding in result["findings"]}
    assert len(findings) == len(result["findings"]), result["findings"]
    return findings


class MemoryStore:
    """Implements the part of torch.distributed.Store that the exchange uses."""

    def __init__(self):
        self.values, self._lock = {}, threading.Lock()

    def set(self, key, value):
        self.values[key] = value.encode()

    def get(self, key):
        return self.values[key]

    def add(self, key, amount):
        with self._lock:
            total = int(self.values.get(key, 0)) + amount
            self.set(key, str(total))
        return total

    def check(self, keys):
        return all(key in self.values for key in keys)

    def delete_key(self, key):
        return self.values.pop(key, None) is not None


def printed_json(result):
    """Returns what a reader of `--json` would parse."""
    return json.loads(json.dumps(result.to_json()))


def json_result(evidence):
    return printed_json(summary.summarize(evidence, strict=False))


def run_rank(own, open_store, *, seconds=60, bench=False, exchange=None, show_page=False):
    """Runs one rank's check. Returns its status or ExchangeError, and rank 0's JSON result."""
    results = []

    def conclude(evidence):
        result = summary.summarize(evidence, strict=False)
        if show_page:
            show_check(result)
        results.append(printed_json(result))
        return int(not result.ok)

    exchange = exchange or Exchange(own.rank.rank, own.rank.world_size, seconds)
    try:
        status = protocol.check_together(
            own, exchange, ADDRESS, lambda _: open_store, conclude, bench=bench
        )
    except ExchangeError as error:
        status = error
    return status, next(iter(results), None)


def run_job(snapshots, store=None, **options):
    """Runs each rank on a thread. Returns rank 0's JSON result and every rank's status."""
    store = store or MemoryStore()
    with ThreadPoolExecutor(len(snapshots)) as threads:
        ends = list(threads.map(lambda s: run_rank(s, lambda: store, **options), snapshots))
    assert all(result is None for _, result in ends[1:])
    return ends[0][1], [status for status, _ in ends]
