"""`hwcfg check`."""

import argparse
import os
import signal
import sys
from functools import partial

from hwcfg._base.printable import escaped
from hwcfg._cli.render.terminal import write_json
from hwcfg._gpu.software import find_module
from hwcfg._machine.launcher import Rank, this_rank
from hwcfg._machine.rendezvous import RendezvousError, master_endpoint
from hwcfg._preflight.finding import found
from hwcfg._preflight.job import protocol, summary
from hwcfg._preflight.job.exchange import Exchange
from hwcfg._preflight.node import snapshot
from hwcfg._preflight.store import Address, ExchangeError, launcher_serves_store, store_opener
from hwcfg._preflight.wording import put_in_words

EXAMPLES: tuple[tuple[str, str], ...] = (
    ("hwcfg check --expect-gpus 8", "Check that this node has 8 working GPUs."),
    (
        "torchrun --nproc-per-node 8 -m hwcfg check --bench",
        "Check every rank of a job, and measure the GPUs and the all-reduce bandwidth.",
    ),
    (
        "srun --ntasks-per-node 8 hwcfg check --bench",
        "Check all nodes of a Slurm allocation, and find slow nodes and links.",
    ),
    ("hwcfg check --strict --json", "Fail on warnings too, and print the full result as JSON."),
)
_MAX_TIMEOUT = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    checks = parser.add_argument_group("what to check")
    checks.add_argument(
        "--expect-gpus",
        type=int,
        default=0,
        metavar="N",
        help="fail if a node has fewer than N usable GPUs",
    )
    checks.add_argument(
        "--bench", action="store_true", help="also measure the GPUs, the RAM and the network"
    )
    checks.add_argument("--strict", action="store_true", help="fail on warnings too")

    launcher = parser.add_argument_group("under a launcher (torchrun, srun or mpirun)")
    launcher.add_argument(
        "--local", action="store_true", help="check only this rank, without contacting the others"
    )
    launcher.add_argument(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to wait for other ranks, and for each all-reduce (default: 60)",
    )

    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print one JSON object")


def _print_result(args: argparse.Namespace, evidence: summary.Evidence) -> int:
    """Prints the result, and returns the exit status."""
    result = summary.summarize(evidence, strict=args.strict)
    if args.json:
        write_json(result.to_json())
    else:
        from hwcfg._cli.render import preflight

        preflight.show_check(result)
    return 0 if result.ok else 1


def _store_address(rank: Rank) -> Address:
    """Returns the address that Launch.torch_environ() would give, or raises RendezvousError."""
    address = master_endpoint(rank)
    if rank.rank is None or rank.world_size is None:
        raise RendezvousError(
            "the launcher sets no rank numbers; set RANK and WORLD_SIZE on every rank"
        )
    return address


def _check_all_ranks(args: argparse.Namespace, rank: Rank, address: Address) -> int:
    exchange = Exchange(rank.rank or 0, rank.world_size or 1, args.timeout)
    previous_handler = signal.signal(signal.SIGTERM, exchange.on_sigterm)
    serve = exchange.rank == 0 and not launcher_serves_store()
    try:
        status = protocol.check_together(
            snapshot.take(args.expect_gpus),
            exchange,
            address,
            partial(store_opener, seconds=args.timeout, serve=serve),
            partial(_print_result, args),
            bench=args.bench,
        )
    except ExchangeError as failure:
        finding = put_in_words(
            found("exchange-failed", rank=exchange.rank, address=address, failure=str(failure))
        )
        print(f"hwcfg: {escaped(finding.message)} {finding.remedy}", file=sys.stderr, flush=True)
        status = 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if exchange.is_stuck:
        os._exit(status)
    return status


def run(args: argparse.Namespace) -> int:
    if args.expect_gpus < 0:
        raise ValueError(f"--expect-gpus must be 0 or more, not {args.expect_gpus}")
    if not 0 < args.timeout <= _MAX_TIMEOUT:
        raise ValueError(f"--timeout must be above 0 and up to {_MAX_TIMEOUT}, not {args.timeout}")
    rank, obstacle = this_rank(), None
    # Even with a single rank under torchrun, --bench can show that an all-reduce starts.
    is_distributed = rank.world_size != 1 or (args.bench and launcher_serves_store())
    if is_distributed and not args.local:
        try:
            address = _store_address(rank)
        except RendezvousError as error:
            obstacle = str(error)
        else:
            if find_module("torch"):
                return _check_all_ranks(args, rank, address)
            obstacle = "they need torch, which is not installed"
    own = snapshot.take(args.expect_gpus)
    return _print_result(args, protocol.check_alone(own, bench=args.bench, obstacle=obstacle))
