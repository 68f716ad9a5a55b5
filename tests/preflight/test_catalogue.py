"""The manual lists every finding and every health field."""

import re

from hwcfg._gpu.card_health import CardHealth
from hwcfg._machine.rdma import RdmaPort
from hwcfg._preflight.catalogue import CATALOGUE
from support import REPOSITORY


def page(name):
    return (REPOSITORY / "docs" / name).read_text(encoding="utf-8")


def test_every_finding_is_listed_with_its_severity_and_a_remedy():
    row = r"^\| `([a-z-]+?)(?:-TRAIT)?` \| (error|warning|note) \| .+ \| .+ \|$"
    listed = dict(re.findall(row, page("cli.md"), re.MULTILINE))
    # The first template of each id has its usual severity.
    assert listed == {
        name.partition("/")[0]: CATALOGUE[name].severity for name in reversed(CATALOGUE)
    }


def test_every_health_field_is_listed():
    named = set(re.findall(r"`(\w+)`", page("check.md")))
    assert {*CardHealth._fields, *RdmaPort._fields} - named == set()
