"""Tests `hwcfg compare`."""

import copy
import functools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwcfg import _cli
from hwcfg._preflight.comparison.groups import Node, compare
from hwcfg._preflight.node.report import NodeReport
from support import DATA

STORED = json.loads((DATA / "report-v1.json").read_text())
del STORED["sweep"]
for probe in STORED["probes"].values():
    probe.update(flags=[], spread=0.02)
H100 = {"name": "H100", "total_bytes": 85045379072, "driver_version": "580.82.07"}
RAM = "probes.bandwidth_dram"


def report(changes=None):
    """Returns the stored report with eight GPUs. The keys of `changes` are dotted paths."""
    data = copy.deepcopy(STORED) | {"gpus": [H100] * 8}
    for path, value in (changes or {}).items():
        *sections, key = path.split(".")
        functools.reduce(dict.get, sections, data)[key] = value
    return data


def older(data):
    """Converts a report to the format of releases that had no schema_version."""
    kept = ("platform", "cpu", "isa", "memory", "virtualization", "bandwidth_ladder")
    data = {key: data[key] for key in kept}
    data["cpu"] = {k: data["cpu"][k] for k in ("logical_processors", "physical_cores", "cache")}
    del data["isa"]["features"]
    data["memory"]["total_gb"] *= 0.977
    return data


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def compare_files(*reports, page=False):
        for number, data in enumerate(reports):
            contents = data if isinstance(data, bytes) else json.dumps(data).encode()
            (tmp_path / f"{number}.json").write_bytes(contents)
        names = [f"{number}.json" for number in range(len(reports))]
        status, output = (
            _cli.main(["compare", *names, *["--json"] * (not page)]),
            capsys.readouterr(),
        )
        assert output.err == ""
        result = output.out if page else json.loads(output.out)
        assert page or status == int(not result["ok"])
        return result

    return compare_files


def outliers(result):
    return {d["id"]: [v["members"] for v in d["values"][1:]] for d in result["differences"]}


def test_values_that_vary_between_identical_nodes_are_ignored(run):
    moved = {"memory.available_gb": 1.0, "cpu.max_clock_mhz": 1200, "limits.affinity": [8, 9]}
    moved |= {"memory.total_gb": STORED["memory"]["total_gb"] + 0.01}
    moved |= {"gpus": [H100 | {"total_bytes": 85017624576, "free_bytes": 5}] * 8}
    result = run(report(), report(moved), older(report()))
    assert result["ok"] and len(result["groups"]) == 1


@pytest.mark.parametrize(
    ("changes", "name", "shown"),
    [
        ({"gpus": [H100] * 7}, "gpu-count", "7"),
        ({"gpus": []}, "gpu-count", "0"),
        ({"gpus": [H100] * 7 + [H100 | {"name": "A100"}]}, "gpu-model", "1 x A100 + 7 x H100"),
        ({"gpus": [H100 | {"driver_version": "570.1"}] * 8}, "gpu-driver", "570.1"),
        ({"isa.avx2": False, "isa.avx512f": True}, "cpu-features", "lacks avx2; has avx512f"),
        ({"virtualization.vcpu_quota": 1.5}, "cpu-quota", "1.5"),
        ({"limits.memory_limit_bytes": 10**9}, "memory-limit", "1.00 GB"),
        ({"memory.total_gb": 12.5}, "memory", "12.5 GB"),
    ],
)
def test_the_node_that_differs_is_named(run, changes, name, shown):
    result = run(report(changes), report(), report())
    assert outliers(result) == {name: [["0.json"]]}
    assert result["differences"][0]["values"][1]["value"] == shown
    assert result["groups"] == [
        {"members": ["1.json", "2.json"], "differs_in": []},
        {"members": ["0.json"], "differs_in": [name]},
    ]


def test_of_two_machines_the_one_with_fewer_gpus_is_the_outlier(run):
    fewer = report({"gpus": [H100] * 7, "platform.python": "3.99"})
    assert outliers(run(fewer, report())) == {"gpu-count": [["0.json"]], "python": [["0.json"]]}


