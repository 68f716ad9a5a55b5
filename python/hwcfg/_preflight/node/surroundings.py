"""Reads the environment variables, limits and network interfaces that a job would start with."""

import codecs
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hwcfg import _core
from hwcfg._base.user_files import read_bytes

_CAP_IPC_LOCK = 14


class NcclSetting(NamedTuple):
    """One setting in an NCCL configuration file, as its author intended it.

    Attributes:
        flaw: Why NCCL reads the line differently, if it does. "crlf" is a carriage return, which
            NCCL may leave in the value. "bom" is a byte-order mark, which NCCL takes as part of the
            name. "utf-16" is the file's encoding.
    """

    path: str
    name: str
    value: str
    flaw: str | None = None


class Surroundings(NamedTuple):
    """The process's settings and limits. None means unlimited, or that the value is unknown.

    Attributes:
        environment: The settings in NCCL's files, overridden by the environment variables.
        misread_settings: The settings in NCCL's files that have a flaw.
        interfaces: The names of the network interfaces that NCCL can choose from.
        has_verbs_library: Whether libibverbs can be loaded.
        lockable_bytes: How much memory this process may lock.
        open_files, max_open_files: The soft and hard limits on open files.
    """

    environment: dict[str, str]
    misread_settings: Sequence[NcclSetting] = ()
    interfaces: list[str] | None = None
    has_verbs_library: bool | None = None
    lockable_bytes: int | None = None
    open_files: int | None = None
    max_open_files: int | None = None


def _settings_in(path: str) -> Iterator[NcclSetting]:
    contents = read_bytes(path, limit_mib=1)
    is_utf16 = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for line in contents.decode("utf-16" if is_utf16 else "utf-8", "replace").split("\n"):
        name, equals, value = line.removeprefix("\ufeff").removesuffix("\r").partition("=")
        flaws = {"utf-16": is_utf16, "bom": line.startswith("\ufeff"), "crlf": line.endswith("\r")}
        if equals and name.startswith("NCCL_"):
            flaw = next(filter(flaws.__getitem__, flaws), None)
            yield NcclSetting(path=path, name=name, value=value, flaw=flaw)


def _nccl_settings() -> list[NcclSetting]:
    """Returns the settings from NCCL's files that take effect.

    NCCL prefers an environment variable, then the user's file, then the system's file.
    """
    settings: dict[str, NcclSetting] = {}
    user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in filter(os.path.isfile, (user_file, "/etc/nccl.conf")):
        with contextlib.suppress(OSError, ValueError):
            for setting in _settings_in(path):
                settings.setdefault(setting.name, setting)
    return [setting for name, setting in settings.items() if name not in os.environ]


def _interfaces(family: str) -> list[str] | None:
    """Lists the interfaces with an address of `family`, which is NCCL_SOCKET_FAMILY's value."""
    addresses, ip_version = _core.interfaces(), {"AF_INET": 4, "AF_INET6": 6}.get(family)
    if addresses is None:
        return None
    return [*dict.fromkeys(name for name, version in addresses if ip_version in (None, version))]


def _may_lock_any_amount() -> bool:
    """Containers for RDMA are commonly given this capability in place of a higher limit."""
    for line in (_core.read_file(None, "proc/self/status") or b"").splitlines():
        if line.startswith(b"CapEff:"):
            return bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
    return False


def _limits() -> dict[str, int | None]:
    if sys.platform == "win32":
        return {}
    import resource

    lockable = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    limits = {"open_files": files[0], "max_open_files": files[1]}
    limits |= {} if _may_lock_any_amount() else {"lockable_bytes": lockable}
    return {name: value for name, value in limits.items() if value != resource.RLIM_INFINITY}


def read() -> Surroundings:
    settings, limits = _nccl_settings(), _limits()
    environment = {setting.name: setting.value for setting in settings} | dict(os.environ)
    return Surroundings(
        environment=environment,
        misread_settings=[setting for setting in settings if setting.flaw],
        interfaces=_interfaces(environment.get("NCCL_SOCKET_FAMILY", "")),
        has_verbs_library=_core.has_verbs_library(),
        lockable_bytes=limits.get("lockable_bytes"),
        open_files=limits.get("open_files"),
        max_open_files=limits.get("max_open_files"),
    )
