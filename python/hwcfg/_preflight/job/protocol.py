"""Runs the steps of a check in order, on one rank alone or on all ranks of a job together."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from hwcfg._base import child
from hwcfg._preflight.bench import collectives, links, probes
from hwcfg._preflight.bench.collectives import Outcome
from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.job.bench_plan import BenchPlan, make_offer, make_plan
from hwcfg._preflight.job.entry import RankEntry, check_rank
from hwcfg._preflight.job.exchange import LAST_ROUND, Exchange, Interrupted
from hwcfg._preflight.job.summary import Evidence
from hwcfg._preflight.node.snapshot import Snapshot
from hwcfg._preflight.store import Address, ExchangeError, Store

_Message = TypeVar("_Message")
_Decision = TypeVar("_Decision")

_HOST_PROBE_SECONDS = 30


def check_alone(snapshot: Snapshot, *, bench: bool, obstacle: str | None = None) -> Evidence:
    """Checks a process that has no launcher, or one rank without contacting the others.

    `obstacle` is a clause that says why the ranks cannot connect. It is None if there are no other
    ranks, or if the user passed --local.
    """
    rank = snapshot.rank
    if bench:
        snapshot = probes.measure_gpus(snapshot)
        snapshot = snapshot if rank.local_rank else probes.measure_host(snapshot)
    findings = []
    if obstacle:
        findings.append(found("ranks-not-compared", obstacle=obstacle))
    elif rank.world_size != 1:
        findings.append(found("ranks-not-compared/local"))
    entry = check_rank(snapshot)
    return Evidence([entry], findings=[finding.on_ranks([entry.rank]) for finding in findings])


class _BenchRun:
    """One rank's part in `--bench`. Its attributes keep what was measured if the run is cut short.

    Attributes:
        snapshot: This rank's snapshot, with its measurements so far.
        plan: The plan of the all-reduces, once rank 0 has decided it.
        outcomes: The outcomes of the all-reduces by rank. Only rank 0 has the other ranks'.
    """

    def __init__(self, snapshot: Snapshot, exchange: Exchange, address: Address) -> None:
        self.snapshot = snapshot
        self.plan: BenchPlan | None = None
        self.outcomes: dict[int, list[Outcome]] = {}
        self._exchange, self._address = exchange, address

    def _round(
        self,
        name: str,
        message: _Message,
        decide: Callable[[dict[int, _Message]], _Decision],
        decision_type: type[_Decision],
        extra_seconds: float = 0,
    ) -> _Decision | None:
        """Returns what rank 0 decides from all ranks' messages, or None if the check has ended."""
        if self._exchange.rank > 0:
            return self._exchange.ask(name, message, decision_type, extra_seconds)
        messages = {0: message}
        self._exchange.gather(name, type(message), messages, extra_seconds)
        decision = decide(messages)
        self._exchange.decide(name, decision)
        return decision

    def run(self) -> None:
        """Measures the GPUs, then the network, then the CPUs, so that none disturbs another."""
        # The roll call finds an absent rank within one timeout. The next round can then wait for as
        # long as a rank whose GPUs hang may need.
        needed = float(probes.max_gpu_seconds() if self.snapshot.gpus.own else 0)
        gpu_seconds = self._round("roll-call", needed, lambda needs: max(needs.values()), float)
        if gpu_seconds is None:
            return
        with self._exchange.interruptible():
            self.snapshot = probes.measure_gpus(self.snapshot)

        offer = make_offer(self.snapshot)
        self.plan = self._round("plan", offer, make_plan, BenchPlan, gpu_seconds)
        if self.plan is None:
            return
        with self._exchange.interruptible():
            self.outcomes[self._exchange.rank] = self._run_all_reduces(self.plan)
        self._collect_outcomes()

        if self._exchange.rank in self.plan.host_measurers:
            self.snapshot = probes.measure_host(self.snapshot)
        # This round is only a barrier.
        self._round("host", True, lambda _: True, bool, _HOST_PROBE_SECONDS)

    def _run_all_reduces(self, plan: BenchPlan) -> list[Outcome]:
        rank = self._exchange.rank
        if not any(rank in ranks for ranks in plan.layout):
            return []
        on_gpu = plan.backend == "nccl"
        setup = collectives.Setup(
            address=self._address,
            prefix=f"{self._exchange.session}/all-reduce",
            backend=plan.backend,
            device=f"cuda:{probes.training_gpus(self.snapshot)[0]}" if on_gpu else "cpu",
            participants=sum(map(len, plan.layout)),
            seconds=self._exchange.timeout,
        )
        return collectives.run(setup, links.steps_of(rank, plan.layout))

    def _collect_outcomes(self) -> None:
        exchange, own_outcomes = self._exchange, self.outcomes[self._exchange.rank]
        if exchange.rank > 0:
            seconds = collectives.max_seconds(2 + links.PAIR_ROUNDS, exchange.timeout)
            exchange.ask("collectives", own_outcomes, bool, seconds)
            return
        # If rank 0 took part, the others finish within one round of it. Otherwise it gets here at
        # once, and has to wait for all their rounds.
        rounds = 1 if own_outcomes else 1 + links.PAIR_ROUNDS
        seconds = collectives.max_seconds(rounds, exchange.timeout)
        exchange.gather("collectives", list[Outcome], self.outcomes, seconds)
        exchange.decide("collectives", True)


