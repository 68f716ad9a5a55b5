"""Runs one check per name, each in a fork of this process so that imports are paid for once."""

import argparse
import gc
import json
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

Outcome = dict[str, Any]  # always has "passed", and has "error" if the check raised
_TIMEOUT_SECONDS = 600


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help="check only these names")
    parser.add_argument(
        "--resume",
        type=Path,
        metavar="FILE",
        help="save the outcomes in FILE, and skip checks that already passed unless they are named",
    )
    return parser


def outcomes(
    check: Callable[[str], Outcome], names: Iterable[str], args: argparse.Namespace
) -> Iterator[tuple[str, Outcome]]:
    """Yields each name with its outcome, which is read from the --resume file if it passed."""
    names = list(names)
    if unknown := set(args.names) - set(names):
        raise SystemExit(f"no such name: {', '.join(sorted(unknown))}")
    saved = json.loads(args.resume.read_text()) if args.resume and args.resume.exists() else {}
    gc.freeze()  # otherwise each fork's garbage collector would copy every imported object
    for name in args.names or names:
        if args.names or not saved.get(name, {}).get("passed"):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                try:
                    saved[name] = pool.apply_async(check, (name,)).get(_TIMEOUT_SECONDS)
                except Exception as error:
                    saved[name] = {"passed": False, "error": f"{type(error).__name__}: {error}"}
            if args.resume:
                args.resume.write_text(json.dumps(saved, indent=1))
        yield name, saved[name]
