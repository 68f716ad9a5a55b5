"""Records the files that detection reads, less what would identify the machine or its user."""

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
_KEPT_GROUP_NAMES = ("", "..", "docker")
# The words by which csrc/decode/virtualization.c knows a container, and slurm.c a job's step.
_GROUP_MARK = re.compile(r"kubepods|libpod-|^docker-|^lxc|^step_")
_SERIAL_LINE = re.compile(r"^(serial|ppin|unique_id|hive_id)\b.*\n?", re.IGNORECASE | re.MULTILINE)
_S390_SERIAL = re.compile(r"(?<=identification = )\w+")
_PCI_ADDRESS = r"[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.\d"
# The entries that detection looks for in a folder. In those of adapters, it takes any name.
_KEPT_ENTRY = re.compile(rf"[a-z]*\d+|{_PCI_ADDRESS}|\w+_err_count")
_ADAPTER_FOLDER = re.compile(r"sys/class/infiniband(/[^/]+/device/net)?")
# All that is kept of a link's target. Hyper-V names the buses above the PCI ones by GUID.
_PCI_NAME = re.compile(rf"pci[0-9a-f]+:[0-9a-f]{{2}}|{_PCI_ADDRESS}")


class _Aliases:
    """Replaces names: control groups have those of pods, jobs, users and hosts."""

    def __init__(self) -> None:
        self._aliases: dict[str, str] = {}

    def _alias(self, name: str) -> str:
        if name in _KEPT_GROUP_NAMES:
            return name
        mark = _GROUP_MARK.search(name)
        fresh = f"{mark[0] if mark else ''}_group{len(self._aliases) + 1}"
        return self._aliases.setdefault(name, fresh)

    def hide(self, path: str) -> str:
        return "/".join(map(self._alias, path.split("/")))

    def adapter(self, name: str) -> str:
        alias = public_name(name)
        if alias == name:
            return name
        if alias in self._aliases.values():
            alias += f"-{len(self._aliases)}"
        return self._aliases.setdefault(name, alias)

    def reveal(self, path: str) -> str:
        names = {alias: name for name, alias in self._aliases.items()}
        return "/".join(names.get(part, part) for part in path.split("/"))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


class _Recorder:
    """A root for the C code, which gets the cleaned text and so asks for the cleaned paths."""

    def __init__(self, root: Path, given: dict[str, str]) -> None:
        self._root = root
        self._aliases = _Aliases()
        self.files = dict(given)
        self.folders: dict[str, list[str]] = {}
        self.links: dict[str, str] = {}

    def _real(self, path: str) -> Path:
        return self._root / self._aliases.reveal(path)

    def _mount(self, line: str) -> str:
        """The line in mountinfo's layout, or nothing unless detection looks for it."""
        words = line.split()
        if "-" in words[6:-1]:
            root, point, kind, options = *words[3:5], words[words.index("-", 6) + 1], words[-1]
        elif len(words) >= 4:
            root, point, kind, options = "/", *words[1:4]
        else:
            return ""
        if kind not in ("cgroup", "cgroup2", "cpuset") and point not in _KEPT_MOUNTS:
            return ""
        if not _PUBLIC_MOUNT_POINT.fullmatch(point):
            point = self._aliases.hide(_unescaped(point))
        kept = [option for option in options.split(",") if re.fullmatch(r"\w+|size=\w+", option)]
        root = self._aliases.hide(_unescaped(root))
        return f"0 0 0:0 {root} {point} rw - {kind} none {','.join(kept) or 'rw'}\n"

    def _cleaned(self, path: str, text: str) -> str:
        if path in _MOUNT_TABLES:
            # Never empty, or the next table would be read in its place.
            return "".join(map(self._mount, text.splitlines())) or "\n"
        if path in ("proc/self/cgroup", "proc/self/cpuset"):
            return re.sub(r"/.*", lambda group: self._aliases.hide(group[0]), text)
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
                contents = self._real(name).read_bytes()
            except OSError:
                return None
            self.files[name] = self._cleaned(name, os.fsdecode(contents))
        return self.files[name].encode(errors="replace")

    def link(self, path: bytes) -> bytes | None:
        try:
            target = os.readlink(self._real(path.decode()))
        except OSError:
            return None
        kept = self.links[path.decode()] = "/".join(filter(_PCI_NAME.fullmatch, target.split("/")))
        return kept.encode()

    def list(self, path: bytes) -> list[bytes] | None:
        name = path.decode()
        try:
            entries = sorted(filter(str.isprintable, os.listdir(self._real(name))))
        except OSError:
            return None
        if _ADAPTER_FOLDER.fullmatch(name):
            self.folders[name] = [*map(self._aliases.adapter, entries)]
        elif name == "dev/infiniband":
            # A replay cannot try a device, so one that is denied is left out.
            allowed = (e for e in entries if os.access(self._real(name) / e, os.R_OK | os.W_OK))
            self.folders[name] = [*filter(_KEPT_ENTRY.fullmatch, allowed)]
        elif name == "dev":
            self.folders[name] = [entry for entry in entries if entry == "dxg"]
        else:
            self.folders[name] = [*filter(_KEPT_ENTRY.fullmatch, entries)]
        return [entry.encode() for entry in self.folders[name]]


def _own_status() -> list[str]:
    try:
        return _KEPT_STATUS.findall(os.fsdecode(Path("/proc/self/status").read_bytes()))
    except OSError:
        return []


def _system_calls() -> dict[str, str]:
    """What live detection asks of the CPU, the kernel and the environment, as files to replay."""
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


def record(root: Path, given: dict[str, str], gpus: tuple[Gpu, ...] = ()) -> dict[str, Any]:
    """A capture of the files under `root`, with those `given` laid over them.

    `gpus` are any that the files do not show, whose places in the PCI tree are to be kept too.
    """
    recorder = _Recorder(root, given)
    _core.cpu(recorder, None)
    _core.memory(recorder)
    _core.host(recorder, None)
    _core.cpu_layout(recorder)
    _core.cpuset(recorder)
    health.replay(recorder)
    other_accelerators.read_facts(recorder)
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
    found = survey.Survey()
    given = _system_calls() | health.for_capture(found)
    return record(Path("/"), given, found.gpus) | diagnosis.for_capture(found)
