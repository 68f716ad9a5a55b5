"""The lines that `hwcfg run` prints: one as soon as something is wrong, and a few at the end."""

import shlex

from hwcfg._base.printable import escaped
from hwcfg._base.units import binary_size, counted, cpu_list, figure
from hwcfg._watch.explanation import Explanation
from hwcfg._watch.finding import Finding
from hwcfg._watch.usage import GpuTotals, Usage

_JOULES_PER_WATT_HOUR = 3600


def finding_line(finding: Finding) -> str:
    return escaped(f"hwcfg: {finding.severity}: {finding.message} [{finding.id}]")


def summary_lines(explanation: Explanation, record_path: str | None) -> list[str]:
    """Returns the summary of a run. `record_path` is None if no record was kept."""
    texts = [node.outcome for node in explanation.nodes]
    if verdict := verdict_of(explanation):
        texts[-1] += f" {verdict}"
    lines = [*map(_line, texts)]
    for _, finding in (*explanation.findings, *explanation.notes):
        lines.append(finding_line(finding))
        lines += [_line(f"  {text}") for text in (*finding.stacks, finding.remedy) if text]
    for node in explanation.nodes:
        lines += map(_line, _usage_texts(node.usage))
    if record_path is not None:
        lines.append(_line(f"To read the record: hwcfg explain {_shell_quoted(record_path)}"))
    return lines


def verdict_of(explanation: Explanation) -> str:
    """Returns the sentence that follows the outcome, or "" if the findings speak for themselves."""
    if any(node.failed for node in explanation.nodes):
        is_explained = any(finding.severity == "error" for _, finding in explanation.findings)
        is_explained |= any(node.stopped_by for node in explanation.nodes)
        return "" if is_explained else "Nothing in the record explains this."
    if explanation.findings:
        return ""
    if any(node.usage.mean_cpus is None for node in explanation.nodes):
        return "Too little was recorded to check anything."
    if any(node.state != "ended" for node in explanation.nodes):
        return "No problem was found so far."
    if any(node.exit_code is None for node in explanation.nodes):
        return "Its exit status is unknown, so it may have failed."
    return "No problem was found."


def memory_words(usage: Usage) -> str:
    """Describes the peak memory against the limit."""
    peak, limit = usage.peak_memory_bytes, usage.memory_limit_bytes
    own = binary_size(usage.peak_job_bytes) if usage.peak_job_bytes else None
    if peak is None or not limit:
        return f"{own} for the job; the limit is unknown" if own else "unknown"
    if usage.memory_scope == "cgroup":
        share = percent(peak / limit)
        return f"{binary_size(peak)} of the cgroup's limit of {binary_size(limit)} ({share})"
    host = f"{binary_size(peak)} of {binary_size(limit)} ({percent(peak / limit)})"
    return f"{own or 'unknown'} for the job, and {host} for the whole host"


def cpu_words(usage: Usage) -> str:
    """Describes the average use of CPUs against the job's share of them."""
    mean, share = usage.mean_cpus, usage.cpu_share
    if mean is None:
        return "unknown"
    if not share:
        return f"{figure(mean)} CPUs on average; the job's share is unknown"
    return f"{figure(mean)} of {cpu_count(share)} on average ({percent(mean / share)})"


def cpu_count(share: float) -> str:
    return f"{share:g} CPU{'' if share == 1 else 's'}"


def gpu_words(gpu: GpuTotals) -> str:
    """Describes a GPU's peak memory, use and energy."""
    use = "unknown" if gpu.utilization is None else percent(gpu.utilization)
    energy = "unknown" if gpu.energy_joules is None else energy_words(gpu.energy_joules)
    return f"peak memory {gpu_memory_words(gpu)}, use {use}, energy {energy}"


def gpu_memory_words(gpu: GpuTotals) -> str:
    if gpu.peak_memory_bytes is None:
        return "unknown"
    total = f" of {binary_size(gpu.total_bytes)}" if gpu.total_bytes else ""
    return binary_size(gpu.peak_memory_bytes) + total


def unused_gpus_words(usage: Usage) -> str:
    """Returns a sentence about the GPUs that the job left alone, or "" if there are none."""
    unused = [gpu.gpu for gpu in usage.gpus if not gpu.used_by_job]
    if not unused:
        return ""
    if len(unused) == len(usage.gpus) > 1:
        return f"The job was not seen to use any of the {counted(len(unused), 'GPU')}."
    return f"The job was not seen to use GPU{'s' * (len(unused) > 1)} {cpu_list(unused)}."


def energy_words(joules: float) -> str:
    watt_hours = joules / _JOULES_PER_WATT_HOUR
    return f"{figure(watt_hours / 1000)} kWh" if watt_hours >= 1000 else f"{figure(watt_hours)} Wh"


def percent(fraction: float) -> str:
    return f"{fraction:.0%}"


def _usage_texts(usage: Usage) -> list[str]:
    texts = [f"Peak memory: {memory_words(usage)}.", f"CPU use: {cpu_words(usage)}."]
    for gpu in usage.gpus:
        if gpu.used_by_job:
            name = f" ({gpu.name[:64]})" if gpu.name else ""
            texts.append(f"GPU {gpu.gpu}{name}: {gpu_words(gpu)}.")
    return [*texts, *filter(None, [unused_gpus_words(usage)])]


def _line(text: str) -> str:
    return f"hwcfg: {escaped(text)}"


def _shell_quoted(path: str) -> str:
    """Quotes a path for a shell. One that cannot be printed as it is takes bash's $'...' form."""
    if escaped(path) == path:
        return shlex.quote(path)
    data = path.encode(errors="surrogateescape")
    quoted = (chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(quoted)}'"
