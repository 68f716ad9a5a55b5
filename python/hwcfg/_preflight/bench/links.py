"""Schedules all-reduces between pairs of nodes, and finds the nodes with a slow or dead link.

A `layout` lists the ranks of each node that takes part. A node is identified by its position in it.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hwcfg._preflight.bench.collectives import MESSAGE_BYTES, Outcome, Step, bus_gbps
from hwcfg._preflight.finding import Finding, found

PAIR_ROUNDS = 3
_BLOCK_NODES = 4
# A node is slow at this fraction of the usual bandwidth, which catches a link at half its rate.
_SLOW_NODE_FRACTION = 0.6
# A single slow pair is weaker evidence, so it must be slower still.
_SLOW_PAIR_FRACTION = 0.33


class Trial(NamedTuple):
    """The bus bandwidth, or the error, of one all-reduce over all ranks of some nodes."""

    nodes: tuple[int, ...]
    gbps: float | None
    error: str | None


def _round_robin(nodes: Sequence[int], turn: int) -> list[tuple[int, ...]]:
    """Returns the pairs for one turn of a round-robin tournament, by the circle method.

    With an odd number of nodes, a different node is idle in each turn.
    """
    circle = len(nodes) - 1 + len(nodes) % 2
    facing = [
        ((turn + step) % circle, (turn - step) % circle) for step in range(1, circle // 2 + 1)
    ]
    if circle < len(nodes):
        facing.append((turn % circle, circle))
    return [tuple(sorted((nodes[a], nodes[b]))) for a, b in facing]


def schedule(count: int) -> list[list[tuple[int, ...]]]:
    """Returns each round's groups of nodes: first all nodes together, then disjoint pairs.

    A node gets two or three partners, however large the cluster is. They have adjacent numbers and
    so most likely share a switch, which means that every pair should reach the same bandwidth.
    """
    blocks = max(count // _BLOCK_NODES, 1)
    starts = [block * count // blocks for block in range(blocks + 1)]
    rounds = [
        [pair for b in range(blocks) for pair in _round_robin(range(*starts[b : b + 2]), turn)]
        for turn in range(PAIR_ROUNDS if count > 2 else 0)
    ]
    return [[tuple(range(count))], *rounds]


def steps_of(rank: int, layout: list[list[int]]) -> list[Step]:
    """Returns what a rank does in each round."""
    own_node = next(node for node, ranks in enumerate(layout) if rank in ranks)
    steps = []
    for number, groups in enumerate(schedule(len(layout))):
        nodes = next((group for group in groups if own_node in group), ())
        ranks = [member for node in nodes for member in layout[node]]
        steps.append(
            Step(number, min(nodes, default=0), ranks.index(rank) if nodes else 0, len(ranks))
        )
    return steps


def trials(
    backend: str, layout: list[list[int]], outcomes: Mapping[int, list[Outcome]]
) -> list[Trial]:
    """Returns the trial of all nodes, then those of the pairs. Each has its slowest rank's time."""
    no_answer = Outcome(error="a rank gave no answer")
    results = []
    for number, groups in enumerate(schedule(len(layout))):
        for nodes in groups:
            ranks = [rank for node in nodes for rank in layout[node]]
            parts = [outcomes[rank][number] if rank in outcomes else no_answer for rank in ranks]
            if errors := [part.error for part in parts if part.error]:
                # Report the rarest error: it is the faulty rank's, as all other ranks get the same.
                results.append(Trial(nodes, None, min(errors, key=Counter(errors).__getitem__)))
            else:
                seconds = max(part.seconds or 0 for part in parts)
                gbps = bus_gbps(MESSAGE_BYTES[backend], len(ranks), seconds)
                results.append(Trial(nodes, gbps, None))
    return results


class _Diagnosis(NamedTuple):
    """What the trials of the pairs show about the nodes.

    The three sets contain only nodes that were slow, or failed, with every partner.

    Attributes:
        best_gbps: Each node's best bandwidth with any partner, or 0 if all its trials failed.
        usual_gbps: The best bandwidth of a healthy node.
        faulty: Nodes with a partner that did well with another node.
        untested: Nodes that were paired, or completed a trial, only with faulty partners.
        slow_group: Nodes that were slow with each other and had no healthy partner, so the trials
            cannot show which of them is at fault.
    """

    best_gbps: list[float]
    usual_gbps: float
    faulty: set[int]
    untested: set[int]
    slow_group: set[int]


