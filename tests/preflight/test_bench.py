"""Tests the all-reduces, the pairing of nodes and the matmul of `check --bench`."""

import itertools
import threading
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hwcfg._base import child
from hwcfg._base.stored import from_json, to_json
from hwcfg._gpu.card_health import CardHealth
from hwcfg._measure.series import measurement
from hwcfg._preflight.bench import collectives, links, matmul
from hwcfg._preflight.bench.collectives import Outcome, Setup, Step
from hwcfg._preflight.job import entry, summary
from hwcfg._preflight.job.bench_plan import BenchPlan
from hwcfg._preflight.wording import severity_of
from support.preflight import ADDRESS, by_id, json_result, rank_of, snapshot

SETUP = Setup(ADDRESS, "prefix", "gloo", "cpu", participants=1, seconds=60)


@pytest.mark.parametrize("count", [*range(1, 14), 2048])
def test_the_number_of_rounds_is_constant_and_every_node_gets_two_partners(count):
    (whole,), *rounds = links.schedule(count)
    assert whole == tuple(range(count)) and len(rounds) == 3 * (count > 2)
    partners = {node: set() for node in whole}
    for pairs in rounds:
        assert len({*itertools.chain(*pairs)}) == 2 * len(pairs)
        for first, second in pairs:
            partners[first].add(second)
            partners[second].add(first)
    assert count < 3 or min(map(len, partners.values())) >= 2


def test_the_members_of_a_group_agree_on_its_size_and_their_positions():
    layout = [[0, 5], [1], [2, 3], [4], [6]]
    for steps in zip(*(links.steps_of(rank, layout) for rank in range(7)), strict=True):
        for _, members in itertools.groupby(sorted(s for s in steps if s.size), lambda s: s.group):
            places = [(step.position, step.size) for step in members]
            assert places == [(position, len(places)) for position in range(len(places))]


def link_findings(rates, pairs=None, silent=(), racks=None):
    """Simulates two-rank nodes with these link rates (0 is dead). `pairs` overrides some groups."""
    layout = [[2 * node, 2 * node + 1] for node in range(len(rates))]
    outcomes = {rank: [] for ranks in layout for rank in ranks}
    for groups in links.schedule(len(rates)):
        for own in outcomes.values():
            own.append(Outcome())
        for group in groups:
            rate = (pairs or {}).get(group, min(rates[node] for node in group))
            for rank in (rank for node in group for rank in layout[node]):
                outcomes[rank][-1] = Outcome(1 / rate) if rate else Outcome(error="timed out")
    outcomes = {rank: own for rank, own in outcomes.items() if rank not in silent}
    trials = links.trials("gloo", layout, outcomes)
    names = [f"node {n}" for n in range(len(rates))]
    findings = links.link_findings("gloo", trials, names, layout, racks or [None] * len(rates))
    return [(severity_of(f), f.id, sorted({rank // 2 for rank in f.ranks})) for f in findings]


@given(st.lists(st.floats(8, 10), min_size=3, max_size=40), st.data())
def test_the_bad_node_is_named_and_not_its_partners(rates, data):
    assert link_findings(rates) == []
    bad = data.draw(st.integers(0, len(rates) - 1))
    for rate, name in ((4, "slow-link"), (1, "slow-link"), (0, "dead-link")):
        assert link_findings([*rates[:bad], rate, *rates[bad + 1 :]]) == [("error", name, [bad])]


@given(st.lists(st.sampled_from([0, 1, 10]), min_size=2, max_size=20))
@example([0, 0, 10, 10, 0, 1, 10])  # Node 2's only partners are the dead 0 and the slow 5.
def test_a_dead_link_never_passes_and_a_healthy_node_is_never_blamed_alone(rates):
    errors = [
        (name, nodes) for severity, name, nodes in link_findings(rates) if severity == "error"
    ]
    assert errors or 0 not in rates
    assert all(rates[nodes[0]] < 10 for _, nodes in errors if len(nodes) == 1)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"rates": [1, 10, 1, 10]}, [("error", "slow-link", [n]) for n in (0, 2)]),
        (
            {"rates": [1, 10, 1, 1, 10]},
            [*(("error", "slow-link", [n]) for n in (0, 3)), ("note", "links-not-compared", [2])],
        ),
        ({"rates": [10] * 4 + [1] * 8}, [("error", "slow-link", [*range(4, 12)])]),
        ({"rates": [10] * 4, "pairs": {(1, 2): 1}}, [("warning", "slow-pair", [1, 2])]),
        ({"rates": [10] * 4, "pairs": {(1, 2): 0}}, [("error", "collective-failed", [1, 2])]),
        ({"rates": [10] * 3, "pairs": {(0, 1, 2): 0}}, [("error", "collective-failed", [0, 1, 2])]),
        ({"rates": [0] * 3}, [("error", "collective-failed", [0, 1, 2])]),
        ({"rates": [10] * 4, "silent": [5]}, [("error", "dead-link", [2])]),
        ({"rates": [10, 1]}, [("note", "links-not-compared", [0, 1])]),
    ],
)
def test_faults_of_several_nodes_or_of_none(case, expected):
    assert link_findings(**case) == expected


