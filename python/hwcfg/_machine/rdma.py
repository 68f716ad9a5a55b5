"""The ports of the InfiniBand, RoCE and EFA adapters."""

import sys
from typing import NamedTuple

from hwcfg import _core


class RdmaPort(NamedTuple):
    """One port. A fact that is unknown is None.

    Attributes:
        adapter, port: Such as "mlx5_0" and 1.
        model, board: The adapter's chip and board, such as "MT4129" and "MT_0000000838".
        state: "ACTIVE", "INIT", "ARMED" or "DOWN".
        physical_state: Such as "LinkUp", "Polling" or "Disabled".
        link_layer: "InfiniBand", "Ethernet" (RoCE) or "EFA".
        rate_mbps: The link's rate, which is meaningless while the port is down.
        virtual_function: Whether the adapter is an SR-IOV virtual function.
        can_open: Whether this process may open the adapter's file in /dev/infiniband.
        link_downed, local_link_integrity_errors, excessive_buffer_overrun_errors, symbol_error,
        link_error_recovery, rnr_nak_retry_err: The kernel's counters of these names. They are
            running totals, so only an increase indicates a current fault.
    """

    adapter: str | None = None
    port: int | None = None
    model: str | None = None
    board: str | None = None
    state: str | None = None
    physical_state: str | None = None
    link_layer: str | None = None
    rate_mbps: int | None = None
    virtual_function: bool | None = None
    can_open: bool | None = None
    link_downed: int | None = None
    local_link_integrity_errors: int | None = None
    excessive_buffer_overrun_errors: int | None = None
    symbol_error: int | None = None
    link_error_recovery: int | None = None
    rnr_nak_retry_err: int | None = None

    @property
    def name(self) -> str:
        """The port's name in NCCL_IB_HCA, such as "mlx5_0:1"."""
        return f"{self.adapter}:{self.port}"

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def usable(self) -> bool:
        """Whether the port is active and this process is not known to lack access to it."""
        return self.active and self.can_open is not False


def rdma_ports(root: object = None) -> list[RdmaPort]:
    """Returns the ports of this machine or of a resolved sysroot, mlx5_2 before mlx5_10."""
    found = _core.rdma_ports(root) if root is not None or sys.platform == "linux" else []
    ports = (RdmaPort(**facts) for facts in found)
    return sorted(ports, key=lambda port: (len(port.name), port.name))


def physical_ports(ports: list[RdmaPort]) -> list[RdmaPort]:
    """Drops virtual functions, which come and go with other jobs, unless no port would remain."""
    return [port for port in ports if not port.virtual_function] or ports
