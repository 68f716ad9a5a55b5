"""Combines the ranks' entries into one result, in time linear in the number of ranks."""

import contextlib
import gc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hwcfg._base.stored import number_at
from hwcfg._preflight.bench import links, matmul
from hwcfg._preflight.bench.collectives import MESSAGE_BYTES, Outcome
from hwcfg._preflight.comparison import stragglers
from hwcfg._preflight.comparison.far_adapters import far_adapters
from hwcfg._preflight.comparison.groups import Comparison, Node, compare
from hwcfg._preflight.comparison.ports import NodePorts, compare_ports
from hwcfg._preflight.comparison.traits import TRAITS, node_fingerprint
from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.job.bench_plan import BenchPlan
from hwcfg._preflight.job.entry import RankEntry
from hwcfg._preflight.job.identity import group_by_node
from hwcfg._preflight.job.result import CheckResult, CollectivesResult, JobAllReduce, PairAllReduce
from hwcfg._preflight.node.report import NodeReport
from hwcfg._preflight.wording import WordedFinding, errors_then_warnings, format_ranks, put_in_words

# A matmul below this fraction of the best that its card is known to reach is worth a warning.
_LEAST_OF_BEST = 0.5


class Evidence(NamedTuple):
    """Everything that rank 0 has collected when a check ends.

    Attributes:
        entries: The entry of each rank that answered.
        silent_ranks: The ranks that should have answered and did not.
        findings: Problems with running the check itself.
        plan: The plan of the all-reduces, or None if they did not run.
        outcomes: Each rank's outcome in each round of all-reduces.
    """

    entries: Sequence[RankEntry]
    silent_ranks: Sequence[int] = ()
    findings: Sequence[Finding] = ()
    plan: BenchPlan | None = None
    outcomes: Mapping[int, list[Outcome]] = {}


class _JobNode(NamedTuple):
    """Some or all of the ranks on one node."""

    name: str
    entries: list[RankEntry]

    @classmethod
    def from_entries(cls, entries: list[RankEntry]) -> "_JobNode":
        first, ranks = entries[0].identity, [entry.rank for entry in entries]
        return cls(f"node {first.node} ({first.host}, {format_ranks(ranks)})", entries)

    @property
    def ranks(self) -> list[int]:
        return [entry.rank for entry in self.entries]


def _nodes(entries: Sequence[RankEntry]) -> list[_JobNode]:
    """Groups the entries by node, and numbers the nodes if the launcher did not."""
    by_rank = {entry.rank: entry for entry in entries}
    nodes = []
    for number, ranks in enumerate(group_by_node(entry.identity for entry in entries)):
        on_node = [by_rank[rank] for rank in ranks]
        if on_node[0].identity.node is None:
            on_node = [e._replace(identity=e.identity._replace(node=number)) for e in on_node]
        nodes.append(_JobNode.from_entries(on_node))
    return nodes


def _split_by_fingerprint(node: _JobNode) -> list[_JobNode]:
    """Splits a node whose ranks see different hardware or software, so that they are compared."""
    parts: dict[Hashable, list[RankEntry]] = {}
    for entry in node.entries:
        parts.setdefault(node_fingerprint(entry.report), []).append(entry)
    return [_JobNode.from_entries(entries) for entries in parts.values()]


def _combined_report(node: _JobNode) -> NodeReport:
    """Merges the ranks' reports, because each rank has read and measured only its own cards."""
    reports = [entry.report for entry in node.entries]
    probes: dict[str, Any] = {}
    for position, report in enumerate(reports):
        # If each rank sees only its own GPU, they all call it GPU 0, and the names collide.
        for name, probe in report.probes.items():
            probes[f"{position}_{name}" if name in probes else name] = probe
    cards = [card for report in reports for card in report.cards]
    return NodeReport(reports[0].sections | {"probes": probes}, cards, reports[0].ports)


def _comparison_findings(comparison: Comparison, ranks: dict[str, list[int]]) -> Iterator[Finding]:
    """Yields a finding for each difference and straggler. `ranks` has each node's ranks by name."""
    for difference in comparison.differences:
        trait, (usual, *others) = TRAITS[difference.trait], difference.variants
        for odd in others:
            finding = found(
                f"odd-{difference.trait}",
                label=trait.label,
                value=difference.describe(odd),
                nodes=odd.members,
                usual=difference.describe(usual),
                usual_nodes=usual.members,
            )
            finding = finding.on_ranks(rank for name in odd.members for rank in ranks[name])
            yield finding.as_warning(when=not trait.breaks_jobs)
    for slow in comparison.stragglers:
        details = {"node": slow.name, "gbps": slow.value, "usual_gbps": slow.usual}
        finding = found("straggler", label=stragglers.LABELS[slow.probe], **details)
        yield finding.on_ranks(ranks[slow.name])


