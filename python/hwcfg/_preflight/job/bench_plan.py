"""Decides which ranks take part in the all-reduces of `--bench`, and with which backend."""

from typing import NamedTuple

from hwcfg._preflight.bench import probes
from hwcfg._preflight.job.identity import RankIdentity, group_by_node, identify
from hwcfg._preflight.node.snapshot import Snapshot


class BenchOffer(NamedTuple):
    """What a rank tells rank 0 before the all-reduces.

    Attributes:
        identity: Which rank this is.
        expects_nccl: The rank has usable GPUs and torch on Linux, so a job would use NCCL.
        gpu_id: Identifies the working GPU that the rank would use, or is None if it has none.
    """

    identity: RankIdentity
    expects_nccl: bool
    gpu_id: str | None


class BenchPlan(NamedTuple):
    """Rank 0's answer to the offers.

    Attributes:
        backend: "nccl" or "gloo".
        layout: The ranks of each node that takes part in the all-reduces.
        host_measurers: The rank of each node that measures the node's CPUs and RAM.
    """

    backend: str
    layout: list[list[int]]
    host_measurers: list[int]


def make_offer(snapshot: Snapshot) -> BenchOffer:
    gpus, working = snapshot.gpus, probes.training_gpus(snapshot)
    has_torch = snapshot.report.get("software", {}).get("torch")
    has_nccl = gpus.supports_ranks and snapshot.report["platform"]["os"] == "Linux"
    return BenchOffer(
        identity=identify(snapshot),
        expects_nccl=bool(has_nccl and gpus.usable and has_torch),
        gpu_id=gpus.identities[gpus.own.index(working[0])] if working else None,
    )


def make_plan(offers: dict[int, BenchOffer]) -> BenchPlan:
    nodes = group_by_node(offer.identity for offer in offers.values())
    host_measurers = [ranks[0] for ranks in nodes]
    if not any(offer.expects_nccl for offer in offers.values()):
        return BenchPlan("gloo", nodes, host_measurers)
    # NCCL needs a working GPU for every rank, and refuses two ranks on one GPU.
    layout = [
        ranks
        for ranks in nodes
        if len({offers[rank].gpu_id for rank in ranks} - {None}) == len(ranks)
    ]
    return BenchPlan("nccl", layout, host_measurers)
