"""Compares the nodes' RDMA ports. A port that is down or slow on every node is not a fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hwcfg._machine.rdma import RdmaPort, physical_ports
from hwcfg._preflight.checks.network import compute_ports
from hwcfg._preflight.finding import Finding, found


class NodePorts(NamedTuple):
    name: str
    ranks: list[int]
    ports: list[RdmaPort]


def _most_common(counts: list[int]) -> int:
    """Returns the most common count. A tie goes to the higher one."""
    return max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]


def compare_ports(nodes: Sequence[NodePorts]) -> Iterator[Finding]:
    """Finds the nodes that have fewer full-rate ports on the job's network than the others.

    The job's network is taken to be the link layer and rate with the highest total bandwidth.
    """
    active = [[port for port in physical_ports(node.ports) if port.active] for node in nodes]
    capacity = Counter[tuple[int, str]]()
    for port in (port for ports in active for port in ports):
        capacity[port.rate_mbps or 0, port.link_layer or "RDMA"] += port.rate_mbps or 1
    if not capacity:
        return
    full_rate, layer = max(capacity, key=lambda network: (capacity[network], network))
    rates_by_node = [
        [p.rate_mbps or 0 for p in ports if (p.link_layer or "RDMA") == layer] for ports in active
    ]
    full_rate_counts = [sum(rate >= full_rate for rate in rates) for rates in rates_by_node]
    usual, highest = _most_common(full_rate_counts), max(full_rate_counts)
    # A healthy node has at least this many active ports of the link layer, counting slower ones.
    healthy_port_count = min(
        len(rates)
        for rates, count in zip(rates_by_node, full_rate_counts, strict=True)
        if count >= usual
    )

    nodes_by_fault: dict[tuple[str, int, int], list[NodePorts]] = {}
    for node, rates, count in zip(nodes, rates_by_node, full_rate_counts, strict=True):
        # If most nodes have lost ports, the ports that are down show how many a node should have.
        down = sum(not port.active for port in compute_ports(physical_ports(node.ports)))
        expected = max(usual, min(highest, count + down))
        if count < expected:
            are_only_slow = len(rates) >= healthy_port_count + expected - usual
            name = "rdma-rate-low/nodes" if are_only_slow else "rdma-ports-missing"
            nodes_by_fault.setdefault((name, count, expected), []).append(node)
    for (name, count, expected), affected in nodes_by_fault.items():
        names = [node.name for node in affected]
        finding = found(
            name, count=count, usual=expected, link_layer=layer, gbps=full_rate / 1000, nodes=names
        )
        yield finding.on_ranks(rank for node in affected for rank in node.ranks)
