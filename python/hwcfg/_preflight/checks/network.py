"""One node's RDMA ports, and the settings and limits that decide whether NCCL can use them."""

from collections.abc import Hashable, Iterator, Sequence

from hwcfg._base.lookup import value_at
from hwcfg._gpu.software import version_numbers
from hwcfg._machine.launcher import Rank
from hwcfg._machine.rdma import RdmaPort, physical
from hwcfg._preflight.checks.cards import growth
from hwcfg._preflight.finding import Finding, found
from hwcfg._preflight.node.snapshot import Snapshot
from hwcfg._preflight.node.surroundings import NcclSetting

# How much a counter may grow in so many seconds, and whether more is only a warning. From NVIDIA's
# NVSentinel, as of December 2026.
_ALLOWED_GROWTH = {
    "link_downed": (0, 1, False),
    "local_link_integrity_errors": (0, 1, False),
    "excessive_buffer_overrun_errors": (0, 1, False),
    "rnr_nak_retry_err": (0, 1, False),
    "symbol_error": (120, 3600, False),
    "link_error_recovery": (5, 60, True),
}
# NCCL 2.29.7 keeps the carriage returns in its files, and 2.30.3 strips them.
_FIRST_NCCL_FOR_CRLF = (2, 30)


def kind_of(port: RdmaPort) -> Hashable:
    return port.model, port.board, port.link_layer


def compute_ports(ports: Sequence[RdmaPort]) -> list[RdmaPort]:
    """The ports, up or down, of the kind that carries the most.

    Nodes have slower adapters for storage and management too, and leave some of their ports unused.
    """
    capacity: dict[Hashable, int] = {}
    for port in ports:
        if port.active and port.model:
            capacity[kind_of(port)] = capacity.get(kind_of(port), 0) + (port.rate_mbps or 0)
    main = max(capacity, key=capacity.__getitem__, default=None)
    return [port for port in ports if kind_of(port) == main]


def of_ports(all_ports: list[RdmaPort]) -> Iterator[Finding]:
    """What one node's ports show without other nodes to compare them with."""
    ports = physical(all_ports)
    waiting = [p for p in ports if p.state in ("INIT", "ARMED") and p.physical_state == "LinkUp"]
    if waiting:
        yield found("rdma-port-init", ports=[port.name for port in waiting])
    compute = compute_ports(ports)
    down = [port.name for port in compute if port.state == "DOWN"]
    # Where half or more are down, they may never have had cables. Only other nodes can tell.
    broken = down if len(down) < len(compute) / 2 else []
    if broken:
        yield found("rdma-port-down", ports=broken)
    if unused := [port.name for port in ports if port.state == "DOWN" and port.name not in broken]:
        yield found("rdma-ports-unused", ports=unused)
    rates = {port.name: port.rate_mbps for port in compute if port.active and port.rate_mbps}
    if slow := [name for name, rate in rates.items() if rate < max(rates.values())]:
        yield found("rdma-rate-low", ports=slow, usual_gbps=max(rates.values()) / 1000)


def ports(snapshot: Snapshot) -> Iterator[Finding]:
    return of_ports(snapshot.latest.ports)


def _spans_nodes(rank: Rank) -> bool:
    return (rank.world_size or 1) > (rank.local_world_size or 1)


def _stays_on_this_node(rank: Rank) -> bool:
    """A check with no launcher says nothing about the job that will follow it."""
    return rank.launcher is not None and not _spans_nodes(rank)


def growing_errors(snapshot: Snapshot) -> Iterator[Finding]:
    seconds = snapshot.latest.moment - snapshot.first.moment
    earlier = {port.name: port for port in snapshot.first.ports if port.active}
    for port in snapshot.latest.ports:
        for counter, (allowed, period, mild) in _ALLOWED_GROWTH.items():
            count = growth(getattr(earlier.get(port.name), counter, None), getattr(port, counter))
            # A short burst is no rate, so the allowance is never less than a whole period's.
            if count > allowed * max(seconds / period, 1):
                finding = found("rdma-port-errors", port=port.name, counter=counter, count=count)
                yield finding._replace(lenient=mild or _stays_on_this_node(snapshot.rank))


