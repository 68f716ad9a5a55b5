"""Runs the GPU tests on the simulated runtime, in a child process because it cannot be unloaded."""

from pathlib import Path

from support import REPOSITORY, sim
from support.process import run_python

# Small chunks, several threads and a small pool, so that even modest tensors wrap around the ring
# and reuse each other's memory.
SETTINGS = {"HWCFG_COPY_THREADS": 3, "HWCFG_COPY_CHUNK_KIB": 64, "HWCFG_POOL_KEEP_MIB": 32}


def test_the_gpu_suites():
    env = sim.environment([sim.H100] * 3, runtime=True, **SETTINGS)
    suites = (Path(__file__).parent / name for name in ("contract", "hostile"))
    done = run_python("-m", "pytest", "-q", *suites, env=env, cwd=REPOSITORY, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout and "needs a real" not in done.stdout
