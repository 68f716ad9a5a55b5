"""`hwcfg compare`."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hwcfg._base.user_files import read_json_object
from hwcfg._cli.render.terminal import write_json
from hwcfg._preflight.checks.saved import faults_of
from hwcfg._preflight.comparison.groups import Node, compare
from hwcfg._report.collect import SCHEMA_VERSION

_LIMIT_MIB = 16
_RESULT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reports",
        nargs="+",
        metavar="REPORT",
        help="two or more files from 'hwcfg report --json', or a folder of them",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _files(arguments: list[str]) -> Iterator[str]:
    for argument in arguments:
        if os.path.isdir(argument):
            inside = Path(argument).iterdir()
            yield from sorted(str(path) for path in inside if path.suffix.lower() == ".json")
        else:
            yield argument


def _read(file: str) -> tuple[Node, list[Any], list[dict[str, Any]]]:
    """The node, its GPU problems and its faults."""
    report = read_json_object(file, limit_mib=_LIMIT_MIB)
    if report.get("schema_version") not in (None, *range(1, SCHEMA_VERSION + 1)):
        raise ValueError("its schema_version is unknown; a newer hwcfg may read it")
    node, problems = Node.of(file, report), report.get("gpu_problems")
    if all(value is None for value in node.traits.values()):
        raise ValueError("not a report from 'hwcfg report --json'")
    return node, problems if isinstance(problems, list) else [], faults_of(report)


def run(args: argparse.Namespace) -> int:
    files = list(_files(args.reports))
    if len(files) < 2:
        raise ValueError(f"compare needs two or more reports, and got {len(files)}")
    nodes, gpu_problems, faults, unreadable = [], [], [], []
    for file in files:
        try:
            node, problems, its_faults = _read(file)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error).removeprefix(f"{file}: ")
            unreadable.append({"file": file, "reason": reason})
        else:
            nodes.append(node)
            gpu_problems += [{"file": file, "reason": str(problem)} for problem in problems]
            faults += [{"file": file, **fault} for fault in its_faults]
    if not nodes:
        raise ValueError("no report can be read; {file}: {reason}".format(**unreadable[0]))

    comparison = compare(nodes)
    by_file = {"gpu_problems": gpu_problems, "faults": faults, "unreadable": unreadable}
    ok = not (comparison.differences or comparison.stragglers or any(by_file.values()))
    if args.json:
        write_json({"schema_version": _RESULT_VERSION, "ok": ok, **comparison.to_dict(), **by_file})
    else:
        from hwcfg._cli.render import preflight

        preflight.show_comparison(comparison, by_file)
    return 0 if ok else 1
