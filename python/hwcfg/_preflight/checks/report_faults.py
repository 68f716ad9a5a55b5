"""Runs the checks that need only a report, for `hwcfg report` and `hwcfg compare`."""

from hwcfg._preflight.checks.card_rules import card_faults
from hwcfg._preflight.checks.network import port_faults
from hwcfg._preflight.finding import merge_across_gpus
from hwcfg._preflight.node.report import NodeReport
from hwcfg._preflight.wording import WordedFinding, errors_then_warnings, put_in_words


def faults_in(report: NodeReport) -> list[WordedFinding]:
    """Returns the errors, then the warnings, about the report's GPU cards and RDMA ports."""
    findings = merge_across_gpus([*card_faults(report.cards), *port_faults(report.ports or [])])
    addresses = {card.index: card.pci_bus_id for card in report.cards if card.index is not None}
    return errors_then_warnings(put_in_words(finding, addresses) for finding in findings)
