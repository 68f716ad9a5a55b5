"""Pairs the nodes for a few rounds, and names the node whose link is slow or dead."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hwcfg._preflight.bench.collectives import MESSAGE_BYTES, Outcome, Step, bus_gbps
from hwcfg._preflight.finding import Finding, found

PAIR_ROUNDS = 3
_BLOCK_NODES = 4
# A link at half its rate must show. One slow pair is weaker evidence, so it must be slower still.
_SLOW_SHARE, _SLOW_PAIR_SHARE = 0.6, 0.33


class Trial(NamedTuple):
    """One all-reduce over all ranks of some nodes, which go by their positions in the layout."""

    nodes: tuple[int, ...]
    gbps: float | None
    error: str | None


def _round_robin(nodes: Sequence[int], turn: int) -> list[tuple[int, ...]]:
    """One turn of the circle method. With an odd number of nodes, each rests in its own turn."""
    circle = len(nodes) - 1 + len(nodes) % 2
    facing = [
        ((turn + step) % circle, (turn - step) % circle) for step in range(1, circle // 2 + 1)
    ]
    facing += [(turn % circle, circle)] * (circle < len(nodes))
    return [tuple(sorted((nodes[a], nodes[b]))) for a, b in facing]


def schedule(count: int) -> list[list[tuple[int, ...]]]:
    """Each round's groups of nodes: first all together, then disjoint pairs.

    A node meets two or three partners, however large the cluster is. They are its neighbours by
    number, which most likely share its switch, so that every pair should reach the same rate.
    """
    blocks = max(count // _BLOCK_NODES, 1)
    starts = [block * count // blocks for block in range(blocks + 1)]
    rounds = [
        [pair for b in range(blocks) for pair in _round_robin(range(*starts[b : b + 2]), turn)]
        for turn in range(PAIR_ROUNDS if count > 2 else 0)
    ]
    return [[tuple(range(count))], *rounds]


def steps_of(rank: int, layout: list[list[int]]) -> list[Step]:
    """A rank's part in each round. `layout` has the ranks of each node that takes part."""
    own = next(node for node, ranks in enumerate(layout) if rank in ranks)
    steps = []
    for number, groups in enumerate(schedule(len(layout))):
        nodes = next((group for group in groups if own in group), ())
        ranks = [member for node in nodes for member in layout[node]]
        steps.append(
            Step(number, min(nodes, default=0), ranks.index(rank) if nodes else 0, len(ranks))
        )
    return steps


def trials(
    backend: str, layout: list[list[int]], outcomes: Mapping[int, list[Outcome]]
) -> list[Trial]:
    """The all-reduce over all, then each pair's. A group is as fast as its slowest rank."""
    results = []
    for number, groups in enumerate(schedule(len(layout))):
        for nodes in groups:
            ranks = [rank for node in nodes for rank in layout[node]]
            silent: Outcome = {"error": "a rank gave no answer"}
            parts = [outcomes[rank][number] if rank in outcomes else silent for rank in ranks]
            if errors := [part["error"] for part in parts if "error" in part]:
                # The rank at fault has its own error, and all the rest have the same one.
                results.append(Trial(nodes, None, min(errors, key=Counter(errors).__getitem__)))
            else:
                seconds = max(part["seconds"] for part in parts)
                gbps = bus_gbps(MESSAGE_BYTES[backend], len(ranks), seconds)
                results.append(Trial(nodes, gbps, None))
    return results


def judge(
    backend: str, results: list[Trial], names: list[str], layout: list[list[int]]
) -> Iterator[Finding]:
    """A node is named if it does badly with every partner, and a partner does well with another."""
    whole, *pairs = results
    of_node: list[list[Trial]] = [[] for _ in layout]
    for pair in pairs:
        for node in pair.nodes:
            of_node[node].append(pair)
    best = [max((pair.gbps or 0 for pair in own), default=0) for own in of_node]
    usual = statistics.median_high([*filter(None, best)] or [0])
    is_sound = [gbps > _SLOW_SHARE * usual for gbps in best]
    accused = {
        node
        for node, own in enumerate(of_node)
        if not is_sound[node] and any(is_sound[other] for pair in own for other in pair.nodes)
    }

    def of_nodes(finding: Finding, nodes: Sequence[int]) -> Finding:
        return finding._replace(ranks=tuple(sorted(r for node in nodes for r in layout[node])))

    for node in sorted(accused):
        if best[node]:
            finding = found("slow-link", node=names[node], gbps=best[node], usual_gbps=usual)
        else:
            finding = found("dead-link", node=names[node], failure=of_node[node][0].error)
        yield of_nodes(finding, [node])
    if whole.error and all(best[node] for node in accused):
        finding = found(
            "collective-failed", backend=backend, scope="all ranks", failure=whole.error
        )
        yield of_nodes(finding, whole.nodes)
    # If no pair works, the finding about all ranks has said so.
    for pair in pairs if usual or not whole.error else ():
        both = [names[node] for node in pair.nodes]
        share = _SLOW_PAIR_SHARE if any(is_sound[node] for node in pair.nodes) else _SLOW_SHARE
        if accused.intersection(pair.nodes):
            continue
        if pair.gbps is None:
            details = {"backend": backend, "scope": " and ".join(both), "failure": pair.error}
            yield of_nodes(found("collective-failed", **details), pair.nodes)
        elif pair.gbps <= share * usual:
            finding = found("slow-pair", nodes=both, gbps=pair.gbps, usual_gbps=usual)
            yield of_nodes(finding, pair.nodes)
    if len(layout) == 2 and not whole.error:
        yield of_nodes(found("links-not-compared"), whole.nodes)