def _compare_nodes(nodes: list[_JobNode]) -> tuple[Comparison, list[Finding]]:
    """Compares the nodes' traits, measured rates and RDMA ports."""
    parts = [part for node in nodes for part in _split_by_fingerprint(node)]
    reports = {part.name: _combined_report(part) for part in parts}
    ranks = {part.name: part.ranks for part in parts}
    comparison = compare([Node.from_report(name, report) for name, report in reports.items()])
    node_ports = [
        NodePorts(name, ranks[name], report.ports)
        for name, report in reports.items()
        if report.ports is not None
    ]
    port_findings = list(compare_ports(node_ports))
    other_findings = list(_comparison_findings(comparison, ranks))
    if port_findings:  # They describe the same difference more precisely.
        other_findings = [finding for finding in other_findings if finding.id != "odd-rdma-ports"]
    return comparison, port_findings + other_findings


def _far_adapter_findings(nodes: list[_JobNode]) -> Iterator[Finding]:
    reports = {node.name: [entry.report.sections for entry in node.entries] for node in nodes}
    by_name = {node.name: node for node in nodes}
    for far in far_adapters(reports):
        yield found("far-adapter", **far._asdict()).on_ranks(by_name[far.node].ranks)


def _shared_gpu_findings(entries: list[RankEntry]) -> Iterator[Finding]:
    """Finds ranks that were given the same GPU. A rank that sees only one GPU cannot know that."""
    users: dict[tuple[str, str], list[int]] = {}
    for entry in entries:
        if not any(finding.id == "more-ranks-than-gpus" for finding in entry.findings):
            for gpu_id in entry.gpu_ids.values():
                users.setdefault((entry.identity.host, gpu_id), []).append(entry.rank)
    for (host, _), ranks in users.items():
        if len(ranks) > 1:
            yield found("more-ranks-than-gpus/shared", host=host).on_ranks(ranks)


def _matmuls(entry: RankEntry) -> Iterator[tuple[int, str, object]]:
    """Yields the index, the model and the measurement of each GPU whose matmul a rank measured."""
    probes = entry.report.probes
    for gpu in entry.report.sections.get("gpus", ()) if probes else ():
        if probe := probes.get(matmul.probe_name(gpu["index"])):
            yield gpu["index"], gpu["name"] or gpu["arch"], probe


def _slow_gpu_findings(nodes: list[_JobNode]) -> Iterator[Finding]:
    """Compares each GPU's matmul throughput with that of the other GPUs of the same model."""
    locations: dict[str, tuple[str, int, int]] = {}
    rates = []
    for node in nodes:
        for entry in node.entries:
            for index, model, probe in _matmuls(entry):
                if rate := stragglers.reliable_rate("matmul", model, probe):
                    key = f"{entry.rank}/{index}"
                    locations[key] = node.name, entry.rank, index
                    rates.append((key, [rate]))
    for slow in stragglers.find_stragglers(rates):
        node_name, rank, index = locations[slow.name]
        finding = found("gpu-slow", node=node_name, tflops=slow.value, usual_tflops=slow.usual)
        yield finding.on_ranks([rank]).on_gpus(index)


def _below_best_findings(entries: list[RankEntry], others: list[Finding]) -> Iterator[Finding]:
    """Compares each GPU's matmul with the best known, which shows a fault that all GPUs share.

    `others` are the findings between ranks. A GPU whose rate is already explained is left out.
    """
    sharing = {rank for f in others if f.id == "more-ranks-than-gpus" for rank in f.ranks}
    stragglers_found = {(f.ranks[0], f.gpus[0]) for f in others if f.id == "gpu-slow"}
    by_model: dict[tuple[str, float], list[tuple[float, int, int]]] = {}
    not_compared = []
    for entry in entries:
        shares = entry.rank in sharing or any(
            f.id == "more-ranks-than-gpus" for f in entry.findings
        )
        occupied = [index for f in entry.findings if f.id == "gpu-occupied" for index in f.gpus]
        for index, model, probe in _matmuls(entry):
            tflops = number_at(probe, "value")
            if not tflops or (entry.rank, index) in stragglers_found:
                continue
            best = entry.best_tflops.get(index)
            if not best or shares or index in occupied:
                not_compared.append((entry.rank, index))
            elif tflops < _LEAST_OF_BEST * best:
                by_model.setdefault((model, best), []).append((tflops, entry.rank, index))
    if not_compared:
        ranks, indices = zip(*not_compared, strict=True)
        yield found("gpu-best-not-compared").on_ranks(set(ranks)).on_gpus(*sorted(set(indices)))
    for (name, best), slow in by_model.items():
        rates, ranks, indices = zip(*slow, strict=True)
        details = {"model": name, "count": len(slow), "tflops": max(rates), "best_tflops": best}
        finding = found("gpu-below-best", **details)
        yield finding.on_ranks(set(ranks)).on_gpus(*sorted(set(indices)))