def _diagnose(pairs: list[Trial], node_count: int) -> _Diagnosis:
    best, partners = [0.0] * node_count, [set[int]() for _ in range(node_count)]
    for pair in pairs:
        for node, partner in (pair.nodes, pair.nodes[::-1]):
            best[node] = max(best[node], pair.gbps or 0)
            partners[node].add(partner)
    # The upper quartile is still a healthy node's bandwidth when most nodes are slow.
    working = sorted(filter(None, best)) or [0]
    usual = working[3 * len(working) // 4]
    threshold = _SLOW_NODE_FRACTION * usual
    slow = {node for node in range(node_count) if partners[node] and best[node] <= threshold}
    faulty = {node for node in slow if not partners[node] <= slow}
    # A trial with a faulty partner says nothing about a node's own link.
    informative = (pair for pair in pairs if pair.gbps and faulty.isdisjoint(pair.nodes))
    slow_group = slow & {node for pair in informative for node in pair.nodes}
    remaining = slow - faulty - slow_group
    untested = {node for node in remaining if best[node] or partners[node] <= faulty}
    return _Diagnosis(best, usual, faulty, untested, slow_group)


def _split_by_link_type(pairs: list[Trial], domains: Sequence[Hashable]) -> list[list[Trial]]:
    """Separates pairs within an NVLink domain, such as a GB200 rack, from the far slower rest."""
    by_type: dict[bool, list[Trial]] = {}
    for pair in pairs:
        first, second = (domains[node] for node in pair.nodes)
        by_type.setdefault(first is not None and first == second, []).append(pair)
    return list(by_type.values())


def link_findings(
    backend: str,
    results: list[Trial],
    names: list[str],
    layout: list[list[int]],
    domains: Sequence[Hashable],
) -> Iterator[Finding]:
    """Blames a node if it does badly with every partner, and one of them does well with another.

    Args:
        backend: "nccl" or "gloo".
        results: The value of `trials`.
        names: Each node's name.
        layout: Each node's ranks.
        domains: Each node's NVLink domain, or None if its NVLinks reach no other node.
    """
    whole_job, *all_pairs = results
    link_types = [
        (pairs, _diagnose(pairs, len(layout))) for pairs in _split_by_link_type(all_pairs, domains)
    ]

    def on_nodes(nodes: Collection[int], name: str, **details: object) -> Finding:
        finding = found(name, nodes=[names[node] for node in sorted(nodes)], **details)
        return finding.on_ranks(rank for node in nodes for rank in layout[node])

    def node_findings(pairs: list[Trial], diagnosis: _Diagnosis) -> Iterator[Finding]:
        best, usual, faulty, _, slow_group = diagnosis
        first_errors = {node: pair.error for pair in reversed(pairs) for node in pair.nodes}
        for node in sorted(faulty):
            if best[node]:
                yield on_nodes([node], "slow-link", gbps=best[node], usual_gbps=usual)
            else:
                yield on_nodes([node], "dead-link", failure=first_errors[node])
        if slow_group:
            gbps = max(best[node] for node in slow_group)
            yield on_nodes(slow_group, "slow-link/group", gbps=gbps, usual_gbps=usual)

    def pair_findings(pairs: list[Trial], diagnosis: _Diagnosis) -> Iterator[Finding]:
        _, usual, faulty, untested, slow_group = diagnosis
        for pair in pairs:
            if not faulty.isdisjoint(pair.nodes):
                continue
            if pair.gbps is None:
                yield on_nodes(pair.nodes, "collective-failed/pair", failure=pair.error)
            elif pair.gbps <= _SLOW_PAIR_FRACTION * usual and slow_group.isdisjoint(pair.nodes):
                yield on_nodes(pair.nodes, "slow-pair", gbps=pair.gbps, usual_gbps=usual)
        if untested:
            yield on_nodes(untested, "links-not-compared/partners")
        # If a node is in every pair of this link type, there is no pair to compare it with.
        if in_every_pair := set(pairs[0].nodes).intersection(*(pair.nodes for pair in pairs)):
            yield on_nodes(in_every_pair, "links-not-compared/domain")

    for pairs, diagnosis in link_types:
        yield from node_findings(pairs, diagnosis)
    has_dead_node = any(
        not diagnosis.best_gbps[node] for _, diagnosis in link_types for node in diagnosis.faulty
    )
    if whole_job.error and not has_dead_node:
        yield on_nodes(
            whole_job.nodes, "collective-failed", backend=backend, failure=whole_job.error
        )
    # If every trial failed, the finding about the whole job already covers the pairs.
    if not whole_job.error or any(pair.gbps for pair in all_pairs):
        for pairs, diagnosis in link_types:
            yield from pair_findings(pairs, diagnosis)
    if len(layout) == 2 and not whole_job.error:
        yield on_nodes(whole_job.nodes, "links-not-compared")
