"""Lists the checks of one rank. To add a check, list it here and add its text to catalogue.py."""

from collections.abc import Callable, Iterable

from hwcfg._preflight.checks import cards, gpus, host, network
from hwcfg._preflight.finding import Finding, merge_across_gpus
from hwcfg._preflight.node.snapshot import Snapshot

# Findings of the same severity are shown in this order.
_CHECKS: tuple[Callable[[Snapshot], Iterable[Finding]], ...] = (
    gpus.check_driver_answered,
    gpus.check_count,
    gpus.check_detection_problems,
    gpus.check_one_per_rank,
    gpus.check_cuda_works,
    cards.check_health_is_readable,
    cards.check_faults,
    cards.check_error_counters,
    cards.check_occupied,
    gpus.check_same_model,
    gpus.check_kernels,
    gpus.check_measurements,
    network.check_ports,
    network.check_error_counters,
    network.check_nccl_files,
    network.check_nccl_interfaces,
    network.check_nccl_adapters,
    network.check_locked_memory,
    host.check_numa,
    host.check_shared_memory,
    host.check_thread_counts,
    host.check_open_files,
    host.check_launch_blocking,
    host.check_probes_undisturbed,
)


def run_checks(snapshot: Snapshot) -> list[Finding]:
    return merge_across_gpus(finding for check in _CHECKS for finding in check(snapshot))