def rack_findings(racks, network=50, nvlink=None):
    """Simulates racks in which pairs reach 800, unless `nvlink` gives a node a lower rate."""
    rates = [network] * len(racks) if isinstance(network, int) else network
    within = {
        pair: min((nvlink or {}).get(node, 800) for node in pair)
        for pair in itertools.combinations(range(len(racks)), 2)
        if racks[pair[0]] == racks[pair[1]]
    }
    return link_findings(rates, within, racks=racks)


@given(st.lists(st.sampled_from("abc"), min_size=3, max_size=40))
def test_links_between_racks_are_not_compared_with_nvlink(racks):
    for order in (racks, sorted(racks)):
        assert {severity for severity, _, _ in rack_findings(order)} <= {"note"}


def test_a_slow_link_is_compared_with_links_of_the_same_type():
    racks = "aaaaaabbbbbb"
    assert rack_findings(racks) == []
    assert rack_findings(racks, nvlink={1: 200}) == [("error", "slow-link", [1])]
    assert rack_findings(racks, network=[*[50] * 5, 10, *[50] * 6]) == [("error", "slow-link", [5])]
    assert rack_findings("aaab") == [("note", "links-not-compared", [3])]


@pytest.mark.usefixtures("no_second_sample")
@pytest.mark.parametrize(("last", "found"), [((1, 5), ["slow-link"]), ((1, 6), []), ((2, 5), [])])
def test_a_rack_is_identified_by_its_cluster_and_clique(last, found):
    entries, layout = [], [[0], [1], [2], [3]]
    for rank, (cluster, clique) in enumerate([(1, 5)] * 3 + [last]):
        card = CardHealth(index=0, fabric_cluster=cluster, fabric_clique=clique)
        entries.append(entry.check_rank(snapshot(rank_of(rank, nodes=4), gpus=1, cards=[card])))
    outcomes = {rank: [Outcome(seconds=16 if rank == 3 else 1)] * 4 for rank in range(4)}
    plan = BenchPlan("nccl", layout, host_measurers=[])
    evidence = summary.Evidence(entries=entries, plan=plan, outcomes=outcomes)
    assert [*by_id(json_result(evidence))] == found


def test_a_failed_all_reduce_reports_the_error_of_the_rank_that_caused_it():
    errors = ["connection closed by peer", "out of memory", "connection closed by peer"]
    outcomes = {rank: [Outcome(error=error)] for rank, error in enumerate(errors)}
    (trial,) = links.trials("gloo", [[0, 1, 2]], outcomes)
    assert trial.error == "out of memory"


def test_bus_bandwidth_is_that_of_nccl_tests():
    """Its PERFORMANCE.md defines it as size / time * 2 (n - 1) / n."""
    assert [collectives.bus_gbps(10**9, n, 0.5) for n in (1, 2, 8)] == [0, 2, 3.5]


