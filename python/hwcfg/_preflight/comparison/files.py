"""Reads saved reports and compares them, for `hwcfg compare`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hwcfg._base.stored import to_json
from hwcfg._base.user_files import read_json_object
from hwcfg._preflight.checks.report_faults import faults_in
from hwcfg._preflight.comparison.groups import Comparison, Node, compare
from hwcfg._preflight.node.report import NodeReport
from hwcfg._preflight.wording import WordedFinding
from hwcfg._report.collect import SCHEMA_VERSION

_MAX_FILE_MIB = 16
_RESULT_SCHEMA_VERSION = 1


class FileProblem(NamedTuple):
    file: str
    reason: str


class FileFault(NamedTuple):
    file: str
    finding: WordedFinding


class CompareResult(NamedTuple):
    """The result of `hwcfg compare`.

    Attributes:
        comparison: How the readable reports differ.
        gpu_problems: The entries of each report's `gpu_problems`.
        faults: The faults of the GPU cards and RDMA ports in each report.
        unreadable: The files that were left out of the comparison.
    """

    comparison: Comparison
    gpu_problems: list[FileProblem]
    faults: list[FileFault]
    unreadable: list[FileProblem]

    @property
    def ok(self) -> bool:
        nodes_differ = self.comparison.differences or self.comparison.stragglers
        return not (nodes_differ or self.gpu_problems or self.faults or self.unreadable)

    def to_json(self) -> dict[str, Any]:
        return {
            "schema_version": _RESULT_SCHEMA_VERSION,
            "ok": self.ok,
            **self.comparison.to_json(),
            "gpu_problems": to_json(self.gpu_problems),
            "faults": [{"file": file, **finding.to_json()} for file, finding in self.faults],
            "unreadable": to_json(self.unreadable),
        }


def _read(file: str) -> tuple[NodeReport, Node]:
    data = read_json_object(file, limit_mib=_MAX_FILE_MIB)
    if data.get("schema_version") not in (None, *range(1, SCHEMA_VERSION + 1)):
        raise ValueError("its schema_version is unknown; a newer hwcfg may read it")
    report = NodeReport.from_json(data)
    node = Node.from_report(file, report)
    if all(value is None for value in node.traits.values()):
        raise ValueError("not a report from 'hwcfg report --json'")
    return report, node


def compare_files(files: Sequence[str]) -> CompareResult:
    """Compares the files that can be read. Raises ValueError if none can."""
    nodes, gpu_problems, faults, unreadable = [], [], [], []
    for file in files:
        try:
            report, node = _read(file)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error).removeprefix(f"{file}: ")
            unreadable.append(FileProblem(file, reason))
            continue
        nodes.append(node)
        faults += [FileFault(file, finding) for finding in faults_in(report)]
        if isinstance(problems := report.sections.get("gpu_problems"), list):
            gpu_problems += [FileProblem(file, str(problem)) for problem in problems]
    if not nodes:
        raise ValueError(f"no report can be read; {unreadable[0].file}: {unreadable[0].reason}")
    return CompareResult(compare(nodes), gpu_problems, faults, unreadable)
