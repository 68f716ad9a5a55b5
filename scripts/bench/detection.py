"""Times detection in a new process against torch and psutil, and hwcfg's GPU listing."""

import tempfile
from collections.abc import Iterator
from functools import partial

from bench._fresh import peak_bytes, result_of, seconds
from bench.harness import Row, alternate, at_least, at_most, milliseconds

FACTS = "import hwcfg; hwcfg.cpu(); hwcfg.memory(); hwcfg.gpus()"
CONFIG = "import hwcfg; hwcfg.HardwareConfig(1.0, 4096).summary()"
CAPABILITIES = "import hwcfg; hwcfg.detect_hardware()"
TORCH = "import torch; torch.cuda.is_available()"
PSUTIL = "import psutil; psutil.virtual_memory(); psutil.cpu_count(); psutil.cpu_count(False)"
TORCH_BUILD = """
    import timeit
    from hwcfg._gpu.software import installed_torch
    result = timeit.timeit(installed_torch, number=1)
"""
LISTING = """
    import statistics, timeit, hwcfg
    assert len(hwcfg.gpus()) == 8
    result = statistics.median(timeit.repeat(hwcfg.gpus, number=1, repeat=500))
"""


def _against_torch() -> Iterator[Row]:
    measures = {
        "Cold `import hwcfg`, `cpu()`, `memory()`, `gpus()`": (FACTS, 800),
        "Cold `HardwareConfig(...).summary()`": (CONFIG, 300),
        "Cold `detect_hardware()`": (CAPABILITIES, 300),
    }
    codes = (TORCH, *(code for code, _ in measures.values()))
    baseline, *own = alternate(*(partial(seconds, code) for code in codes), rounds=21)
    for (measure, (_, target)), ours in zip(measures.items(), own, strict=True):
        torch = f"torch {milliseconds(baseline)}"
        yield at_least(measure, milliseconds(ours), torch, baseline / ours, target)


def _with_gpus() -> Iterator[Row]:
    """Measures hwcfg's own overhead. The simulated NVML returns at once, so no GPU is timed."""
    from support import process, sim

    with tempfile.TemporaryDirectory() as folder:
        torch = sim.torch_build(folder, archs="sm_80 sm_90")
        env = process.environment(sim.environment([sim.H100] * 8) | torch)
        timed = partial(seconds, f"{CONFIG}['n_gpus'] == 8 or exit(1)", env)
        eight, none = alternate(timed, partial(seconds, CONFIG), rounds=61)
        (reading,) = alternate(partial(result_of, TORCH_BUILD, env), rounds=21)
    measure = "hwcfg's own work in a cold `summary()`, 8 simulated cards and a CUDA torch on disk"
    yield at_most(measure, milliseconds(eight), f"no GPU {milliseconds(none)}", eight / none, 2)
    measure = "Reading that torch's build and its list of kernels"
    yield Row(measure, milliseconds(reading), "", "", "under 2 ms", reading < 2e-3)


def rows() -> Iterator[Row]:
    from support import process, sim

    yield from _against_torch()
    ours, baseline = alternate(partial(seconds, FACTS), partial(seconds, PSUTIL), rounds=61)
    psutil = f"psutil {milliseconds(baseline)}"
    yield at_least(
        "Cold `cpu()`, `memory()` and `gpus()`, against psutil",
        milliseconds(ours),
        psutil,
        baseline / ours,
        8,
    )
    yield from _with_gpus()
    used, bare = alternate(partial(peak_bytes, CONFIG), partial(peak_bytes, "pass"), rounds=5)
    extra_mb = (used - bare) / 1e6
    sizes = f"{used / 1e6:.1f} MB", f"bare interpreter {bare / 1e6:.1f} MB"
    yield Row(
        "Peak memory of a cold `summary()`",
        *sizes,
        f"{extra_mb:.1f} MB more",
        "under 5 MB more",
        extra_mb < 5,
    )
    own = result_of(LISTING, process.environment(sim.environment([sim.H100] * 8)))
    measure = "hwcfg's own work in `gpus()`, 8 simulated cards"
    yield Row(measure, milliseconds(own), "", "", "under 1 ms", own < 1e-3)
