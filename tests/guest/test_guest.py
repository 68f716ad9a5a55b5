"""The guest enforces a memory limit, so the other tests could see a process get killed."""

import signal

import pytest

from support.guest import run_limited

pytestmark = pytest.mark.guest


def test_a_program_that_outgrows_its_limit_is_killed():
    outcome = run_limited("b'x' * (200 << 20)", 100 << 20)
    assert (outcome.status, outcome.oom_kills) == (-signal.SIGKILL, 1)


def test_hwcfg_reads_the_limit():
    outcome = run_limited("import hwcfg; print(hwcfg.memory().usable_bytes)", 100 << 20)
    assert outcome[:3] == (0, f"{100 << 20}\n", 0)
