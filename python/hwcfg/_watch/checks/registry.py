"""Lists the checks, and runs them."""

from collections.abc import Callable, Iterable, Sequence

from hwcfg._watch.checks import (
    cpu,
    deaths,
    gpu_health,
    gpus,
    loader,
    memory,
    oom,
    remote,
    space,
    stall,
    straggler,
)
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import Record
from hwcfg._watch.roles import Roles

Check = Callable[[Record, Roles], Iterable[Finding]]
# These run as soon as a process dies or a limit comes closer.
URGENT_CHECKS: tuple[Check, ...] = (
    oom.check_oom_kills,
    deaths.check_deaths,
    memory.check_memory_running_out,
    memory.check_copy_on_write,
    space.check_shared_memory,
    space.check_disks,
    space.check_open_files,
    gpu_health.check_gpu_health,
)
CHECKS: tuple[Check, ...] = (
    *URGENT_CHECKS,
    cpu.check_cpus,
    loader.check_input_bound,
    straggler.check_straggler,
    gpus.check_gpu_straggler,
    gpus.check_gpu_idle,
    gpus.check_granted_gpus,
    stall.check_stall,
    remote.check_remote,
)


def findings_of(record: Record, checks: Sequence[Check] = CHECKS) -> list[Finding]:
    if not record.samples:
        return []
    roles = Roles(record)
    return [finding for check in checks for finding in check(record, roles)]
