"""A node's report, in the form in which the preflight compares it with other nodes'."""

from typing import Any, NamedTuple

from hwcfg._base.migrations.reports import upgrade_report
from hwcfg._base.stored import records_from, value_at
from hwcfg._gpu.card_health import CardHealth
from hwcfg._machine.rdma import RdmaPort
from hwcfg._report import health


class NodeReport(NamedTuple):
    """The contents of `hwcfg report --json`, with the `health` section as records.

    Attributes:
        sections: All other sections, as the dicts that `hwcfg.report` produces.
        cards: The health of the GPU cards.
        ports: The RDMA ports, or None if the report has no health data.
    """

    sections: dict[str, Any]
    cards: list[CardHealth]
    ports: list[RdmaPort] | None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "NodeReport":
        """Reads a report saved by any release. Malformed values are treated as unknown."""
        data = upgrade_report(data)
        ports = value_at(data, "health", "rdma_ports")
        return cls(
            sections={name: section for name, section in data.items() if name != "health"},
            cards=records_from(CardHealth, value_at(data, "health", "gpus")),
            ports=records_from(RdmaPort, ports) if isinstance(ports, list) else None,
        )

    def to_json(self) -> dict[str, Any]:
        if self.ports is None:
            return self.sections
        return self.sections | {"health": health.section(self.cards, self.ports)}

    @property
    def probes(self) -> dict[str, Any]:
        """The measurements, by name."""
        probes = self.sections.get("probes")
        return probes if isinstance(probes, dict) else {}
