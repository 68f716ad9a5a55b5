"""Checks a node's RDMA ports, and the settings and limits that NCCL needs to use them."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from hwcfg._base.stored import value_at
from hwcfg._gpu.software import version_numbers
from hwcfg._machine.launcher import Rank
from hwcfg._machine.rdma import RdmaPort, physical_ports
from hwcfg._preflight.checks.counters import allowed_growth, growth
from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.node.snapshot import Snapshot
from hwcfg._preflight.node.surroundings import NcclSetting


class _CounterLimit(NamedTuple):
    """A port's counter may grow by `per_period` every `period_seconds`."""

    per_period: int
    period_seconds: int = 1
    only_warns: bool = False


# These are the limits of NVIDIA's NVSentinel, as of December 2026.
_COUNTER_LIMITS = {
    "link_downed": _CounterLimit(0),
    "local_link_integrity_errors": _CounterLimit(0),
    "excessive_buffer_overrun_errors": _CounterLimit(0),
    "rnr_nak_retry_err": _CounterLimit(0),
    "symbol_error": _CounterLimit(120, period_seconds=3600),
    "link_error_recovery": _CounterLimit(5, period_seconds=60, only_warns=True),
}
# NCCL 2.29.7 keeps the carriage returns in its files, and 2.30.3 strips them.
_FIRST_NCCL_FOR_CRLF = (2, 30)


def _port_type(port: RdmaPort) -> Hashable:
    return port.model, port.board, port.link_layer


def compute_ports(ports: Sequence[RdmaPort]) -> list[RdmaPort]:
    """Returns the ports, up or down, of the adapter type with the highest total bandwidth.

    A node also has slower adapters for storage and management, and leaves some ports unused.
    """
    capacity: dict[Hashable, int] = {}
    for port in ports:
        if port.active and port.model:
            capacity[_port_type(port)] = capacity.get(_port_type(port), 0) + (port.rate_mbps or 0)
    compute_type = max(capacity, key=capacity.__getitem__, default=None)
    return [port for port in ports if _port_type(port) == compute_type]


def port_faults(all_ports: list[RdmaPort]) -> Iterator[Finding]:
    """Yields the faults that a node's ports show without a comparison with other nodes."""
    ports = physical_ports(all_ports)
    waiting = [p for p in ports if p.state in ("INIT", "ARMED") and p.physical_state == "LinkUp"]
    if waiting:
        yield found("rdma-port-init", ports=[port.name for port in waiting])
    compute = compute_ports(ports)
    down = [port.name for port in compute if port.state == "DOWN"]
    # If half or more are down, they may never have been cabled. Only other nodes can show that.
    broken = down if len(down) < len(compute) / 2 else []
    if broken:
        yield found("rdma-port-down", ports=broken)
    if unused := [port.name for port in ports if port.state == "DOWN" and port.name not in broken]:
        yield found("rdma-ports-unused", ports=unused)
    rates = {port.name: port.rate_mbps for port in compute if port.active and port.rate_mbps}
    if slow := [name for name, rate in rates.items() if rate < max(rates.values())]:
        yield found("rdma-rate-low", ports=slow, usual_gbps=max(rates.values()) / 1000)


def check_ports(snapshot: Snapshot) -> Iterator[Finding]:
    return port_faults(snapshot.latest.ports)


def _spans_nodes(rank: Rank) -> bool:
    return (rank.world_size or 1) > (rank.local_world_size or 1)


def _is_single_node_job(rank: Rank) -> bool:
    """Returns False without a launcher, because the job that follows may then span nodes."""
    return rank.launcher is not None and not _spans_nodes(rank)


def check_error_counters(snapshot: Snapshot) -> Iterator[Finding]:
    """Reports the ports whose error counters grew too much during the check."""
    earlier = {port.name: port for port in snapshot.first.ports if port.active}
    for port in snapshot.latest.ports:
        for counter, limit in _COUNTER_LIMITS.items():
            count = growth(getattr(earlier.get(port.name), counter, None), getattr(port, counter))
            if count > allowed_growth(snapshot, limit.per_period, limit.period_seconds):
                finding = found("rdma-port-errors", port=port.name, counter=counter, count=count)
                yield finding.as_warning(
                    when=limit.only_warns or _is_single_node_job(snapshot.rank)
                )