@pytest.mark.parametrize(
    ("rates", "changes", "slow"),
    [
        ([20, 10], {}, ["1.json"]),
        ([20, 21, 19, 17], {}, []),
        ([20, 30, 14, 25, 11], {}, []),
        ([20, 20, 10], {f"{RAM}.spread": 0.6}, []),
        ([20, 20, 10], {f"{RAM}.flags": ["busy"]}, []),
        ([20, 20, 10], {"platform.cpu_model": "a slower design"}, []),
    ],
    ids=["half", "close", "all scattered", "noisy", "busy", "another cpu"],
)
def test_a_straggler_must_be_slower_than_the_noise_explains(run, rates, changes, slow):
    *others, last = ({f"{RAM}.value": rate} for rate in rates)
    result = run(*map(report, [*others, last | changes]))
    assert [straggler["name"] for straggler in result["stragglers"]] == slow


def test_stragglers_are_found_in_older_reports_and_by_a_single_slow_gpu(run):
    ladders = (older(report({"bandwidth_ladder.dram_class.gbps": rate})) for rate in (20, 9))
    assert [slow["gbps"] for slow in run(*ladders)["stragglers"]] == [9]
    links = [{f"probes.gpu{n}_host_to_device": {"value": 52} for n in range(8)} for _ in range(3)]
    links[1]["probes.gpu5_host_to_device"] = {"value": 13}
    assert run(*map(report, links))["stragglers"] == [
        {"name": "1.json", "probe": "gpu_host_to_device", "gbps": 13, "usual_gbps": 52}
    ]


def test_files_as_windows_saves_them(run):
    text = json.dumps(report(), indent=2).replace("\n", "\r\n")
    assert run(report(), text.encode("utf-8-sig"), text.encode("utf-16"))["ok"]


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        (b"", "not valid JSON"),
        (json.dumps(STORED).encode()[:500], "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[1]", "expected a JSON object"),
        (b'{"name": "x"}', "not a report"),
        ({"schema_version": 99}, "newer hwcfg"),
    ],
    ids=["empty", "cut", "deep", "list", "other", "newer"],
)
def test_a_broken_file_is_named_and_the_rest_are_compared(run, contents, reason):
    result = run(report(), contents, report({"gpus": []}))
    ((file, message),) = [item.values() for item in result["unreadable"]]
    assert file == "1.json" and reason in message
    assert outliers(result) == {"gpu-count": [["2.json"]]}


def test_problems_that_all_share_are_still_findings(run):
    assert not run(*[report({"gpu_problems": ["A GPU is lost."]})] * 2)["ok"]


def test_a_folder(run, capsys):
    run(report(), report())
    assert _cli.main(["compare", "."]) == 0
    assert capsys.readouterr().out == "Compared 2 reports: no differences.\n"


def test_many_reports_fit_a_screen_and_control_characters_are_escaped(run):
    rng = random.Random(0)
    paths = ("platform.cpu_model", "platform.python", "platform.os_release", "platform.os")
    reports = [report({path: f"[red]\x1b{rng.random():.2f}" for path in paths}) for _ in range(150)]
    page = run(*reports, *[report({"gpus": [H100] * 7})] * 50, page=True)
    assert len(page.splitlines()) <= 25 and max(map(len, page.splitlines())) <= 80
    assert "[red]\\x1b" in page and "\x1b" not in page
    assert "7 · 150.json, 151.json and 48 more" in page


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*H100]), inner),
    max_leaves=3,
)
PATHS = [f"{name}.{key}" for name, part in STORED.items() if isinstance(part, dict) for key in part]


@given(st.sampled_from([*STORED, *PATHS, f"{RAM}.flags", f"{RAM}.value"]), VALUES)
def test_any_value_anywhere_is_compared_without_an_error(path, value):
    reports = {"a": report(), "b": report({path: value})}
    nodes = [Node.from_report(name, NodeReport.from_json(data)) for name, data in reports.items()]
    result = compare(nodes).to_json()
    assert sorted(name for group in result["groups"] for name in group["members"]) == ["a", "b"]
    json.dumps(result, allow_nan=False)
