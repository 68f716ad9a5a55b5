"""Records a capture: a copy of the files that detection reads, which another machine can replay.

Anything that would identify the machine or its user is removed or replaced by an alias.
"""

import os
import re
from pathlib import Path
from typing import Any

from hwcfg import _core
from hwcfg._base.version import VERSION
from hwcfg._gpu import diagnosis, other_accelerators, survey, topology
from hwcfg._gpu.records import Gpu
from hwcfg._machine import facts
from hwcfg._machine.pci import public_name
from hwcfg._machine.sysroot import CAPTURE_FORMAT, CAPTURE_VERSION
from hwcfg._report import health

_MOUNT_TABLES = ("proc/self/mountinfo", "proc/self/mounts", "proc/mounts")
_PUBLIC_MOUNT_POINT = re.compile(r"/sys/fs/cgroup(/[a-z0-9_,]+)?|/dev/(shm|cpuset)|/proc/meminfo")
_KEPT_MOUNTS = ("/dev/shm", "/proc/meminfo")
_KEPT_STATUS = re.compile(
    r"^(?:Cpus_allowed|Mems_allowed_list|VmSize|VmData|RssAnon|RssShmem).*\n", re.MULTILINE
)
_KEPT_CGROUP_NAMES = ("", "..", "docker")
# An alias keeps these parts of a cgroup's name, because csrc/decode/virtualization.c recognizes a
# container by them, and slurm.c a job step.
_CGROUP_MARKER = re.compile(r"kubepods|libpod-|^docker-|^lxc|^step_")
_SERIAL_LINE = re.compile(r"^(serial|ppin|unique_id|hive_id)\b.*\n?", re.IGNORECASE | re.MULTILINE)
_S390_SERIAL = re.compile(r"(?<=identification = )\w+")
_PCI_ADDRESS = r"[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.\d"
# The folder entries that detection looks for. In a folder that lists adapters it reads every entry.
_KEPT_ENTRY = re.compile(rf"[a-z]*\d+|{_PCI_ADDRESS}|\w+_err_count")
_ADAPTER_FOLDER = re.compile(r"sys/class/infiniband(/[^/]+/device/net)?")
# Only these components of a symlink's target are kept, because Hyper-V puts GUIDs in the others.
_PCI_NAME = re.compile(rf"pci[0-9a-f]+:[0-9a-f]{{2}}|{_PCI_ADDRESS}")


class _Aliases:
    """Replaces identifying names with aliases, and maps the aliases back.

    Cgroups are named after pods, jobs, users and hosts, and adapters can be named after their GUID.
    """

    def __init__(self) -> None:
        self._aliases: dict[str, str] = {}

    def _cgroup_alias(self, name: str) -> str:
        if name in _KEPT_CGROUP_NAMES:
            return name
        marker = _CGROUP_MARKER.search(name)
        new_alias = f"{marker[0] if marker else ''}_group{len(self._aliases) + 1}"
        return self._aliases.setdefault(name, new_alias)

    def anonymize_path(self, path: str) -> str:
        return "/".join(map(self._cgroup_alias, path.split("/")))

    def adapter_alias(self, name: str) -> str:
        alias = public_name(name)
        if alias == name:
            return name
        if alias in self._aliases.values():
            alias += f"-{len(self._aliases)}"
        return self._aliases.setdefault(name, alias)

    def original_path(self, path: str) -> str:
        names = {alias: name for name, alias in self._aliases.items()}
        return "/".join(names.get(part, part) for part in path.split("/"))


def _unescape_mount_path(path: str) -> str:
    """Decodes the octal escapes that mount tables use for spaces and other special characters."""
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