def check_together(
    snapshot: Snapshot,
    exchange: Exchange,
    address: Address,
    store_opener: Callable[[Address], Callable[[], Store]],
    conclude: Callable[[Evidence], int],
    *,
    bench: bool,
) -> int:
    """Checks the whole job, and returns the exit status that rank 0 decides for all ranks.

    Every rank waits for that status, because if one exited early with a failure, torchrun would
    terminate the others.

    Args:
        snapshot: This rank's snapshot.
        exchange: This rank's end of the exchange, not yet connected.
        address: The address of the store.
        store_opener: Returns a function that opens the store at an address.
        conclude: Prints the result and returns the exit status. Only rank 0 calls it.
        bench: Also run the measurements.

    Raises:
        ExchangeError: This rank cannot reach rank 0. Rank 0 reports such an error as a finding.
    """
    bench_run, findings = _BenchRun(snapshot, exchange, address), list[Finding]()
    entries: dict[int, RankEntry] = {}
    # After a bench, all ranks are known to be there, and each may need a child to read counters.
    extra_seconds = child.deadline() if bench else 0
    try:
        exchange.connect(store_opener(address))
        if bench:
            with contextlib.suppress(Interrupted):
                bench_run.run()
        entries[exchange.rank] = check_rank(bench_run.snapshot)
        if exchange.rank > 0:
            status = exchange.ask(LAST_ROUND, entries[exchange.rank], int, extra_seconds)
            assert status is not None, "the last round always has a decision"
            return status
        exchange.gather(LAST_ROUND, RankEntry, entries, extra_seconds)
    except ExchangeError as failure:
        if exchange.rank > 0:
            raise
        finding = found("exchange-failed", rank=0, address=address, failure=str(failure))
        findings.append(finding.on_ranks([0]))
        entries[0] = entries.get(0) or check_rank(bench_run.snapshot)
    all_reduces_ran = bench_run.plan and bench_run.outcomes
    if bench and not all_reduces_ran and not findings:
        findings.append(found("collectives-not-run/stopped").on_ranks(entries))
    evidence = Evidence(
        entries=list(entries.values()),
        silent_ranks=[rank for rank in range(exchange.world_size) if rank not in entries],
        findings=findings,
        plan=bench_run.plan if all_reduces_ran else None,
        outcomes=bench_run.outcomes,
    )
    status = conclude(evidence)
    exchange.announce(status)
    return status
