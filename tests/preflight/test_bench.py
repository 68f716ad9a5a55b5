"""The all-reduces, the pairing of nodes and the matrix product."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwcfg._base import child
from hwcfg._gpu.card_health import CardHealth
from hwcfg._preflight.bench import collectives, links, matmul
from hwcfg._preflight.bench.collectives import Outcome, Setup, Step
from hwcfg._preflight.job import entry, summary
from hwcfg._preflight.job.bench_plan import BenchPlan
from hwcfg._preflight.wording import severity_of
from support.preflight import ADDRESS, by_id, json_result, rank_of, snapshot

SETUP = Setup(ADDRESS, "prefix", "gloo", "cpu", participants=1, seconds=60)


@pytest.mark.parametrize("count", [*range(1, 14), 2048])
def test_the_rounds_do_not_grow_and_every_node_meets_two_partners(count):
    (whole,), *rounds = links.schedule(count)
    assert whole == tuple(range(count)) and len(rounds) == 3 * (count > 2)
    partners = {node: set() for node in whole}
    for pairs in rounds:
        assert len({*itertools.chain(*pairs)}) == 2 * len(pairs)
        for first, second in pairs:
            partners[first].add(second)
            partners[second].add(first)
    assert count < 3 or min(map(len, partners.values())) >= 2


def test_the_members_of_a_group_agree_on_it():
    layout = [[0, 5], [1], [2, 3], [4], [6]]
    for steps in zip(*(links.steps_of(rank, layout) for rank in range(7)), strict=True):
        for _, members in itertools.groupby(sorted(s for s in steps if s.size), lambda s: s.group):
            places = [(step.position, step.size) for step in members]
            assert places == [(position, len(places)) for position in range(len(places))]


def judged(rates, pairs=None, silent=(), racks=None):
    """Nodes of two ranks whose links have these rates, 0 if dead. `pairs` overrules some groups."""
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
    assert judged(rates) == []
    bad = data.draw(st.integers(0, len(rates) - 1))
    for rate, name in ((4, "slow-link"), (1, "slow-link"), (0, "dead-link")):
        assert judged([*rates[:bad], rate, *rates[bad + 1 :]]) == [("error", name, [bad])]


@given(st.lists(st.sampled_from([0, 1, 10]), min_size=2, max_size=20))
def test_a_dead_link_never_passes_and_a_sound_node_is_never_named_alone(rates):
    errors = [(name, nodes) for severity, name, nodes in judged(rates) if severity == "error"]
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
    assert judged(**case) == expected


def in_racks(racks, network=50, nvlink=None):
    """What is found where pairs within a rack reach 800, or a node's own rate in `nvlink`."""
    rates = [network] * len(racks) if isinstance(network, int) else network
    within = {
        pair: min((nvlink or {}).get(node, 800) for node in pair)
        for pair in itertools.combinations(range(len(racks)), 2)
        if racks[pair[0]] == racks[pair[1]]
    }
    return judged(rates, within, racks=racks)


@given(st.lists(st.sampled_from("abc"), min_size=3, max_size=40))
def test_links_between_racks_are_not_slow_for_being_slower_than_nvlink(racks):
    for order in (racks, sorted(racks)):
        assert {severity for severity, _, _ in in_racks(order)} <= {"note"}


def test_a_slow_link_of_either_kind_is_held_against_its_like():
    racks = "aaaaaabbbbbb"
    assert in_racks(racks) == []
    assert in_racks(racks, nvlink={1: 200}) == [("error", "slow-link", [1])]
    assert in_racks(racks, network=[*[50] * 5, 10, *[50] * 6]) == [("error", "slow-link", [5])]
    assert in_racks("aaab") == [("note", "links-not-compared", [3])]