class _Recorder:
    """A file system root for the C code that records everything read through it.

    The C code receives the anonymized text, so the paths that it asks for next contain aliases.
    """

    def __init__(self, root: Path, extra_files: dict[str, str]) -> None:
        self._root = root
        self._aliases = _Aliases()
        self.files = dict(extra_files)
        self.folders: dict[str, list[str]] = {}
        self.links: dict[str, str] = {}

    def _real_path(self, path: str) -> Path:
        return self._root / self._aliases.original_path(path)

    def _anonymized_mount(self, line: str) -> str:
        """Returns a mount's line in mountinfo's format, or "" if detection ignores the mount."""
        words = line.split()
        if "-" in words[6:-1]:  # The line comes from mountinfo.
            root, point, kind, options = *words[3:5], words[words.index("-", 6) + 1], words[-1]
        elif len(words) >= 4:  # The line comes from the older table, mounts.
            root, point, kind, options = "/", *words[1:4]
        else:
            return ""
        if kind not in ("cgroup", "cgroup2", "cpuset") and point not in _KEPT_MOUNTS:
            return ""
        if not _PUBLIC_MOUNT_POINT.fullmatch(point):
            point = self._aliases.anonymize_path(_unescape_mount_path(point))
        kept = [option for option in options.split(",") if re.fullmatch(r"\w+|size=\w+", option)]
        root = self._aliases.anonymize_path(_unescape_mount_path(root))
        return f"0 0 0:0 {root} {point} rw - {kind} none {','.join(kept) or 'rw'}\n"

    def _anonymized_text(self, path: str, text: str) -> str:
        if path in _MOUNT_TABLES:
            # The text must not be empty, or detection would fall back to the next mount table.
            return "".join(map(self._anonymized_mount, text.splitlines())) or "\n"
        if path in ("proc/self/cgroup", "proc/self/cpuset"):
            return re.sub(r"/.*", lambda group: self._aliases.anonymize_path(group[0]), text)
        if path == "proc/self/status":
            return "".join(_KEPT_STATUS.findall(text))
        if path.endswith("/uevent"):
            return "".join(re.findall(r"^DRIVER=.*\n", text, re.MULTILINE))
        if path in ("run/.containerenv", ".dockerenv"):
            return ""
        return _S390_SERIAL.sub("0", _SERIAL_LINE.sub("", text))

    def read(self, path: bytes) -> bytes | None:
        name = path.decode()
        if name not in self.files:
            try:
                contents = self._real_path(name).read_bytes()
            except OSError:
                return None
            self.files[name] = self._anonymized_text(name, os.fsdecode(contents))
        return self.files[name].encode(errors="replace")

    def link(self, path: bytes) -> bytes | None:
        try:
            target = os.readlink(self._real_path(path.decode()))
        except OSError:
            return None
        kept = self.links[path.decode()] = "/".join(filter(_PCI_NAME.fullmatch, target.split("/")))
        return kept.encode()

    def list(self, path: bytes) -> list[bytes] | None:
        name = path.decode()
        try:
            entries = sorted(filter(str.isprintable, os.listdir(self._real_path(name))))
        except OSError:
            return None
        if _ADAPTER_FOLDER.fullmatch(name):
            self.folders[name] = [*map(self._aliases.adapter_alias, entries)]
        elif name == "dev/infiniband":
            # A replay cannot test permissions, so devices that cannot be opened are left out.
            allowed = (
                e for e in entries if os.access(self._real_path(name) / e, os.R_OK | os.W_OK)
            )
            self.folders[name] = [*filter(_KEPT_ENTRY.fullmatch, allowed)]
        elif name == "dev":
            self.folders[name] = [entry for entry in entries if entry == "dxg"]
        else:
            self.folders[name] = [*filter(_KEPT_ENTRY.fullmatch, entries)]
        return [entry.encode() for entry in self.folders[name]]


def _own_status() -> list[str]:
    return _KEPT_STATUS.findall(os.fsdecode(_core.read_file(None, "proc/self/status") or b""))


def _facts_as_files() -> dict[str, str]:
    """Returns, as files, the facts that live detection gets from CPUID, syscalls and variables."""
    leaves, words = _core.registers()
    leaf_line = "0x{:08x} 0x{:02x}: eax=0x{:08x} ebx=0x{:08x} ecx=0x{:08x} edx=0x{:08x}\n"
    affinity = ",".join(map(str, facts.cpu().affinity or ()))
    status = [line for line in _own_status() if not line.startswith("Cpus")]
    return {
        "hwcfg/cpuid": "".join(leaf_line.format(*leaf) for leaf in leaves),
        **{f"hwcfg/{name}": f"{word:x}\n" for name, word in words.items()},
        "hwcfg/shm_bytes": f"{facts.memory().shm_bytes or ''}\n",
        "hwcfg/slurm_grant_bytes": f"{_core.slurm_grant() or ''}\n",
        "proc/self/status": "".join((f"Cpus_allowed_list:\t{affinity}\n", *status)),
        "proc/sys/kernel/arch": f"{os.uname().machine}\n",
        "proc/sys/kernel/osrelease": f"{os.uname().release}\n",
    }


def record(root: Path, extra_files: dict[str, str], gpus: tuple[Gpu, ...] = ()) -> dict[str, Any]:
    """Runs detection on the files under `root`, and returns a capture of what it read.

    Args:
        root: The folder that contains proc/ and sys/.
        extra_files: The text of further files, by path. They override those under `root`.
        gpus: GPUs that the files alone do not reveal. Their PCI paths are recorded too.
    """
    recorder = _Recorder(root, extra_files)
    _core.cpu(recorder, None)
    _core.memory(recorder)
    _core.host(recorder, None)
    _core.cpu_layout(recorder)
    _core.cpuset(recorder)
    health.replay(recorder)
    other_accelerators.read_files_for_capture(recorder)
    for listed in (survey.replay(recorder), gpus):
        topology.section(listed, recorder)
    return {
        "format": CAPTURE_FORMAT,
        "version": CAPTURE_VERSION,
        "written_by": f"hwcfg {VERSION}",
        "files": dict(sorted(recorder.files.items())),
        "folders": dict(sorted(recorder.folders.items())),
        "links": dict(sorted(recorder.links.items())),
    }


def this_machine() -> dict[str, Any]:
    """Returns a capture of this machine."""
    found = survey.Survey()
    extra_files = _facts_as_files() | health.for_capture(found)
    return record(Path("/"), extra_files, found.gpus) | diagnosis.for_capture(found)
