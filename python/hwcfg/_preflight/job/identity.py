"""Identifies a rank, and works out which ranks run on the same node."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from hwcfg._preflight.node.snapshot import Snapshot


class RankIdentity(NamedTuple):
    """Where a rank runs. `local_rank` and `node` are None if the launcher does not set them."""

    rank: int
    local_rank: int | None
    node: int | None
    host: str


def identify(snapshot: Snapshot) -> RankIdentity:
    rank = snapshot.rank
    return RankIdentity(rank.rank or 0, rank.local_rank, rank.node, snapshot.host_name)


def group_by_node(identities: Iterable[RankIdentity]) -> list[list[int]]:
    """Returns the ranks of each node, in order of rank.

    If the launcher does not number the nodes, the host name identifies them. Containers can share a
    host name, so a local rank that occurs again on the same host belongs to another node.
    """
    nodes: dict[Hashable, list[int]] = {}
    times_seen = Counter[Hashable]()
    for rank, local_rank, node, host in sorted(identities, key=lambda identity: identity.rank):
        container = 0
        if node is None and local_rank is not None:
            container = times_seen[host, local_rank]
            times_seen[host, local_rank] += 1
        nodes.setdefault((node, host, container), []).append(rank)
    return list(nodes.values())
