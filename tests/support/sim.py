"""Simulated NVIDIA libraries, built from tests/sim against NVIDIA's own headers.

`evaluate(code, env=sim.environment([sim.H100, sim.H100]))` runs code on a machine with two H100s.
The dynamic loader reads LD_LIBRARY_PATH only at startup, so this works only for subprocesses.
"""

import functools
import hashlib
import os
import shlex
import struct
import subprocess
import sys
import tempfile
import unittest
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from support import REPOSITORY

MIB = 1 << 20
SONAMES = {"nvml": "libnvidia-ml.so.1", "driver": "libcuda.so.1", "runtime": "libcudart.so.13"}
_SOURCES = REPOSITORY / "tests" / "sim"
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    total_mib: int
    reserved_mib: int = 0
    used_mib: int = 0
    integrated: bool = False
    slices: tuple[tuple, ...] | None = None  # (profile, MiB[, SMs]); not None turns MIG on
    bus: int | None = None  # the PCI bus; by default it increases with the card's position
    handle_error: int = 0  # NVML's error code for getting the handle; CUDA then skips the card
    query_error: int = 0  # NVML's error code for every call that takes the handle
    memory_error: int = 0  # NVML's error code for the memory calls only
    device_id: int = 0  # the PCI id; no real card has 0
    units: int = 0  # the SMs that CUDA counts, and NVML too for a slice; 0 if they do not
    cores: int = 0  # the float32 lanes that NVML counts; 0 if it does not

    but = replace

    @property
    def total_bytes(self):
        """The total memory that CUDA and torch report, which excludes the driver's reserve."""
        return (self.total_mib - self.reserved_mib) * MIB


V100 = Card("Tesla V100-SXM2-16GB", (7, 0), 16384, 224)
T4 = Card("Tesla T4", (7, 5), 15360, 393)
A100 = Card("NVIDIA A100-SXM4-80GB", (8, 0), 81920, 763)
L4 = Card("NVIDIA L4", (8, 9), 23034, 512)
H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 81559, 454, device_id=0x2330)
B200 = Card("NVIDIA B200", (10, 0), 183359, 728)
RTX5090 = Card("NVIDIA GeForce RTX 5090", (12, 0), 32607, 408)
GB10 = Card("NVIDIA GB10", (12, 1), 124610, integrated=True, memory_error=3)


class Unavailable(unittest.SkipTest):
    """The libraries cannot be built here. pytest reports this as a skip."""


def uuid_of(position, slice_number=None):
    """Returns the UUID of the card at `position` in the list, or of one of its MIG slices."""
    digits = uuid.uuid5(uuid.NAMESPACE_OID, f"{position}/{slice_number}")
    return f"GPU-{digits}" if slice_number is None else f"MIG-{digits}"


def include_folder():
    if sys.platform != "linux":
        raise Unavailable("the simulated NVIDIA libraries need Linux")
    for entry in sys.path:
        folder = Path(entry, "nvidia", "cu13", "include")
        if all((folder / name).exists() for name in ("nvml.h", "cuda.h", "crt")):
            return folder
    raise Unavailable("NVIDIA's headers are not installed; the 'test' extra has them")


def compiler():
    """Returns the C compiler's command, with include paths for NVIDIA's headers and ours."""
    paths = [f"-isystem{include_folder()}", f"-I{REPOSITORY / 'csrc'}", f"-I{_SOURCES.parent}"]
    return [*shlex.split(os.environ.get("CC", "cc")), "-std=c11", "-Wall", "-Wextra", *paths]


@functools.cache
def library(part, *, without=(), defines=()):
    """Builds the simulated "nvml", "driver" or "runtime" library, and returns its path.

    Each build is alone in its folder. It does not export the symbols in `without`.
    """
    sources = sorted((_SOURCES / part).glob("*.c"))
    command = [*compiler(), "-D_GNU_SOURCE", "-O1", "-g", "-shared", "-fPIC", "-pthread"]
    command += [f"-Wl,-soname,{SONAMES[part]},-Bsymbolic", *(f"-D{name}" for name in defines)]
    linked = [str(library("driver"))] if part == "runtime" else []
    digest = hashlib.sha256(repr((command, without, linked)).encode())
    for path in [*sources, *sorted(_SOURCES.rglob("*.h"))]:
        digest.update(path.read_bytes())
    target = REPOSITORY / "build" / "sim" / f"{part}-{digest.hexdigest()[:16]}" / SONAMES[part]
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        if without:
            script = Path(folder, "exports")
            script.write_text(f"{{ global: *; local: {'; '.join(without)}; }};")
            command.append(f"-Wl,--version-script={script}")
        subprocess.run([*command, *sources, *linked, "-o", f"{folder}/library"], check=True)
        os.replace(f"{folder}/library", target)
    return target


