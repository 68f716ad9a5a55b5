"""Benchmarks cpu(sysroot=...): against lstopo on real dumps, and from 400 to 4,000 CPUs."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import hwcfg
from bench._fresh import peak_bytes
from bench.harness import Row, alternate, at_least, at_most, milliseconds, timed

_LARGEST_DUMPS = (
    "intel-144cpu-4socket",
    "intel-112cpu-8node",
    "ppc-power7-256cpu",
    "arm-kunpeng920-2socket",
)


def _lstopo_row(root: Path) -> Row:
    (root / "proc").mkdir(exist_ok=True)  # lstopo rejects a folder without proc/.
    lstopo = ["lstopo-no-graphics", "--input", str(root)]
    ours, peer = alternate(
        timed(partial(hwcfg.cpu, sysroot=root)),
        timed(partial(subprocess.run, lstopo, capture_output=True, check=True)),
        rounds=21,
    )
    measure = f"`cpu(sysroot=...)`, {root.name}"
    return at_least(measure, milliseconds(ours), f"lstopo {milliseconds(peer)}", peer / ours, 5)


def _scaling_rows(large: Path, small: Path) -> Iterator[Row]:
    times = [timed(partial(hwcfg.cpu, sysroot=root)) for root in (large, small)]
    many, few = alternate(*times, rounds=21)
    yield at_most(
        "4,000 CPUs: time", milliseconds(many), f"400: {milliseconds(few)}", many / few, 12
    )
    calls = [f"import hwcfg; hwcfg.cpu(sysroot={str(root)!r})" for root in (large, small)]
    many, few, bare = alternate(*(partial(peak_bytes, code) for code in (*calls, "pass")), rounds=9)
    many, few = (many - bare) / 1e6, (few - bare) / 1e6
    measure = "4,000 CPUs: memory above a bare interpreter"
    yield at_most(measure, f"{many:.1f} MB", f"400: {few:.1f} MB", many / few, 12)


def rows() -> Iterator[Row]:
    from support.roots import machine, unpack, write_files

    dumps = Path(os.environ.get("MACHINE_DUMPS", ""), "sysroots")
    with tempfile.TemporaryDirectory() as folder:
        for name in _LARGEST_DUMPS if dumps.is_dir() else ():
            yield _lstopo_row(unpack(dumps / f"{name}.tar.xz", Path(folder, name)))
        if not dumps.is_dir():
            yield Row("Against lstopo", "", "", "not run: MACHINE_DUMPS is not set", "", None)
        large, small = (
            write_files(Path(folder, str(cpus)), machine(cpus, threads=2, packages=cpus // 200))
            for cpus in (4000, 400)
        )
        yield from _scaling_rows(large, small)
