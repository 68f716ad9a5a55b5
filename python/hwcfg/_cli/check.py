"""`hwcfg check`."""

import argparse
import os
import sys

from hwcfg._cli.render.terminal import plain, write_json
from hwcfg._facts import launcher
from hwcfg._preflight import exchange, job, node
from hwcfg._preflight.finding import error

_MOST_SECONDS = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--expect-gpus", type=int, default=0, metavar="N", help="fail if a rank can use fewer")
    add("--bench", action="store_true", help="also measure each node, to find stragglers")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--json", action="store_true", help="print one JSON object")
    add(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to wait for other ranks (default: 60)",
    )


def _conclude(args: argparse.Namespace, entries: list[job.Entry], silent: list[int]) -> int:
    result = job.summarize(entries, silent, strict=args.strict)
    if args.json:
        write_json(result)
    else:
        from hwcfg._cli.render import preflight

        preflight.show_check(result)
    return 0 if result["ok"] else 1


def _take_part(args: argparse.Namespace, place: launcher.Place, ranks: exchange.Exchange) -> int:
    own = node.examine(place, args.expect_gpus)
    entries = {place.rank: own}
    try:
        ranks.connect()
        if args.bench and place.local_rank == 0:
            # The probes want the node to themselves, so its other ranks finish first.
            ranks.receive(range(place.rank + 1, place.rank + place.local_world_size), entries, 0.5)
            node.measure(own)
        if place.rank > 0:
            ranks.send(own)
            return ranks.await_status()
        ranks.receive(range(1, place.world_size), entries)
    except exchange.ExchangeError as failure:
        message = f"Rank {place.rank} cannot reach the other ranks: {failure}."
        if place.rank > 0:
            print(f"hwcfg: {plain(message)}", file=sys.stderr)
            return 1
        remedy = "Check MASTER_ADDR, MASTER_PORT and torch; without torch, use 'hwcfg compare'."
        own["findings"].append(error("exchange-failed", message, remedy))
    silent = [rank for rank in range(place.world_size) if rank not in entries]
    status = _conclude(args, list(entries.values()), silent)
    ranks.announce(status, len(entries) - 1)
    return status


def run(args: argparse.Namespace) -> int:
    if args.expect_gpus < 0:
        raise ValueError(f"--expect-gpus must be 0 or more, not {args.expect_gpus}")
    if not 0 < args.timeout <= _MOST_SECONDS:
        raise ValueError(f"--timeout must be above 0 and up to {_MOST_SECONDS}, not {args.timeout}")
    place = launcher.place()
    if not exchange.is_possible(place):
        own = node.examine(place, args.expect_gpus)
        if args.bench and place.local_rank == 0:
            node.measure(own)
        return _conclude(args, [own], [])

    ranks = exchange.Exchange(place, args.timeout)
    status = _take_part(args, place, ranks)
    if ranks.is_stuck:
        os._exit(status)
    return status
