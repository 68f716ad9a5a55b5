"""Turns a finding into text, using the templates in catalogue.py."""

import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hwcfg._base.units import binary_size, capitalized, counted, cpu_list, figure, short_list
from hwcfg._preflight.catalogue import CATALOGUE, Severity, Template
from hwcfg._preflight.finding import Finding


class WordedFinding(NamedTuple):
    """A finding as the user sees it."""

    id: str
    severity: Severity
    message: str
    remedy: str
    gpus: Sequence[int]
    ranks: Sequence[int]

    def to_json(self) -> dict[str, Any]:
        """A finding that belongs to one rank's entry or to one report has no `ranks` key."""
        data = self._asdict()
        if not self.ranks:
            del data["ranks"]
        return data


def format_ranks(ranks: Sequence[int], max_ranges: int = 6) -> str:
    """Returns text such as "rank 3" or "ranks 0-7, 16"."""
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {short_list(cpu_list(ranks).split(','), max_ranges)}"


def format_rate(value: float) -> str:
    """Keeps two significant digits below 1, because a slow link reaches far less than 1 GB/s."""
    return figure(value) if value >= 1 else f"{value:.2g}"


def _format_gpus(gpus: tuple[int, ...], pci_addresses: Mapping[int, str | None]) -> str:
    if len(gpus) != 1:
        return f"GPUs {cpu_list(gpus)}"
    address = pci_addresses.get(gpus[0])
    return f"GPU {gpus[0]} ({address})" if address else f"GPU {gpus[0]}"


class _TemplateFormatter(string.Formatter):
    """Adds the format specs that the catalogue uses, such as "{usable:count GPU}"."""

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec.split(" ", 1):
            case ["count", noun]:
                return counted(value, noun)
            case ["size"]:
                return binary_size(value)
            case ["rate"]:
                return format_rate(value)
            case ["ranges"]:
                return cpu_list(value)
            case ["list"]:
                return short_list(value, 6) or "none"
            case ["first", shown]:
                return short_list(value, int(shown))
            case ["sentence"]:
                return f"{capitalized(value)}."
        return format(value, format_spec)


def fill_in(template: str, values: Mapping[str, Any]) -> str:
    return _TemplateFormatter().format(template, **values)


def _template_for(finding: Finding) -> Template:
    if finding.id.startswith("odd-"):
        return CATALOGUE["odd"]
    return CATALOGUE[f"{finding.id}/{finding.variant}" if finding.variant else finding.id]


def severity_of(finding: Finding) -> Severity:
    severity = _template_for(finding).severity
    return "warning" if finding.downgraded and severity == "error" else severity


def put_in_words(finding: Finding, pci_addresses: Mapping[int, str | None] = {}) -> WordedFinding:
    """Fills in the finding's template. `pci_addresses` maps a GPU's index to its PCI address."""
    template = _template_for(finding)
    values = {
        "gpus": _format_gpus(finding.gpus, pci_addresses),
        "ranks": format_ranks(finding.ranks),
        **finding.details,
    }
    return WordedFinding(
        id=finding.id,
        severity=severity_of(finding),
        message=fill_in(template.message, values),
        remedy=fill_in(template.remedy, values),
        gpus=list(finding.gpus),
        ranks=list(finding.ranks),
    )


def errors_then_warnings(findings: Iterable[WordedFinding]) -> list[WordedFinding]:
    """Drops the notes and moves the errors to the front, keeping the order otherwise."""
    without_notes = (finding for finding in findings if finding.severity != "note")
    return sorted(without_notes, key=lambda finding: finding.severity != "error")
