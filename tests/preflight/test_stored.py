"""Tests reading records from JSON, and upgrading the reports of earlier releases."""

import json
from typing import Literal, NamedTuple

import pytest

from hwcfg._base.migrations.reports import upgrade_report
from hwcfg._base.stored import from_json, records_from, to_json
from hwcfg._machine.rdma import RdmaPort


class Message(NamedTuple):
    address: tuple[str, int]
    kind: Literal["a", "b"]
    rates: dict[int, float]
    ports: list[RdmaPort]
    count_or_none: int | None = None


MESSAGE = Message(("host", 80), "a", {3: 1.5}, [RdmaPort(adapter="mlx5_0", can_open=False)], 7)


def test_a_record_survives_a_round_trip_through_json_text():
    assert from_json(Message, json.loads(json.dumps(to_json(MESSAGE)))) == MESSAGE


@pytest.mark.parametrize(
    ("value", "expected"),
    [(16.0, 16), (1.5, None), (True, None), ("7", None), (-1, None), (2**63, None), ([], None)],
)
def test_an_invalid_optional_field_becomes_none(value, expected):
    read = from_json(Message, to_json(MESSAGE) | {"count_or_none": value, "newer_field": 1})
    assert repr(read) == repr(MESSAGE._replace(count_or_none=expected))


@pytest.mark.parametrize(
    "data",
    [
        None,
        {},
        *(
            to_json(MESSAGE) | change
            for change in (
                {"address": ["host"]},
                {"kind": "c"},
                {"rates": {"x": 1}},
                {"rates": {"1": "fast"}},
                {"ports": [1]},
            )
        ),
    ],
)
def test_a_missing_or_invalid_required_field_is_a_value_error(data):
    with pytest.raises(ValueError):
        from_json(Message, data)


def test_a_saved_list_skips_what_is_not_an_object():
    assert records_from(RdmaPort, [None, {"port": 1}, 5]) == [RdmaPort(port=1)]
    assert records_from(RdmaPort, {"port": 1}) == []


def test_only_a_report_without_the_ram_probe_takes_it_from_the_bandwidth_ladder():
    older = {"bandwidth_ladder": {"dram_class": {"gbps": 9}}}
    assert upgrade_report(older)["probes"] == {"bandwidth_dram": {"value": 9}}
    assert "probes" not in older
    current = older | {"probes": {"bandwidth_dram": {"value": 20, "flags": ["busy"]}}}
    assert upgrade_report(current) == current
