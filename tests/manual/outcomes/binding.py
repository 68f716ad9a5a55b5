"""Checks the results of the examples in docs/binding.md against the kernel and torch."""

import os
import sys
from pathlib import Path


def _core(cpu):
    return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()


def binding_and_topology(recipe):
    binding = recipe.binding
    assert recipe.output.startswith(f"{binding.cpus} {binding.threads} ")
    assert 1 <= binding.threads <= len(binding.cpus)
    assert os.environ["OMP_NUM_THREADS"]
    assert "torch" not in sys.modules and "numpy" not in sys.modules
    if sys.platform == "linux":
        assert os.sched_getaffinity(0) == set(binding.cpus)


def which_cores_a_rank_gets(recipe):
    assert len(recipe.output.splitlines()) == 2 and "HWCFG_BINDING" not in os.environ
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        assert allowed == os.sched_getaffinity(os.getppid())
        first, second = (set(part.cpus) for part in recipe.parts)
        assert first and second and first | second <= allowed
        if len({*map(_core, allowed)}) > 1:
            assert not {*map(_core, first)} & {*map(_core, second)}


def thread_pools(recipe):
    import torch

    assert torch.get_num_threads() == 1
    if sys.platform == "linux":
        assert os.sched_getaffinity(0) == set(recipe.binding.cpus)


def thread_pools_2(recipe):
    if sys.platform == "linux":
        places = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
        assert set().union(*places) <= set(recipe.binding.cpus)
        assert len(os.sched_getaffinity(0)) == 1
