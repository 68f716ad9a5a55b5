"""Groups identical nodes and finds the outliers, in time linear in the number of nodes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hwcfg._base.units import short_list
from hwcfg._preflight.comparison import stragglers
from hwcfg._preflight.comparison.stragglers import Straggler
from hwcfg._preflight.comparison.traits import TRAITS, traits_of
from hwcfg._preflight.node.report import NodeReport

# Sizes within this fraction count as equal. The memory that firmware and drivers reserve varies
# slightly, and reports of early releases understate the RAM by 2.3%.
_SIZE_TOLERANCE = 0.03


class Node(NamedTuple):
    """The values that are compared between nodes."""

    name: str
    traits: dict[str, Any]
    rates: list[stragglers.Rate]

    @classmethod
    def from_report(cls, name: str, report: NodeReport) -> "Node":
        traits = traits_of(report)
        return cls(name, traits, stragglers.reliable_rates(report, traits))


class Variant(NamedTuple):
    """One value of a trait, and the names of the nodes that have it."""

    value: Any
    members: list[str]


class Difference(NamedTuple):
    """The values that one trait has among the nodes. The usual value comes first."""

    trait: str
    variants: list[Variant]

    def describe(self, variant: Variant, max_names: int | None = None) -> str:
        """Formats a value. A set of CPU features is shown by how it differs from the others."""
        usual = self.variants[0].value
        if not isinstance(usual, frozenset):
            return TRAITS[self.trait].format(variant.value)
        if variant is self.variants[0]:
            changes = {"has": usual - usual.intersection(*(v.value for v in self.variants))}
        else:
            changes = {"lacks": usual - variant.value, "has": variant.value - usual}
        parts = (
            f"{verb} {short_list(sorted(names), max_names or len(names))}"
            for verb, names in changes.items()
            if names
        )
        return "; ".join(parts) or "has no more"


class Group(NamedTuple):
    """Identical nodes, and the traits in which they differ from the usual values."""

    members: list[str]
    differs_in: list[str]


class Comparison(NamedTuple):
    """How the nodes differ. The largest group and the slowest straggler come first."""

    groups: list[Group]
    differences: list[Difference]
    stragglers: list[Straggler]

    def to_json(self) -> dict[str, Any]:
        return {
            "groups": [group._asdict() for group in self.groups],
            "differences": [
                {
                    "id": difference.trait,
                    "label": TRAITS[difference.trait].label,
                    "values": [
                        {"value": difference.describe(variant), "members": variant.members}
                        for variant in difference.variants
                    ],
                }
                for difference in self.differences
            ],
            "stragglers": [
                {"name": s.name, "probe": s.probe, "gbps": s.value, "usual_gbps": s.usual}
                for s in self.stragglers
            ],
        }


def _merge_close_sizes(values: Iterable[Any]) -> dict[Any, Any]:
    """Maps each size to the largest size that counts as equal to it."""
    largest, current = {}, float("inf")
    for size in sorted({v for v in values if isinstance(v, int | float)}, reverse=True):
        if size < current * (1 - _SIZE_TOLERANCE):
            current = size
        largest[size] = current
    return largest


def _nodes_by_value(
    nodes: Sequence[Node], trait: str, among: Iterable[int]
) -> list[tuple[Any, list[int]]]:
    """Returns each value of a trait with the positions of the nodes that have it, the usual first.

    A tie goes to the node with the most GPUs and then to the earliest node, so that the same node
    wins every trait's tie.
    """
    values = {position: nodes[position].traits[trait] for position in among}
    merged = _merge_close_sizes(values.values()) if TRAITS[trait].approximate else {}
    by_value: dict[Any, list[int]] = {}
    for position, value in values.items():
        if value is not None:
            by_value.setdefault(merged.get(value, value), []).append(position)

    def sort_key(item: tuple[Any, list[int]]) -> tuple[int, tuple[int, int]]:
        value, positions = item
        weight = value if TRAITS[trait].highest_is_usual else len(positions)
        return -weight, min((-(nodes[n].traits["gpu-count"] or 0), n) for n in positions)

    return sorted(by_value.items(), key=sort_key)


def compare(nodes: Sequence[Node]) -> Comparison:
    all_nodes = range(len(nodes))
    models = _nodes_by_value(nodes, "gpu-model", all_nodes)
    with_usual_model = models[0][1] if models else []
    differences = []
    # For each node, the traits in which it is unusual, and which of the unusual values it has.
    deviations: list[list[tuple[str, int]]] = [[] for _ in nodes]
    for name, trait in TRAITS.items():
        by_value = _nodes_by_value(
            nodes, name, with_usual_model if trait.from_card_health else all_nodes
        )
        if len(by_value) > 1:
            variants = [
                Variant(value, [nodes[n].name for n in members]) for value, members in by_value
            ]
            differences.append(Difference(name, variants))
        for number, (_, positions) in enumerate(by_value[1:]):
            for position in positions:
                deviations[position].append((name, number))

    groups: dict[tuple[tuple[str, int], ...], list[str]] = {}
    for node, own in zip(nodes, deviations, strict=True):
        groups.setdefault(tuple(own), []).append(node.name)
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), len(group[0])))
    return Comparison(
        [Group(names, [trait for trait, _ in own]) for own, names in ordered],
        differences,
        stragglers.find_stragglers((node.name, node.rates) for node in nodes),
    )