def test_every_element_of_every_sum_is_verified(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setitem(collectives.MESSAGE_BYTES, "gloo", 4096)

    def with_a_partner(corrupted):
        """The partner's values are one more than this rank's. One call corrupts an element."""
        calls = itertools.count()

        def all_reduce(values):
            values += values + 1
            values[-1] += next(calls) == corrupted

        return collectives.time_all_reduce(all_reduce, SETUP, Step(0, 0, 0, 2))

    assert with_a_partner(None).seconds > 0
    wrong = Outcome(error="the sums were wrong")
    assert [with_a_partner(call) for call in (1, 5, 11)] == [wrong] * 3
    assert collectives.time_all_reduce(lambda _: None, SETUP, Step(0, 0, 0, 2)) == wrong


@pytest.mark.parametrize(
    ("seconds", "partner_votes_to_stop", "repeats"),
    [(0.01, False, 20), (0.125, False, 8), (9, False, 5), (0.01, True, 5)],
)
def test_the_ranks_repeat_until_one_votes_to_stop(
    monkeypatch, seconds, partner_votes_to_stop, repeats
):
    pytest.importorskip("torch")
    monkeypatch.setitem(collectives.MESSAGE_BYTES, "gloo", 4096)
    done = []
    clock = SimpleNamespace(perf_counter=lambda: len(done) * seconds)
    monkeypatch.setattr(collectives, "time", clock)

    def all_reduce(values):
        if len(values) == 1:
            values += partner_votes_to_stop
        else:
            values += values + 1
            done.append(values)

    outcome = collectives.time_all_reduce(all_reduce, SETUP, Step(0, 0, 0, 2))
    assert outcome == Outcome(seconds=pytest.approx(seconds))
    assert len(done) == 1 + repeats  # The first is the warm-up.


def test_an_all_reduce_that_hangs_or_raises_becomes_an_error(monkeypatch):
    unblock, setup, step = threading.Event(), SETUP._replace(seconds=0.1), Step(0, 0, 0, 2)
    monkeypatch.setattr(collectives, "_all_reduce_in_group", lambda *_: unblock.wait())
    assert collectives._run_step(None, setup, step).error == "it did not finish in 0.1 s"
    unblock.set()

    def fail(*_):
        raise TimeoutError("Timed out in gloo.\nA stack trace")

    monkeypatch.setattr(collectives, "_all_reduce_in_group", fail)
    assert collectives._run_step(None, SETUP, step).error == "Timed out in gloo"


def test_a_child_that_dies_fails_its_round_and_another_takes_over(monkeypatch):
    def call(_function, _setup, steps, log, **_options):
        with open(log, "w") as lines:
            lines.write('{"seconds": 1}\n')
        if len(steps) > 1:
            raise child.ChildError("crashed with signal 11")

    monkeypatch.setattr(child, "call", call)
    outcomes = collectives.run(SETUP, [Step(number, 0, 0, 2) for number in range(3)])
    crashed = Outcome(error="the child process crashed with signal 11")
    assert outcomes == [Outcome(seconds=1), crashed, Outcome(seconds=1)]


def test_a_matmul_counts_a_multiplication_and_an_addition_per_term(monkeypatch):
    """The product of two 10 x 10 matrices has 100 elements of 10 terms, so it takes 2,000 FLOPs."""
    pytest.importorskip("torch")
    one_second_per_call = SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(matmul, "time", one_second_per_call)
    assert matmul.sample("cpu", 10)["tflops"] == pytest.approx([2000 / 1e12] * 7, abs=0, rel=1e-9)


def test_the_matmul_is_verified(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(matmul, "_SAMPLE_SECONDS", 0)
    answer = matmul.sample("cpu", 64)
    assert answer["is_correct"] and min(answer["tflops"]) > 0

    def corrupted(left, right, out, mm=torch.mm):
        mm(left, right, out=out)[63, 7] += 1

    monkeypatch.setattr(torch, "mm", corrupted)
    assert not matmul.sample("cpu", 64)["is_correct"]


@pytest.mark.usefixtures("no_second_sample")
def test_a_slow_gpu_and_one_with_a_wrong_result_are_named(monkeypatch):
    rates = [650, 700, 400, 690, 680, 660]
    answers = iter({"tflops": [rate] * 7, "is_correct": rate != 680} for rate in rates)
    monkeypatch.setattr(child, "call_all", lambda calls, timeout: [next(answers) for _ in calls])
    snapshots = [snapshot(rank_of(rank, nodes=3, per_node=2), gpus=2) for rank in range(6)]
    for own in snapshots:
        own.report["probes"] = matmul.measure(own.gpus.own, 60)
    evidence = summary.Evidence(entries=[*map(entry.check_rank, snapshots)])
    found = by_id(json_result(evidence))
    assert {name: (f["severity"], f["ranks"], f["gpus"]) for name, f in found.items()} == {
        "gpu-slow": ("error", [2], [0]),
        "gpu-wrong-result": ("error", [4], [0]),
    }
    assert "node 1" in found["gpu-slow"]["message"]


KNOWN_H100 = {"vendor": "nvidia", "name": "NVIDIA H100 80GB HBM3"}


def findings_for_matmuls(rates, gpu=None, **facts):
    """Checks one node with a rank and a GPU for each rate. An H100's best is 762 TFLOP/s.

    The notes on this comparison are included.
    """
    entries = []
    for rank, rate in enumerate(rates):
        facts = {"gpus": len(rates), "gpu": KNOWN_H100 | (gpu or {})} | facts
        own = snapshot(rank_of(rank, per_node=len(rates)), **facts)
        if not own.gpus.own:
            own = own._replace(gpus=own.gpus._replace(own=[0], identities=["card 0"]))
        probe = measurement(rate, "TFLOP/s", "made up")
        own.report["probes"] = {matmul.probe_name(own.gpus.own[0]): probe}
        entries.append(from_json(entry.RankEntry, to_json(entry.check_rank(own))))
    result = json_result(summary.Evidence(entries=entries))
    return by_id(result) | {note["id"]: note for note in result["notes"] if "best" in note["id"]}


@pytest.mark.usefixtures("no_second_sample")
def test_gpus_that_are_all_equally_slow_get_one_warning():
    assert findings_for_matmuls([390, 385, 400]) == {}
    (finding,) = findings_for_matmuls([370, 360, 400]).values()
    assert (finding["id"], finding["severity"]) == ("gpu-below-best", "warning")
    assert finding["ranks"] == finding["gpus"] == [0, 1]
    assert finding["message"] == (
        "On 2 GPUs (NVIDIA H100 80GB HBM3), a matmul reaches at most 370 TFLOP/s, which is under "
        "half of the 762 that this model is known to reach."
    )


@pytest.mark.usefixtures("no_second_sample")
def test_a_best_in_bfloat16_stands_in_for_one_in_float16():
    gpu = {"name": "NVIDIA GB200", "arch": "sm_100", "total_bytes": 184 << 30}
    assert "half of the 1822" in findings_for_matmuls([900], gpu)["gpu-below-best"]["message"]


MI300X = {"vendor": "amd", "name": None, "device_id": 0x74A1, "arch": "gfx942"}


@pytest.mark.usefixtures("no_second_sample")
@pytest.mark.parametrize(
    "facts",
    [
        {"gpu": {"name": "NVIDIA H100"}},
        {"gpu": {"name": "NVIDIA H100 NVL"}},
        {"gpu": {"name": "Tesla T4", "arch": "sm_75"}},
        {"gpu": {"name": "NVIDIA H100XM-80C", "device_id": 0x2330}},
        {"gpu": {"name": "NVIDIA H100 80GB HBM3 MIG 1c.7g.80gb", "mig": True}},
        {"gpu": MI300X | {"reported_units": 38, "total_bytes": 192 << 30}},
        {"gpu": {"limit_bytes": 40 << 30}},
        {"gpu": {"total_bytes": 40 << 30}},
        {"environment": {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "25"}},
        {"environment": {"CUDA_DEVICE_SM_LIMIT_0": "30"}},
        {"cards": [CardHealth(index=0, processes=1, used_bytes=30 << 20)]},
        {"cards": [CardHealth(index=0, used_bytes=2 << 30)]},
        {"rates": [10, 10], "gpus": 1},
    ],
    ids=[
        *("unknown", "never measured", "T4", "vGPU", "MIG", "partition", "MPS memory", "HAMi"),
        *("MPS units", "HAMi units", "another process", "another container", "two ranks"),
    ],
)
def test_an_unknown_or_shared_gpu_is_not_compared_with_the_best(facts):
    assert "gpu-below-best" in findings_for_matmuls([10])
    findings = findings_for_matmuls(**{"rates": [10]} | facts)
    assert "gpu-below-best" not in findings and "gpu-best-not-compared" in findings


@pytest.mark.usefixtures("no_second_sample")
def test_a_matmul_without_a_result_is_not_compared_with_the_best():
    assert not [name for name in findings_for_matmuls([None]) if "best" in name]


@pytest.mark.usefixtures("no_second_sample")
@pytest.mark.parametrize(("name", "healthy"), [("NVIDIA H100 PCIe", 437), ("NVIDIA H800", 736)])
def test_variants_of_the_h100_are_compared_too(name, healthy):
    """The healthy rates were published for 8192 x 8192 in float16, the second for an H100."""
    assert findings_for_matmuls([healthy], {"name": name}) == {}
    assert [*findings_for_matmuls([healthy / 2], {"name": name})] == ["gpu-below-best"]


@pytest.mark.usefixtures("no_second_sample")
def test_a_straggler_is_not_reported_twice():
    assert [*findings_for_matmuls([700, 200, 690])] == ["gpu-slow"]
