"""The specs of a host and one GPU, as a YAML record to keep beside benchmark results."""

import contextlib
import os
import platform
import re
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any

from hwcfg._base import child
from hwcfg._base.arguments import whole_number
from hwcfg._base.user_files import StrPath
from hwcfg._machine import facts, host
from hwcfg.specs import _amd_smi, _native
from hwcfg.specs._record import MachineSpecs, load_machine_specs

__all__ = ["MachineSpecs", "get_amdsmi_specs", "get_machine_specs", "load_machine_specs", "search"]

_ROCM_INFO = Path("/opt/rocm/.info")
_NO_AMD_SMI = "no amd-smi"


def search(pattern: str, string: str) -> str | None:
    r"""Searches text, with ^ and $ matching at each line.

    Args:
        pattern: A regular expression with at least one group.
        string: The text to search.

    Returns:
        Group 1 of the first match, or None.

    Example:
        >>> from hwcfg import specs
        >>> specs.search(r"^b=(\d)$", "a=1\nb=2")
        '2'
    """
    match = re.search(pattern, string, re.MULTILINE)
    return match.group(1) if match else None


def _validate_arguments(devicenum: int, amd_smi_path: StrPath) -> tuple[int, str]:
    number = whole_number("devicenum", devicenum, minimum=0)
    if not isinstance(amd_smi_path, str | os.PathLike):
        raise TypeError(f"amd_smi_path must be a path, not {type(amd_smi_path).__name__}")
    return number, os.fspath(amd_smi_path)


def _run_amd_smi(program: str, query: str, number: int, *options: str) -> bytes | None:
    """Runs one amd-smi query and returns its output, or None if it exits with an error."""
    arguments = [program, query, "-g", str(number), *options, "--json"]
    done = child.run_command(arguments, timeout=child.deadline())
    return done.stdout if done.returncode == 0 else None


def get_amdsmi_specs(devicenum: int = 0, amd_smi_path: StrPath = "amd-smi") -> dict[str, Any]:
    """Reads one GPU's specs from amd-smi. Each amd-smi call times out after HWCFG_GPU_TIMEOUT.

    Args:
        devicenum: The GPU's index in amd-smi.
        amd_smi_path: The name or path of the amd-smi program.

    Returns:
        A dict with the keys gpuid, market_name, vbios_version, vram (bytes), performance_level,
        system_clk and memory_clk. A value is None if amd-smi does not report it. All are None if
        amd-smi is not installed, fails or hangs.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `devicenum` is negative.

    Example:
        >>> from hwcfg import specs
        >>> print(specs.get_amdsmi_specs(0, "/no/such/amd-smi")["vram"])
        None
    """
    number, program = _validate_arguments(devicenum, amd_smi_path)
    static = metric = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        static = _run_amd_smi(program, "static", number, "--asic", "--vbios")
        metric = _run_amd_smi(program, "metric", number, "--mem-usage", "--clock", "--perf-level")
        if metric is None:  # in a virtual machine amd-smi has no --perf-level
            metric = _run_amd_smi(program, "metric", number, "--mem-usage", "--clock")
    return _amd_smi.decode(static or b"", metric or b"", number)


def get_machine_specs(devicenum: int, amd_smi_path: StrPath = "amd-smi") -> MachineSpecs:
    """The specs of this host and one of its GPUs, from amd-smi, or else from sysfs or NVML.

    Args:
        devicenum: The GPU's index in amd-smi or nvidia-smi. Variables such as CUDA_VISIBLE_DEVICES
            do not affect it.
        amd_smi_path: The name or path of the amd-smi program.

    Returns:
        The specs. If there is no such GPU, its fields are "no amd-smi", "0.00 GiB" or "".

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `devicenum` is negative.

    Example:
        >>> from hwcfg import specs
        >>> specs.get_machine_specs(0).vram
        '... GiB'
    """
    number, program = _validate_arguments(devicenum, amd_smi_path)
    gpu = get_amdsmi_specs(number, program) if shutil.which(program) else {}
    if all(value is None for value in gpu.values()):
        gpu = _native.read_gpu_specs(number)
    return MachineSpecs(
        hostname=os.environ.get("NODE_NAME") or socket.gethostname(),
        cpu=facts.cpu().name or "",
        kernel=host.host().os_release or "",
        ram=_format_gib(facts.memory().total_bytes),
        distro=_distro(),
        rocmversion=_rocm_version(),
        vbios=gpu.get("vbios_version") or _NO_AMD_SMI,
        gpuid=gpu.get("gpuid") or _NO_AMD_SMI,
        deviceinfo=gpu.get("market_name") or _NO_AMD_SMI,
        vram=_format_gib(gpu.get("vram") or 0),
        perflevel=gpu.get("performance_level") or _NO_AMD_SMI,
        mclk=gpu.get("memory_clk") or "",
        sclk=gpu.get("system_clk") or "",
    )


def _format_gib(size: int | None) -> str:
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
