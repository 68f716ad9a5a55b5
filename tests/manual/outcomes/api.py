"""Checks the results of the examples in docs/api.md against the kernel and torch."""

import ast
import os
import platform
import socket
import sys
from pathlib import Path


def _proc_field(file, name):
    lines = Path("/proc", file).read_text().splitlines()
    return next((line.partition(":")[2] for line in lines if line.startswith(name)), "").split()


def facts(recipe):
    assert 1 <= recipe.threads <= os.cpu_count()
    threads, room, has_amx = recipe.output.split()
    assert (int(threads), int(room)) == (recipe.threads, recipe.room)
    if sys.platform == "linux":
        assert recipe.threads <= len(os.sched_getaffinity(0))
        assert 0 < recipe.room <= 1024 * int(_proc_field("meminfo", "MemTotal")[0])
        assert has_amx == str("amx_bf16" in _proc_field("cpuinfo", "flags"))


def launchers(recipe):
    """scripts/launcher_check.sh runs the same lines under real launchers."""
    import torch

    assert recipe.output.startswith(f"rank 0 of 1 trains on {recipe.here.device}\n")
    assert recipe.model.device.type == torch.device(recipe.here.device).type
    assert recipe.trainer.state.epoch == 2 * 16 / len(recipe.data)
    assert recipe.hwcfg.launch() == recipe.here


def the_report(recipe):
    data = recipe.data
    assert data["cpu"]["logical_processors"] == os.cpu_count()
    assert data["platform"]["python"] == platform.python_version()
    first, second, third = recipe.output.splitlines()
    ladder = ast.literal_eval(first[: first.index("}} ") + 2])
    assert list(ladder) == ["l2_class", "l3_class", "dram_class"]
    assert all(rung["gbps"] > 0 for rung in ladder.values())
    assert first.endswith(str(data["interpretation"]))
    rate, _, microseconds, _ = second.split()
    assert float(rate) > 0 and float(microseconds) > 0
    assert float(third.removesuffix(" GFLOP/s")) > 0


def machinespecs(recipe):
    import yaml

    stored = yaml.load(Path("specs.yaml").read_text(), yaml.BaseLoader)
    assert stored["hostname"] == (os.environ.get("NODE_NAME") or socket.gethostname())
    assert f"hostname:       {stored['hostname']}\n" in recipe.output
    if sys.platform == "linux":
        assert stored["kernel"] == os.uname().release
        assert stored["ram"] == f"{int(_proc_field('meminfo', 'MemTotal')[0]) / 2**20:.2f} GiB"
