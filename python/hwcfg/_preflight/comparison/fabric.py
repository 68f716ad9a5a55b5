"""Compares the nodes' RDMA ports. A port that is down or slow on all of them is no fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hwcfg._machine.rdma import RdmaPort, physical
from hwcfg._preflight.checks.network import compute_ports
from hwcfg._preflight.finding import Finding, found


class NodePorts(NamedTuple):
    name: str
    ranks: list[int]
    ports: list[RdmaPort]


def _usual(counts: list[int]) -> int:
    """The commonest, and of two that are as common the higher."""
    return max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]


def compare(nodes: Sequence[NodePorts]) -> Iterator[Finding]:
    """Judges the link layer and rate that carry the most, which are the job's network."""
    active = [[port for port in physical(node.ports) if port.active] for node in nodes]
    capacity = Counter[tuple[int, str]]()
    for port in (port for ports in active for port in ports):
        capacity[port.rate_mbps or 0, port.link_layer or "RDMA"] += port.rate_mbps or 1
    if not capacity:
        return
    rate, layer = max(capacity, key=lambda kind: (capacity[kind], kind))
    rates = [
        [p.rate_mbps or 0 for p in ports if (p.link_layer or "RDMA") == layer] for ports in active
    ]
    at_full_rate = [sum(each >= rate for each in own) for own in rates]
    usual, most = _usual(at_full_rate), max(at_full_rate)
    all_of_a_sound_node = min(
        len(own) for own, n in zip(rates, at_full_rate, strict=True) if n >= usual
    )

    short: dict[tuple[str, int, int], list[NodePorts]] = {}
    for node, own, count in zip(nodes, rates, at_full_rate, strict=True):
        # Where most nodes have lost ports, the ports that are down show what each should have.
        down = sum(not port.active for port in compute_ports(physical(node.ports)))
        expected = max(usual, min(most, count + down))
        if count < expected:
            only_slow = len(own) >= all_of_a_sound_node + expected - usual
            name = "rdma-rate-low/nodes" if only_slow else "rdma-ports-missing"
            short.setdefault((name, count, expected), []).append(node)
    for (name, count, expected), odd in short.items():
        names = [node.name for node in odd]
        finding = found(
            name, count=count, usual=expected, link_layer=layer, gbps=rate / 1000, nodes=names
        )
        yield finding._replace(ranks=tuple(sorted(rank for node in odd for rank in node.ranks)))
