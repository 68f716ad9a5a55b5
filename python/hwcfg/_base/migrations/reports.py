"""Upgrades a report that an earlier release saved with `--json`."""

from typing import Any

from hwcfg._base.stored import value_at


def upgrade_report(report: dict[str, Any]) -> dict[str, Any]:
    """Returns the report in the current format, and leaves the argument unchanged.

    Reports from before the `probes` section have the RAM bandwidth only in `bandwidth_ladder`.
    """
    ram_gbps = value_at(report, "bandwidth_ladder", "dram_class", "gbps")
    if ram_gbps is None:
        return report
    probes = report["probes"] if isinstance(report.get("probes"), dict) else {}
    return report | {"probes": {"bandwidth_dram": {"value": ram_gbps}} | probes}