def _nvlink_domain(entry: RankEntry) -> Hashable:
    """NCCL connects GPUs of different nodes by NVLink if their cluster and clique are equal."""
    cards = entry.report.cards
    if not cards or cards[0].fabric_cluster is None:
        return None
    return cards[0].fabric_cluster, cards[0].fabric_clique


def _rounded_gbps(trial: links.Trial) -> float | None:
    return float(f"{trial.gbps:.4g}") if trial.gbps else None


def _summarize_collectives(
    evidence: Evidence, nodes: list[_JobNode]
) -> tuple[CollectivesResult | None, list[Finding]]:
    if evidence.plan is None:
        return None, []
    backend, layout = evidence.plan.backend, evidence.plan.layout
    node_name_of = {rank: node.name for node in nodes for rank in node.ranks}
    findings = []
    if left_out := node_name_of.keys() - {rank for ranks in layout for rank in ranks}:
        findings.append(found("collectives-not-run").on_ranks(left_out))
    if not layout:
        return None, findings
    names = [node_name_of.get(ranks[0]) or format_ranks(ranks) for ranks in layout]
    domain_of = {entry.rank: _nvlink_domain(entry) for entry in evidence.entries}
    domains = [domain_of.get(ranks[0]) for ranks in layout]
    whole_job, *pairs = trials = links.trials(backend, layout, evidence.outcomes)
    result = CollectivesResult(
        backend=backend,
        message_bytes=MESSAGE_BYTES[backend],
        all_reduce=JobAllReduce(sum(map(len, layout)), _rounded_gbps(whole_job), whole_job.error),
        pairs=[
            PairAllReduce([names[node] for node in pair.nodes], _rounded_gbps(pair), pair.error)
            for pair in pairs
        ],
    )
    return result, [*findings, *links.link_findings(backend, trials, names, layout, domains)]


def _merge_across_ranks(entries: list[RankEntry]) -> list[WordedFinding]:
    """Combines the ranks' own findings. Identical ones become one that lists all their ranks."""
    merged: dict[Hashable, tuple[WordedFinding, list[int]]] = {}
    for entry in entries:
        for finding in entry.findings:
            key = finding.id, finding.severity, finding.message
            _, ranks = merged.setdefault(key, (finding, []))
            ranks.append(entry.rank)
    return [finding._replace(ranks=ranks) for finding, ranks in merged.values()]


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Keeps the time linear: a larger job triggers more full collections, each over all entries."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_disabled()
def summarize(evidence: Evidence, *, strict: bool) -> CheckResult:
    """Compares the ranks and decides whether the check passed. With `strict`, a warning fails."""
    nodes = _nodes(evidence.entries)
    entries = sorted((entry for node in nodes for entry in node.entries), key=lambda e: e.rank)
    comparison, comparison_findings = _compare_nodes(nodes)
    collectives, link_findings = _summarize_collectives(evidence, nodes)

    about_the_check = list(evidence.findings)
    if evidence.silent_ranks:
        about_the_check.insert(0, found("rank-silent").on_ranks(evidence.silent_ranks))
    between_ranks = [
        *_shared_gpu_findings(entries),
        *link_findings,
        *comparison_findings,
        *_far_adapter_findings(nodes),
        *_slow_gpu_findings(nodes),
    ]
    between_ranks += list(_below_best_findings(entries, between_ranks))
    job_findings = [put_in_words(finding) for finding in about_the_check]
    rank_findings = _merge_across_ranks(entries)
    cross_findings = [put_in_words(finding) for finding in between_ranks]
    findings = errors_then_warnings([*job_findings, *rank_findings, *cross_findings])
    return CheckResult(
        ok=not any(strict or finding.severity == "error" for finding in findings),
        findings=findings,
        notes=[f for f in (*job_findings, *cross_findings, *rank_findings) if f.severity == "note"],
        comparison=comparison,
        collectives=collectives,
        entries=entries,
        silent_ranks=evidence.silent_ranks,
    )
