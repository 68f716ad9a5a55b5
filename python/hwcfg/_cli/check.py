"""`hwcfg check`."""

import argparse
import os
import signal
import sys
from functools import partial

from hwcfg._cli.render.terminal import plain, write_json
from hwcfg._facts.launcher import Rank, this_rank
from hwcfg._gpu.software import find
from hwcfg._preflight.catalogue import worded
from hwcfg._preflight.finding import found
from hwcfg._preflight.job import exchange, protocol, summary
from hwcfg._preflight.node import snapshot
from hwcfg._preflight.store import ExchangeError, store_address, torch_store

_MOST_SECONDS = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--expect-gpus", type=int, default=0, metavar="N", help="fail if a rank can use fewer")
    add("--bench", action="store_true", help="also measure the nodes, GPUs and network")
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


def _can_meet(rank: Rank, bench: bool) -> bool:
    """Under torch's own variables a missing torch is a finding. Other jobs may not use torch."""
    has_company = rank.world_size != 1 or (bench and rank.store == "launcher")
    return bool(rank.store and has_company and (rank.launcher == "torchrun" or find("torch")))


def _meet(args: argparse.Namespace, rank: Rank) -> int:
    ranks = exchange.Exchange(rank.rank or 0, rank.world_size or 1, args.timeout)
    handler = signal.signal(signal.SIGTERM, ranks.hurry)
    serve = ranks.rank == 0 and rank.store == "rank0"
    try:
        status = protocol.together(
            snapshot.take(args.expect_gpus),
            ranks,
            partial(torch_store, args.timeout, serve=serve),
            partial(_conclude, args),
            bench=args.bench,
            seconds=args.timeout,
        )
    except ExchangeError as failure:
        said = worded(found("exchange-failed", rank=ranks.rank, failure=str(failure)))
        print(f"hwcfg: {plain(said['message'])}", file=sys.stderr, flush=True)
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
    rank = this_rank()
    if rank.world_size != 1 and all(map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT"))):
        store_address()  # a malformed one is wrong use, and shows before any work
    if _can_meet(rank, args.bench):
        return _meet(args, rank)
    return _conclude(args, protocol.alone(snapshot.take(args.expect_gpus), bench=args.bench))
