"""`hwcfg check` on one node."""

import json
import os

import pytest

import hwcfg
from hwcfg import _cli
from hwcfg._base import child
from hwcfg._facts import host
from hwcfg._facts.host import Place
from hwcfg._report import sections
from support import sim
from support.process import run_hwcfg
from support.roots import write_files

TORCHRUN = {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 4}
SRUN = {"SLURM_STEP_ID": 0, "SLURM_PROCID": 1, "SLURM_LOCALID": 1, "SLURM_NTASKS": 4}
ABOUT_THE_HOST = ("small-shm", "too-many-threads", "numa-mismatch")


@pytest.fixture
def check(tmp_path):
    """The exit status and the findings about simulated cards."""

    def run(cards, *flags, **settings):
        env = sim.environment(cards, **settings) | sim.torch_build(tmp_path)
        done = run_hwcfg("check", "--json", *flags, env=env)
        result = json.loads(done.stdout)
        assert done.stderr == "" and result["ok"] == (done.returncode == 0)
        assert all(finding["message"] and finding["remedy"] for finding in result["findings"])
        found = [finding for finding in result["findings"] if finding["id"] not in ABOUT_THE_HOST]
        return done.returncode, [finding["id"] for finding in found], str(found)

    return run


@pytest.mark.parametrize(
    ("count", "flags", "settings", "expected"),
    [
        (0, [], TORCHRUN, []),
        (2, ["--expect-gpus", 2], {}, []),
        (2, ["--expect-gpus", 3], {}, ["too-few-gpus"]),
        (2, ["--expect-gpus", 1], {"cuda_version": 12020}, ["too-few-gpus", "gpu-problem"]),
        (2, [], {"faults": {"nvmlInit_v2": 18}}, ["gpu-problem"]),
        (2, [], TORCHRUN, ["more-ranks-than-gpus"]),
        (2, [], TORCHRUN | {"CUDA_VISIBLE_DEVICES": 1}, ["more-ranks-than-gpus"]),
        (2, [], SRUN | {"CUDA_VISIBLE_DEVICES": 1}, []),
        (2, [], {"faults": {"nvmlInit_v2": "crash"}}, ["gpu-driver-unresponsive"]),
    ],
)
def test_errors(check, count, flags, settings, expected):
    assert check([sim.H100] * count, *flags, **settings)[:2] == (int(bool(expected)), expected)


@pytest.mark.parametrize("function", ["nvmlInit_v2", "cuInit"])
@pytest.mark.heavy
def test_a_wedged_driver_is_a_finding_and_leaves_no_process(check, tmp_path, function):
    settings = {"faults": {function: "hang"}, "log": tmp_path / "calls", "HWCFG_GPU_TIMEOUT": 3}
    status, _, text = check([sim.T4, sim.H100], **settings)
    assert status == 1 and "gave no answer" in text
    (process,) = sim.calls(tmp_path / "calls", function)
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def test_a_warning_fails_only_when_strict(check, tmp_path):
    write_files(tmp_path, {"flash_attn/__init__.py": "", "flash_attn_2_cuda.py": ""})
    assert check([sim.T4] * 2)[:2] == (0, ["kernel-unsupported"])
    assert check([sim.T4] * 2, "--strict")[:2] == (1, ["kernel-unsupported"])


def test_bench_measures_the_node():
    done = run_hwcfg("check", "--bench", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    (entry,) = json.loads(done.stdout)["ranks"]
    assert entry["report"]["probes"]["bandwidth_dram_all_cores"]["value"] > 0


@pytest.fixture
def warnings_on(monkeypatch, capsys):
    """A 64-CPU node whose one GPU is on NUMA node 1, with these limits and variables."""

    def run(*, nodes=(0, 1), shm=8 << 30, quota=None, **variables):
        places = [Place(cpu=32 * node + n, node=node) for node in nodes for n in range(32)]
        report = sections.live_host()
        report["cpu"]["logical_processors"] = 64
        report["limits"] |= {"usable_cpus": quota or len(places), "cpu_quota": quota}
        report["limits"]["shm_bytes"] = shm
        gpus = [{"index": 0, "vendor": "nvidia", "numa_node": 1}] * 4
        answer = {"sections": {"gpus": gpus, "gpu_problems": []}, "usable": 4, "kernels": []}
        monkeypatch.setattr(sections, "live_host", lambda: report)
        monkeypatch.setattr(host, "placement", lambda: places)
        monkeypatch.setattr(child, "call", lambda *args, **keywords: answer)
        monkeypatch.setattr(hwcfg._facts, "memory", lambda: hwcfg.Memory(total_bytes=64 << 30))
        for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        assert _cli.main(["check"]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({}, []),
        ({"shm": 64 << 20}, ["small-shm", "64 MiB", "--shm-size"]),  # pytorch/pytorch#5040
        ({"OMP_NUM_THREADS": 64, "MKL_NUM_THREADS": "many"}, []),
        ({"OMP_NUM_THREADS": "9,2", "quota": 8}, ["too-many-threads", "OMP_NUM_THREADS=8"]),
        ({"MKL_NUM_THREADS": 17, **TORCHRUN}, ["too-many-threads", "MKL_NUM_THREADS=16"]),
        ({"nodes": [1]}, []),
        ({"nodes": [0]}, ["numa-mismatch", "CPUs 0-31", "--cpunodebind=1"]),
    ],
)
def test_warnings(warnings_on, node, words):
    page = warnings_on(**node)
    assert page.endswith(f"Passed: 0 errors, {'1 warning' if words else '0 warnings'}.")
    assert [word for word in words if word in page] == words
