import json
import os

import pytest

from hwcfg import _cli
from hwcfg._preflight.job import entry
from support import sim

# The machine that runs the tests may itself cause these findings.
HOST_FINDINGS = ("small-shm", "numa-mismatch", "few-open-files", "node-busy", "rdma-")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives this process's children simulated cards, and a CUDA torch that cannot be imported."""

    def install(cards, cuda="13.0", **settings):
        for name in list(os.environ):
            if name.startswith(("NCCL_", "CUDA_")) or name.endswith("_NUM_THREADS"):
                monkeypatch.delenv(name)
        sim.torch_build(tmp_path, cuda=cuda)
        monkeypatch.syspath_prepend(tmp_path)
        settings["SIM_USED"] = tmp_path / "used"
        for name, value in sim.environment(cards, **settings).items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
            else:
                monkeypatch.setenv(name, str(value))

    return install


@pytest.fixture
def check(machine, capsys):
    """Runs `hwcfg check` on simulated cards, and drops any findings about the real host."""

    def run(cards, *flags, **settings):
        machine(cards, **settings)
        status, output = (
            _cli.main(["check", "--json", "--local", *map(str, flags)]),
            capsys.readouterr(),
        )
        result = json.loads(output.out)
        findings = result["findings"]
        fails = any("--strict" in flags or finding["severity"] == "error" for finding in findings)
        assert (output.err, result["ok"], status) == ("", not fails, int(fails))
        assert all(finding["message"] and finding["remedy"] for finding in findings)
        result["findings"] = [f for f in findings if not f["id"].startswith(HOST_FINDINGS)]
        result["ids"] = [finding["id"] for finding in result["findings"]]
        return result

    return run


@pytest.fixture
def no_second_sample(monkeypatch):
    """Skips the second reading of health, which would query this machine for a made-up snapshot."""
    monkeypatch.setattr(entry, "sample_again", lambda snapshot: snapshot)