def nccl_selects(setting: str, name: str, port: int | None = None) -> bool:
    """NCCL's lists hold prefixes, each with an optional ":port". "^" excludes, and "=" is exact."""
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    exact, setting = setting.startswith("="), setting.removeprefix("=")
    items = [item.split(":") for item in setting.split(",") if item.partition(":")[0]]
    listed = not items or any(
        (name == prefix if exact else name.startswith(prefix))
        and (port is None or not rest or not rest[0].isdecimal() or rest[0] == str(port))
        for prefix, *rest in items
    )
    return listed != excludes


def nccl_files(snapshot: Snapshot) -> Iterator[Finding]:
    version = version_numbers(value_at(snapshot.report, "software", "nccl"))
    files: dict[tuple[str, str | None], list[NcclSetting]] = {}
    for setting in snapshot.surroundings.misread_settings:
        if setting.flaw != "crlf" or version < _FIRST_NCCL_FOR_CRLF:
            files.setdefault((setting.path, setting.flaw), []).append(setting)
    for (path, flaw), settings in files.items():
        # NCCL reads a number up to its last digit, but keeps the whole of a text.
        numbers = all(setting.value.lstrip("-").isdecimal() for setting in settings)
        finding = found(f"nccl-conf-misread/{flaw}", path=path, names=[s.name for s in settings])
        yield finding._replace(lenient=flaw == "crlf" and (numbers or not version))


def nccl_interfaces(snapshot: Snapshot) -> Iterator[Finding]:
    wanted = snapshot.surroundings.environment.get("NCCL_SOCKET_IFNAME", "")
    names = snapshot.surroundings.interfaces
    # NCCL takes a value of one character for none.
    if len(wanted) > 1 and names is not None and not any(nccl_selects(wanted, n) for n in names):
        yield found("nccl-no-interface", value=wanted[:200], names=names)


def _closed_adapters(snapshot: Snapshot, active: list[RdmaPort]) -> Finding | None:
    """Why NCCL can open none of these ports, though sysfs shows them as active."""
    if active and not any(port.usable for port in active):
        return found("rdma-cannot-open", ports=[port.name for port in active])
    if active and snapshot.surroundings.has_verbs_library is False:
        return found("rdma-cannot-open/library", ports=[port.name for port in active])
    return None


def nccl_adapters(snapshot: Snapshot) -> Iterator[Finding]:
    settings, rank = snapshot.surroundings.environment, snapshot.rank
    active = [port for port in snapshot.latest.ports if port.active]
    switches = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
    off = {n: v for n, v in switches.items() if settings.get(n, "").strip().lower() == v.lower()}
    if off:
        if any(p.link_layer == "InfiniBand" for p in active) and not _stays_on_this_node(rank):
            yield from (found("infiniband-disabled", name=n, value=v) for n, v in off.items())
        return

    # Many plain Ethernet cards can do RDMA too, on networks that were never set up for it.
    meant_for_rdma = any(port.link_layer != "Ethernet" for port in active)
    closed = _closed_adapters(snapshot, active)
    if closed and (_spans_nodes(rank) or (meant_for_rdma and not _stays_on_this_node(rank))):
        yield closed._replace(lenient=not (meant_for_rdma and _spans_nodes(rank)))
    elif "health" in snapshot.report and (wanted := settings.get("NCCL_IB_HCA")):
        usable = [port for port in active if port.usable]
        if not any(nccl_selects(wanted, port.adapter or "", port.port) for port in usable):
            finding = found("nccl-no-adapter", value=wanted[:200], names=[p.name for p in usable])
            yield finding._replace(lenient=not _spans_nodes(rank))


def locked_memory(snapshot: Snapshot) -> Iterator[Finding]:
    limit = snapshot.surroundings.lockable_bytes
    uses_rdma = _spans_nodes(snapshot.rank) and any(port.active for port in snapshot.latest.ports)
    if uses_rdma and limit is not None and limit < (snapshot.memory_bytes or limit + 1):
        yield found("low-memlock", limit_bytes=limit)
