"""The variables, limits and network interfaces that a job would start with."""

import contextlib
import os
import socket
import sys

from hwcfg._base import Record
from hwcfg._base.user_files import read_bytes

_CAP_IPC_LOCK = 14


class Surroundings(Record):
    """None is a limit that does not exist, or a list that cannot be read.

    Attributes:
        environment: The variables, over the settings in NCCL's files.
        interfaces: The names of the network interfaces.
        lockable_bytes: How much memory this process may lock.
        open_files, most_open_files: The soft and hard limits on open files.
    """

    environment: dict[str, str]
    interfaces: list[str] | None = None
    lockable_bytes: int | None = None
    open_files: int | None = None
    most_open_files: int | None = None


def _nccl_settings() -> dict[str, str]:
    """NCCL reads the user's file and then the system's, and keeps the first value that it meets."""
    settings: dict[str, str] = {}
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in filter(os.path.isfile, (own, "/etc/nccl.conf")):
        with contextlib.suppress(OSError, ValueError):
            for line in read_bytes(path, limit_mib=1).decode("utf-8-sig", "replace").splitlines():
                name, equals, value = line.partition("=")
                if equals and name.startswith("NCCL_"):
                    settings.setdefault(name, value)
    return settings


def _may_lock_any_amount() -> bool:
    """Containers for RDMA are commonly given this capability in place of a higher limit."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"CapEff:"):
                return bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
    return False


def _limits() -> dict[str, int | None]:
    if sys.platform == "win32":
        return {}
    import resource

    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    limits = {"open_files": files[0], "most_open_files": files[1]}
    limits |= {} if _may_lock_any_amount() else {"lockable_bytes": lockable}
    return {name: value for name, value in limits.items() if value != resource.RLIM_INFINITY}


def read() -> Surroundings:
    try:
        interfaces = [name for _, name in socket.if_nameindex()]
    except OSError:
        interfaces = None
    environment = _nccl_settings() | dict(os.environ)
    return Surroundings(environment=environment, interfaces=interfaces, **_limits())
