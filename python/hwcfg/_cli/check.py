"""`hwcfg check`."""

import argparse
import os
import signal
import sys
from functools import partial

from hwcfg._cli.render.terminal import plain, write_json
from hwcfg._gpu.software import find
from hwcfg._machine.launcher import Rank, this_rank
from hwcfg._machine.rendezvous import UnstatedError, meeting_point
from hwcfg._preflight.finding import found
from hwcfg._preflight.job import exchange, protocol, summary
from hwcfg._preflight.node import snapshot
from hwcfg._preflight.store import Address, ExchangeError, launcher_serves_store, torch_store
from hwcfg._preflight.wording import worded

_MOST_SECONDS = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--expect-gpus", type=int, default=0, metavar="N", help="fail if a node has fewer to use")
    add("--bench", action="store_true", help="also measure the nodes, GPUs and network")
    add("--local", action="store_true", help="check this rank alone, and meet no other")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--json", action="store_true", help="print one JSON object")
    add(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to wait for other ranks, and for each all-reduce (default: 60)",
    )


def _conclude(args: argparse.Namespace, evidence: summary.Evidence) -> int:
    result = summary.summarize(evidence, strict=args.strict)
    if args.json:
        write_json(result)
    else:
        from hwcfg._cli.render import preflight

        preflight.show_check(result)
    return 0 if result["ok"] else 1


def _store_address(rank: Rank) -> Address:
    """Where Launch.torch_environ() has the ranks meet. Raises UnstatedError if they cannot."""
    address = meeting_point(rank)
    if rank.rank is None or rank.world_size is None:
        raise UnstatedError(
            "the launcher does not number them; set RANK and WORLD_SIZE on every rank"
        )
    return address


def _meet(args: argparse.Namespace, rank: Rank, address: Address) -> int:
    ranks = exchange.Exchange(rank.rank or 0, rank.world_size or 1, args.timeout)
    handler = signal.signal(signal.SIGTERM, ranks.hurry)
    serve = ranks.rank == 0 and not launcher_serves_store()
    try:
        status = protocol.together(
            snapshot.take(args.expect_gpus),
            ranks,
            address,
            partial(torch_store, seconds=args.timeout, serve=serve),
            partial(_conclude, args),
            bench=args.bench,
            seconds=args.timeout,
        )
    except ExchangeError as failure:
        said = worded(
            found("exchange-failed", rank=ranks.rank, address=address, failure=str(failure))
        )
        print(f"hwcfg: {plain(said['message'])} {said['remedy']}", file=sys.stderr, flush=True)
        status = 1
    finally:
        signal.signal(signal.SIGTERM, handler)
    if ranks.is_stuck:
        os._exit(status)
    return status


def run(args: argparse.Namespace) -> int:
    if args.expect_gpus < 0:
        raise ValueError(f"--expect-gpus must be 0 or more, not {args.expect_gpus}")
    if not 0 < args.timeout <= _MOST_SECONDS:
        raise ValueError(f"--timeout must be above 0 and up to {_MOST_SECONDS}, not {args.timeout}")
    rank, obstacle = this_rank(), None
    # torchrun's only rank can still show that an all-reduce starts.
    has_company = rank.world_size != 1 or (args.bench and launcher_serves_store())
    if has_company and not args.local:
        try:
            address = _store_address(rank)
        except UnstatedError as error:
            obstacle = str(error)
        else:
            if find("torch"):
                return _meet(args, rank, address)
            obstacle = "they do so through torch, which is not installed"
    own = snapshot.take(args.expect_gpus)
    return _conclude(args, protocol.alone(own, bench=args.bench, obstacle=obstacle))