def _describe(cards):
    """Returns the value of SIM_GPUS that sim_read_devices parses: the cards, then their slices."""

    def entry(card, position, parent, identity):
        bus = 0x18 + position if card.bus is None else card.bus
        speed = 10 * card.capability[0] + card.capability[1]
        flags = (int(card.integrated), int(card.slices is not None))
        errors = (card.handle_error, card.query_error, card.memory_error)
        model = (card.device_id, card.units, card.cores)
        sizes = (mib * MIB for mib in (card.total_mib, card.reserved_mib, card.used_mib))
        numbers = (parent, *card.capability, bus, speed, *flags, *errors, *model, *sizes)
        return f"{' '.join(map(str, numbers))} {identity} {card.name};"

    entries = [entry(card, i, -1, uuid_of(i)) for i, card in enumerate(cards)]
    for i, card in enumerate(cards):
        for j, (profile, mib, *units) in enumerate(card.slices or ()):
            part = Card(f"{card.name} MIG {profile}", card.capability, mib, bus=card.bus)
            entries.append(entry(part.but(units=sum(units)), i, i, uuid_of(i, j)))
    return "".join(entries)


def environment(
    cards,
    *,
    nvml=True,
    driver=True,
    runtime=False,
    without=(),
    faults=None,
    log=None,
    driver_version="580.82.07",
    cuda_version=13000,
    **variables,
):
    """Returns the environment variables that give a subprocess these cards.

    Pass them to support.process.environment, for which None unsets a variable.

    `nvml` and `driver` say whether those two libraries are installed. `runtime` makes copies use
    the simulated CUDA Runtime instead of NVIDIA's. `without` names symbols to leave out. `faults`
    maps a function to an error code, "hang", "crash", "slow" or "noisy". `log` is a file that
    records every call, which `calls` reads. Other keywords are environment variables.
    """
    folders = []
    for part, prefix in (("nvml", "nvml"), ("driver", "cu")):
        if nvml if part == "nvml" else driver:
            hidden = tuple(name for name in without if name.startswith(prefix))
            folders.append(library(part, without=hidden).parent)
    changes = {
        **dict.fromkeys((*_MASKS, "CUDA_DEVICE_ORDER")),
        "SIM_GPUS": _describe(cards),
        "SIM_FAULTS": "".join(f",{name}={fault}" for name, fault in (faults or {}).items()) or None,
        "SIM_LOG": log,
        "SIM_DRIVER_VERSION": driver_version,
        "SIM_CUDA_VERSION": cuda_version,
    }
    if runtime:
        folders.append(library("runtime").parent)
        changes["HWCFG_CUDART"] = library("runtime")
    changes["LD_LIBRARY_PATH"] = _search_path(*folders, os.environ.get("LD_LIBRARY_PATH"))
    return {**changes, **variables}


def _search_path(*paths):
    return os.pathsep.join(str(path) for path in paths if path)


def calls(log, function):
    """Returns the process id of each logged call to `function`."""
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [int(pid) for pid, name in map(str.split, lines) if name == function]


def elf_file(constants, elsewhere=b""):
    """Returns a minimal ELF file with `constants` in .rodata and `elsewhere` outside it."""
    names = b"\0.rodata\0.shstrtab\0"
    names_at = 64 + len(constants)
    sections = [(0, 0, 0, 0), (1, 1, 64, len(constants)), (9, 3, names_at, len(names))]
    header = struct.pack("<40sQ10xHHH", b"\x7fELF\2\1\1", names_at + len(names), 64, 3, 2)
    table = b"".join(struct.pack("<II16xQQ24x", *section) for section in sections)
    return header + constants + names + table + elsewhere


def torch_build(folder, *, cuda="13.0", hip=None, xpu=None, version="2.11.0", archs=None):
    """Writes a fake torch package, and returns the PYTHONPATH that puts it before the real one.

    The package describes a build, but cannot be imported. `archs` lists the GPU architectures in
    its binary, such as "sm_80 sm_90". If it is None, no binary is written.
    """
    package = Path(folder, "torch")
    package.mkdir(parents=True, exist_ok=True)
    (package / "__init__.py").write_text("raise ImportError('this torch is a stand-in')\n")
    (package / "version.py").write_text(
        f"from typing import Optional\n\n__version__ = {version!r}\ndebug = False\n"
        f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"
        f"xpu: Optional[str] = {xpu!r}\n"
    )
    binary = package / "lib" / ("torch_python.dll" if os.name == "nt" else "libtorch_python.so")
    binary.unlink(missing_ok=True)
    if archs is not None:
        binary.parent.mkdir(exist_ok=True)
        # As in a real wheel, the list lies among a megabyte of other strings.
        others = b"expected a tensor of this size\0N5torch8autograd4NodeE\0contiguous\0" * 8000
        binary.write_bytes(elf_file(others + archs.encode() + b"\0" + others))
    return {"PYTHONPATH": _search_path(folder, os.environ.get("PYTHONPATH"))}