@pytest.mark.usefixtures("no_second_sample")
@pytest.mark.parametrize(("last", "found"), [((1, 5), ["slow-link"]), ((1, 6), []), ((2, 5), [])])
def test_a_rack_is_known_by_its_cluster_and_clique(last, found):
    entries, layout = [], [[0], [1], [2], [3]]
    for rank, (cluster, clique) in enumerate([(1, 5)] * 3 + [last]):
        card = CardHealth(index=0, fabric_cluster=cluster, fabric_clique=clique)
        entries.append(entry.check_rank(snapshot(rank_of(rank, nodes=4), gpus=1, cards=[card])))
    outcomes = {rank: [Outcome(seconds=16 if rank == 3 else 1)] * 4 for rank in range(4)}
    plan = BenchPlan("nccl", layout, host_measurers=[])
    evidence = summary.Evidence(entries=entries, plan=plan, outcomes=outcomes)
    assert [*by_id(json_result(evidence))] == found


def test_bus_bandwidth_is_that_of_nccl_tests():
    """Its PERFORMANCE.md: the size over the time, times 2 (n - 1) / n."""
    assert [collectives.bus_gbps(10**9, n, 0.5) for n in (1, 2, 8)] == [0, 2, 3.5]


def test_every_element_of_every_sum_is_verified(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setitem(collectives.MESSAGE_BYTES, "gloo", 4096)

    def with_a_partner(spoiled):
        """The partner's values are one more than this rank's. One call spoils one element."""
        calls = itertools.count()

        def all_reduce(values):
            values += values + 1
            values[-1] += next(calls) == spoiled

        return collectives.time_all_reduce(all_reduce, SETUP, Step(0, 0, 0, 2))

    assert with_a_partner(None).seconds > 0
    wrong = Outcome(error="its sums were wrong")
    assert [with_a_partner(call) for call in (1, 5, 11)] == [wrong] * 3
    assert collectives.time_all_reduce(lambda _: None, SETUP, Step(0, 0, 0, 2)) == wrong


@pytest.mark.parametrize(
    ("seconds", "partner_has_enough", "repeats"),
    [(0.01, False, 20), (0.125, False, 8), (9, False, 5), (0.01, True, 5)],
)
def test_the_ranks_repeat_until_one_has_had_enough(
    monkeypatch, seconds, partner_has_enough, repeats
):
    pytest.importorskip("torch")
    monkeypatch.setitem(collectives.MESSAGE_BYTES, "gloo", 4096)
    done = []
    clock = SimpleNamespace(perf_counter=lambda: len(done) * seconds)
    monkeypatch.setattr(collectives, "time", clock)

    def all_reduce(values):
        if len(values) == 1:
            values += partner_has_enough
        else:
            values += values + 1
            done.append(values)

    outcome = collectives.time_all_reduce(all_reduce, SETUP, Step(0, 0, 0, 2))
    assert outcome == Outcome(seconds=pytest.approx(seconds))
    assert len(done) == 1 + repeats  # the first warms up


def test_a_child_that_dies_fails_its_round_and_another_takes_over(monkeypatch):
    def call(_function, _setup, steps, log, **_options):
        with open(log, "w") as lines:
            lines.write('{"seconds": 1}\n')
        if len(steps) > 1:
            raise child.ChildError("crashed with signal 11")

    monkeypatch.setattr(child, "call", call)
    outcomes = collectives.run(SETUP, [Step(number, 0, 0, 2) for number in range(3)])
    crashed = Outcome(error="its process crashed with signal 11")
    assert outcomes == [Outcome(seconds=1), crashed, Outcome(seconds=1)]


def test_the_product_is_verified(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(matmul, "_SAMPLE_SECONDS", 0)
    answer = matmul.sample("cpu", 64)
    assert answer["is_correct"] and min(answer["tflops"]) > 0

    def spoiled(left, right, out, mm=torch.mm):
        mm(left, right, out=out)[63, 7] += 1

    monkeypatch.setattr(torch, "mm", spoiled)
    assert not matmul.sample("cpu", 64)["is_correct"]


@pytest.mark.usefixtures("no_second_sample")
def test_a_slow_card_and_a_wrong_one_are_named(monkeypatch):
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
