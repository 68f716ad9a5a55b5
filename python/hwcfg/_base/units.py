"""Formats numbers, sizes and lists for messages, reports and plots."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

GIB = 1 << 30


def format_gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"


def figure(value: float) -> str:
    """Formats a number with three significant digits, and never with an exponent."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def binary_size(size: float) -> str:
    unit, name = next(
        (pair for pair in ((2**30, "GiB"), (2**20, "MiB")) if size >= pair[0]), (2**10, "KiB")
    )
    return f"{round(size / unit, 0 if size >= 100 * unit else 2):g} {name}"


def decimal_size(size: float) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{figure(size / unit)} {name}"


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun, as in "1 rank" and "1,024 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cpu_list(cpus: "Iterable[int]") -> str:
    """Formats sorted CPU numbers in Linux's notation, such as 0-3,8."""
    runs: list[list[int]] = []
    for cpu in cpus:
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def short_list(names: "Sequence[str]", shown: int) -> str:
    """Joins names, and shortens a long list as in "a, b and 7 more"."""
    if len(names) <= shown + 1:
        return ", ".join(names)
    return f"{', '.join(names[:shown])} and {len(names) - shown:,} more"


def capitalized(text: str) -> str:
    """Makes words fit to start a sentence. Unlike str.capitalize(), it leaves the rest alone."""
    return text[:1].upper() + text[1:]


def duration(seconds: float) -> str:
    """Formats a time span in the unit that suits it, as in "45 s", "12 min" and "3.5 h"."""
    if seconds < 99.5:
        return f"{seconds:.{1 if seconds < 9.95 else 0}f} s"
    if seconds < 99.5 * 60:
        return f"{seconds / 60:.{1 if seconds < 9.95 * 60 else 0}f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"
