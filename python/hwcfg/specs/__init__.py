"""The specs of a host and one GPU, as a YAML record to keep beside benchmark results."""

import os
import platform
import re
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any

from hwcfg import _facts
from hwcfg._base import child as _child
from hwcfg._base.arguments import whole_number as _whole_number
from hwcfg._facts import host as _host
from hwcfg.specs import _amd_smi, _native
from hwcfg.specs._record import MachineSpecs, load_machine_specs

__all__ = ["MachineSpecs", "get_amdsmi_specs", "get_machine_specs", "load_machine_specs", "search"]

_ROCM_INFO = Path("/opt/rocm/.info")
_NO_AMD_SMI = "no amd-smi"
_QUERIES = {"static": ("--asic", "--vbios"), "metric": ("--mem-usage", "--clock", "--perf-level")}


def search(pattern: str, string: str) -> str | None:
    """Group 1 of a multiline search, or None."""
    match = re.search(pattern, string, re.MULTILINE)
    return match.group(1) if match else None


def get_amdsmi_specs(
    devicenum: int = 0, amd_smi_path: str | os.PathLike[str] = "amd-smi"
) -> dict[str, Any]:
    """What amd-smi says of one GPU, with None for each fact that it does not give.

    The keys are gpuid, market_name, vbios_version, vram (bytes), performance_level, system_clk and
    memory_clk.
    """
    number = _whole_number("devicenum", devicenum, minimum=0)
    if not isinstance(amd_smi_path, str | os.PathLike):
        raise TypeError(f"amd_smi_path must be a path, not {type(amd_smi_path).__name__}")
    program = os.fspath(amd_smi_path)
    outputs = dict.fromkeys(_QUERIES, b"")
    # Callers' tests patch shutil.which and subprocess.run through this module, and their results
    # have only stdout and returncode.
    for query, options in _QUERIES.items() if shutil.which(program) else ():
        try:
            done = subprocess.run(
                [program, query, "-g", str(number), *options, "--json"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                timeout=_child.deadline(),
            )
        except (OSError, subprocess.SubprocessError):
            break
        if done.returncode == 0:
            outputs[query] = done.stdout
    return _amd_smi.decode(outputs["static"], outputs["metric"], number)


def get_machine_specs(
    devicenum: int, amd_smi_path: str | os.PathLike[str] = "amd-smi"
) -> MachineSpecs:
    """This host and GPU `devicenum`, as amd-smi or nvidia-smi counts: masks do not apply."""
    gpu = get_amdsmi_specs(devicenum, amd_smi_path)
    if all(value is None for value in gpu.values()):
        gpu = _native.describe(int(devicenum))
    return MachineSpecs(
        hostname=os.environ.get("NODE_NAME") or socket.gethostname(),
        cpu=_facts.cpu().name or "",
        kernel=_host.host().os_release or "",
        ram=_gib(_facts.memory().total_bytes),
        distro=_distro(),
        rocmversion=_rocm_version(),
        vbios=gpu.get("vbios_version") or _NO_AMD_SMI,
        gpuid=gpu.get("gpuid") or _NO_AMD_SMI,
        deviceinfo=gpu.get("market_name") or _NO_AMD_SMI,
        vram=_gib(gpu.get("vram") or 0),
        perflevel=gpu.get("performance_level") or _NO_AMD_SMI,
        mclk=gpu.get("memory_clk") or "",
        sclk=gpu.get("system_clk") or "",
    )


def _gib(size: int | None) -> str:
    return "" if size is None else f"{size / 2**30:.2f} GiB"


def _distro() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except (OSError, ValueError):
        return ""


def _rocm_version() -> str:
    for name in ("version-utils", "version"):
        try:
            return (_ROCM_INFO / name).read_text(encoding="utf-8", errors="replace").strip()
        except OSError:
            continue
    return "rocm info not available"