def nccl_selects(setting: str, name: str, port: int | None = None) -> bool:
    """Returns True if a value of NCCL_SOCKET_IFNAME or NCCL_IB_HCA selects this device.

    The value is a comma-separated list of name prefixes, each with an optional ":port". A leading
    "^" excludes the listed devices, and a leading "=" requires exact names.
    """
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    exact, setting = setting.startswith("="), setting.removeprefix("=")
    items = [item.split(":") for item in setting.split(",") if item.partition(":")[0]]
    listed = not items or any(
        (name == prefix if exact else name.startswith(prefix))
        and (port is None or not rest or not rest[0].isdecimal() or rest[0] == str(port))
        for prefix, *rest in items
    )
    return listed != excludes


def check_nccl_files(snapshot: Snapshot) -> Iterator[Finding]:
    version = version_numbers(value_at(snapshot.report, "software", "nccl"))
    files: dict[tuple[str, str | None], list[NcclSetting]] = {}
    for setting in snapshot.surroundings.misread_settings:
        if setting.flaw != "crlf" or version < _FIRST_NCCL_FOR_CRLF:
            files.setdefault((setting.path, setting.flaw), []).append(setting)
    for (path, flaw), settings in files.items():
        # A trailing carriage return is harmless after a number, as NCCL stops at the last digit.
        all_numbers = all(setting.value.lstrip("-").isdecimal() for setting in settings)
        finding = found(f"nccl-conf-misread/{flaw}", path=path, names=[s.name for s in settings])
        yield finding.as_warning(when=flaw == "crlf" and (all_numbers or not version))


def check_nccl_interfaces(snapshot: Snapshot) -> Iterator[Finding]:
    wanted = snapshot.surroundings.environment.get("NCCL_SOCKET_IFNAME", "")
    names = snapshot.surroundings.interfaces
    # NCCL ignores a value that is only one character long.
    if len(wanted) > 1 and names is not None and not any(nccl_selects(wanted, n) for n in names):
        yield found("nccl-no-interface", value=wanted[:200], names=names)


def _cannot_open_finding(snapshot: Snapshot, active: list[RdmaPort]) -> Finding | None:
    """Returns a finding if NCCL cannot open any of these ports, which sysfs shows as active."""
    if active and not any(port.usable for port in active):
        return found("rdma-cannot-open", ports=[port.name for port in active])
    if active and snapshot.surroundings.has_verbs_library is False:
        return found("rdma-cannot-open/library", ports=[port.name for port in active])
    return None


def check_nccl_adapters(snapshot: Snapshot) -> Iterator[Finding]:
    settings, rank = snapshot.surroundings.environment, snapshot.rank
    active = [port for port in snapshot.latest.ports if port.active]
    forcing_tcp = {
        name: value
        for name, value in (("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "Socket"))
        if settings.get(name, "").strip().lower() == value.lower()
    }
    if forcing_tcp:
        if any(p.link_layer == "InfiniBand" for p in active) and not _is_single_node_job(rank):
            for name, value in forcing_tcp.items():
                yield found("infiniband-disabled", name=name, value=value)
        return

    # Many plain Ethernet cards can do RDMA too, on networks that were never set up for it.
    meant_for_rdma = any(port.link_layer != "Ethernet" for port in active)
    cannot_open = _cannot_open_finding(snapshot, active)
    if cannot_open and (_spans_nodes(rank) or (meant_for_rdma and not _is_single_node_job(rank))):
        yield cannot_open.as_warning(when=not (meant_for_rdma and _spans_nodes(rank)))
    elif snapshot.was_inspected and (wanted := settings.get("NCCL_IB_HCA")):
        usable = [port for port in active if port.usable]
        if not any(nccl_selects(wanted, port.adapter or "", port.port) for port in usable):
            finding = found("nccl-no-adapter", value=wanted[:200], names=[p.name for p in usable])
            yield finding.as_warning(when=not _spans_nodes(rank))


def check_locked_memory(snapshot: Snapshot) -> Iterator[Finding]:
    limit = snapshot.surroundings.lockable_bytes
    uses_rdma = _spans_nodes(snapshot.rank) and any(port.active for port in snapshot.latest.ports)
    if uses_rdma and limit is not None and limit < (snapshot.memory_bytes or limit + 1):
        yield found("low-memlock", limit_bytes=limit)
