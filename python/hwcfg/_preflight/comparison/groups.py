"""Groups like nodes and names the odd ones out, in time that grows with their number."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hwcfg._base.units import some_of
from hwcfg._preflight.comparison import stragglers
from hwcfg._preflight.comparison.stragglers import Straggler
from hwcfg._preflight.comparison.traits import TRAITS, traits_of

# Firmware and drivers reserve a little more or less, and older reports gave 2.3% too little.
_SIZE_TOLERANCE = 0.03


class Node(NamedTuple):
    name: str
    traits: dict[str, Any]
    rates: list[stragglers.Rate]

    @classmethod
    def of(cls, name: str, report: dict[str, Any]) -> "Node":
        traits = traits_of(report)
        return cls(name, traits, stragglers.rates_of(report, traits))


class Variant(NamedTuple):
    value: Any
    members: list[str]


class Difference(NamedTuple):
    """The values that one trait has among the nodes, the norm first."""

    trait: str
    variants: list[Variant]

    def describe(self, variant: Variant, most: int | None = None) -> str:
        """Sets of features are told by how they differ, with up to `most` names in a list."""
        usual = self.variants[0].value
        if not isinstance(usual, frozenset):
            return TRAITS[self.trait].show(variant.value)
        if variant is self.variants[0]:
            changes = {"has": usual - usual.intersection(*(v.value for v in self.variants))}
        else:
            changes = {"lacks": usual - variant.value, "has": variant.value - usual}
        parts = (
            f"{verb} {some_of(sorted(names), most or len(names))}"
            for verb, names in changes.items()
            if names
        )
        return "; ".join(parts) or "has no more"


class Group(NamedTuple):
    members: list[str]
    differs_in: list[str]


class Comparison(NamedTuple):
    """`groups` of like nodes come the largest first, and `stragglers` the slowest first."""

    groups: list[Group]
    differences: list[Difference]
    stragglers: list[Straggler]

    def to_dict(self) -> dict[str, Any]:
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


def _merged(values: Iterable[Any]) -> dict[Any, Any]:
    """Maps each size to the largest that is about the same."""
    largest, leader = {}, float("inf")
    for size in sorted({v for v in values if isinstance(v, int | float)}, reverse=True):
        largest[size] = leader = leader if size >= leader * (1 - _SIZE_TOLERANCE) else size
    return largest


def _holders(
    nodes: Sequence[Node], trait: str, among: Iterable[int]
) -> list[tuple[Any, list[int]]]:
    """Each value with the positions of the nodes that have it, the norm first.

    A tie goes to the node with the most GPUs and then to the first, so one node sets the norm.
    """
    values = {position: nodes[position].traits[trait] for position in among}
    same = _merged(values.values()) if TRAITS[trait].approximate else {}
    holders: dict[Any, list[int]] = {}
    for position, value in values.items():
        if value is not None:
            holders.setdefault(same.get(value, value), []).append(position)

    def standing(holder: tuple[Any, list[int]]) -> tuple[int, tuple[int, int]]:
        value, positions = holder
        weight = value if TRAITS[trait].most_is_norm else len(positions)
        return -weight, min((-(nodes[n].traits["gpu-count"] or 0), n) for n in positions)

    return sorted(holders.items(), key=standing)


def compare(nodes: Sequence[Node]) -> Comparison:
    everyone = range(len(nodes))
    models = _holders(nodes, "gpu-model", everyone)
    with_usual_model = models[0][1] if models else []
    differences = []
    oddities: list[list[tuple[str, int]]] = [[] for _ in nodes]
    for name, trait in TRAITS.items():
        holders = _holders(nodes, name, with_usual_model if trait.of_cards else everyone)
        if len(holders) > 1:
            variants = [Variant(value, [nodes[n].name for n in held]) for value, held in holders]
            differences.append(Difference(name, variants))
        for number, (_, positions) in enumerate(holders[1:]):
            for position in positions:
                oddities[position].append((name, number))

    groups: dict[tuple[tuple[str, int], ...], list[str]] = {}
    for node, odd in zip(nodes, oddities, strict=True):
        groups.setdefault(tuple(odd), []).append(node.name)
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), len(group[0])))
    return Comparison(
        [Group(names, [trait for trait, _ in odd]) for odd, names in ordered],
        differences,
        stragglers.find((node.name, node.rates) for node in nodes),
    )
