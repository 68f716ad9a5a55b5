import types

import pytest

from support import sim
from support.process import evaluate

SURVEY = """
    result = dict(
        gpus=[gpu._asdict() for gpu in hwcfg.gpus()],
        problems=" ".join(hwcfg.gpu_problems()),
        device=hwcfg.HardwareConfig(1, 1024).device,
    )
"""


@pytest.fixture
def on(tmp_path):
    """Runs code in a subprocess with simulated cards and a fake torch, by default for CUDA 12.6."""

    def run(cards, code, *, torch=None, **settings):
        build = sim.torch_build(tmp_path / "site", **({"cuda": "12.6"} | (torch or {})))
        return evaluate(code, env=sim.environment(cards, **settings) | build)

    return run


@pytest.fixture
def survey(on, tmp_path):
    """What hwcfg reports for the cards. `children` is how often the CUDA driver was initialised."""

    def run(cards, **settings):
        log = tmp_path / "calls"
        log.unlink(missing_ok=True)
        found = types.SimpleNamespace(**on(cards, SURVEY, log=log, **settings))
        found.gpus = [types.SimpleNamespace(**gpu) for gpu in found.gpus]
        found.uuids = [gpu.uuid for gpu in found.gpus]
        found.children = len(sim.calls(log, "cuInit"))
        return found

    return run
