"""`hwcfg check` on one node, with simulated cards."""

import json
import os

import pytest

from hwcfg import _cli
from hwcfg._base import child
from hwcfg._preflight.bench import probes
from hwcfg._preflight.node import inspection
from support import health, sim, stand_ins
from support.preflight import by_id
from support.process import run_hwcfg, run_python
from support.roots import kfd, write_files

TORCHRUN = {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 4}
SRUN = {"SLURM_STEP_ID": 0, "SLURM_PROCID": 1, "SLURM_LOCALID": 1, "SLURM_NTASKS": 4}
SRUN_WITH_A_CARD_EACH = SRUN | {"SLURM_TASKS_PER_NODE": 4, "CUDA_VISIBLE_DEVICES": 1}
H200 = sim.Card("NVIDIA H200", (9, 0), 143771, 614)


def proven(result):
    return result["ranks"][0]["proven_gpus"]


@pytest.mark.parametrize(
    ("count", "flags", "settings", "expected"),
    [
        (0, [], TORCHRUN, []),
        (2, ["--expect-gpus", 2], {}, []),
        (2, ["--expect-gpus", 3], {}, ["too-few-gpus"]),
        (1, ["--expect-gpus", 1], {"cuda_version": 12020}, ["too-few-gpus", "gpu-problem"]),
        (2, [], {"faults": {"nvmlInit_v2": 18}}, ["gpu-problem"]),
        (2, [], TORCHRUN, ["more-ranks-than-gpus"]),
        (2, [], TORCHRUN | {"CUDA_VISIBLE_DEVICES": 1}, ["more-ranks-than-gpus"]),
        (2, [], SRUN | {"CUDA_VISIBLE_DEVICES": 1}, []),
        (4, ["--expect-gpus", 4], SRUN_WITH_A_CARD_EACH, []),
        (4, ["--expect-gpus", 5], SRUN_WITH_A_CARD_EACH, ["too-few-gpus"]),
        (2, [], {"faults": {"nvmlInit_v2": "crash"}}, ["gpu-driver-unresponsive"]),
    ],
)
def test_errors(check, count, flags, settings, expected):
    result = check([sim.H100] * count, *flags, **settings)
    assert (result["ok"], result["ids"]) == (not expected, expected)


def test_a_lost_card_is_not_blamed_on_the_scheduler(check):
    lost = by_id(check([sim.H100, sim.H100.but(query_error=15)], "--expect-gpus", 2))
    assert "fallen off the bus" in lost["gpu-problem"]["message"]
    assert "scheduler" not in lost["too-few-gpus"]["remedy"] + lost["gpu-problem"]["remedy"]
    assert "scheduler" in by_id(check([], "--expect-gpus", 1))["too-few-gpus"]["remedy"]


@pytest.mark.parametrize("function", ["nvmlInit_v2", "cuInit"])
def test_a_hung_driver_is_a_finding_and_leaves_no_process(check, tmp_path, function):
    settings = {"faults": {function: "hang"}, "log": tmp_path / "calls", "HWCFG_GPU_TIMEOUT": 4}
    result = check([sim.T4, sim.H100], **settings)
    assert (
        not result["ok"] and "gave no answer" in by_id(result)["gpu-driver-unresponsive"]["message"]
    )
    (process,) = sim.calls(tmp_path / "calls", function)
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def test_a_child_that_cannot_start_fails_the_check_without_blaming_the_driver(check, monkeypatch):
    monkeypatch.setattr("sys.executable", "")
    assert check([sim.H100])["ids"] == ["not-checked"]


def test_a_limit_on_processes_fails_the_check_without_a_traceback(check, monkeypatch):
    """`ulimit -u` counts threads too, but does not apply to root, so it is simulated."""

    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    result = check([sim.H100] * 3)
    (finding,) = result["findings"]
    assert (finding["id"], finding["gpus"], proven(result)) == ("not-checked", [1, 2], [0])


def test_a_warning_fails_only_when_strict(check, tmp_path):
    write_files(tmp_path, {"flash_attn/__init__.py": "", "flash_attn_2_cuda.py": ""})
    plain, strict = check([sim.T4] * 2), check([sim.T4] * 2, "--strict")
    assert (plain["ok"], strict["ok"]) == (True, False)
    assert plain["ids"] == strict["ids"] == ["kernel-unsupported"]


def test_cuda_starts_on_every_card_and_never_in_the_calling_process(tmp_path):
    env = sim.environment([sim.H100] * 2, log=tmp_path / "calls") | sim.torch_build(tmp_path)
    program = "from hwcfg._cli import main; import os; main(['check']); print(os.getpid())"
    page = run_python("-c", program, env=env).stdout
    assert "CUDA works on 2 GPUs" in page
    starters = sim.calls(tmp_path / "calls", "cuInit")
    assert starters == [*dict.fromkeys(starters)] and len(starters) == 2
    assert int(page.split()[-1]) not in starters + sim.calls(tmp_path / "calls", "nvmlInit_v2")


def test_cuda_that_cannot_start_names_the_fabric_manager(check):
    """huggingface/huggingface_hub#4128: NVML reports no fault, and the cards are identical."""
    result = check([H200] * 8, "--expect-gpus", 8, faults={"cuInit": 802})
    (finding,) = result["findings"]
    assert (finding["id"], finding["gpus"], proven(result)) == ("cuda-failed", [*range(8)], [])
    assert "802" in finding["message"] and "fabric manager" in finding["remedy"]


def test_an_exclusive_card_fails_when_in_use_and_passes_under_mps(check):
    """jade-hpc-gpu/jade-hpc-gpu.github.io#73. The MPS server is the one process on its card."""
    settings = health.of_cards({"compute_mode": 3, "processes": 1}) | {"cuda": "12.6"}
    held = check([sim.V100.but(used_mib=900)], faults={"cuDevicePrimaryCtxRetain": 46}, **settings)
    assert not held["ok"] and held["ids"] == ["cuda-failed", "gpu-occupied"]
    assert "exclusive-process" in held["findings"][0]["message"]
    assert check([sim.V100.but(used_mib=26)], **settings)["ids"] == []


def test_a_virtual_gpu_without_a_licence_is_not_blamed_on_exclusive_mode(check):
    """NVIDIA/gpu-operator#220: CUDA works at first, and later calls the card busy."""
    card, settings = sim.Card("GRID A30-24C", (8, 0), 24576), health.of_cards({"licence": 0})
    assert check([card], **settings)["ids"] == ["gpu-unlicensed"]
    failed = by_id(check([card], faults={"cuDevicePrimaryCtxRetain": 46}, **settings))[
        "cuda-failed"
    ]
    assert "licence" in failed["message"] and "exclusive" not in failed["message"]


def test_a_card_is_too_occupied_once_a_plan_would_not_fit_on_it(check):
    """A plan leaves 10% and 1 GiB of an H100's 81,105 MiB free, which is 9,134.5 MiB."""
    used_mib = [77 << 10, 9135, 9134, 900]
    users = health.of_cards(*({"processes": count} for count in (1, 0, 1, 0)))
    result = check([sim.H100.but(used_mib=mib) for mib in used_mib], **users)
    assert [(f["id"], f["severity"], f["gpus"]) for f in result["findings"]] == [
        ("gpu-occupied", severity, [gpu])
        for gpu, severity in enumerate(("error", "error", "warning"))
    ]


def test_a_failed_query_of_memory_use_is_an_error(check):
    (finding,) = check([sim.H100.but(memory_error=999)])["findings"]
    assert (finding["id"], finding["severity"]) == ("gpu-query-failed", "error")
    assert "memory use with error 999" in finding["message"]
    assert check([sim.GB10])["ids"] == []


def test_a_card_shared_by_mps_needs_only_this_processs_share_free(check):
    cards = [sim.H100.but(used_mib=gib << 10) for gib in (60, 77)]
    (finding,) = check(cards, CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=8G,1=8G")["findings"]
    assert (finding["id"], finding["severity"], finding["gpus"]) == ("gpu-occupied", "error", [1])


def test_each_failing_card_is_named_with_its_cause(check):
    faults = [
        ({}, None),
        ({"flip_bit": 1}, "not what was written"),
        ({"drop_writes": "!214"}, "uncorrectable"),
        ({"allocate": "crash"}, "crashed with signal 9"),
        ({"flip_bit": "!999"}, "cuMemcpyDtoH_v2 failed with CUDA error 999"),
        ({"allocate": "!2"}, "memory is full"),
    ]
    result = check([sim.H100] * len(faults), **health.of_cards(*(facts for facts, _ in faults)))
    assert result["ids"] == ["cuda-failed"] * 5 and proven(result) == [0]
    for index, finding in enumerate(result["findings"], 1):
        assert finding["message"].startswith(f"GPU {index} (0000:{0x18 + index:x}:00.0): ")
        assert faults[index][1] in finding["message"]


def test_a_driver_that_lacks_a_function_fails_the_cuda_test(check):
    result = check([sim.H100], without=("cuMemAlloc_v2",))
    assert (result["ok"], result["ids"], proven(result)) == (False, ["cuda-failed"], [])


def test_the_message_says_that_cuda_may_have_skipped_an_earlier_card(check):
    (finding,) = check([sim.H100], faults={"cuDeviceGet": 101})["findings"]
    assert finding["id"] == "cuda-failed" and "this or an earlier card" in finding["message"]


def test_hung_cards_share_one_timeout_and_the_other_cards_are_still_tested(check, monkeypatch):
    batches = []

    def call_all(calls, real=child.call_all, **options):
        batches.append(len(calls))
        return real(calls, timeout=5) if len(calls) > 1 else real(calls, **options)

    monkeypatch.setattr(child, "call_all", call_all)
    hung = {"allocate": "hang"}
    result = check([sim.H100] * 4, **health.of_cards(hung, {}, hung, hung))
    (finding,) = result["findings"]
    assert (finding["id"], finding["gpus"], proven(result)) == ("cuda-failed", [0, 2, 3], [1])
    assert "gave no answer" in finding["message"] and batches == [1, 4]


@pytest.mark.parametrize(
    ("flags", "variables", "own"),
    [
        ([], {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2, "RANK": 1, "WORLD_SIZE": 2}, [1]),
        (
            ["--expect-gpus", 4],
            {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2, "RANK": 1, "WORLD_SIZE": 2},
            [1, 3],
        ),
        ([], SRUN | {"SLURM_LOCALID": 0, "SLURM_NTASKS_PER_NODE": 1}, [0, 1, 2, 3]),
    ],
    ids=["its own", "its share of those expected", "the node's only task"],
)
def test_a_rank_tests_cuda_on_its_own_cards(check, flags, variables, own):
    result = check([sim.H100] * 4, *flags, **variables, **health.of_cards(*[health.HEALTHY] * 4))
    assert proven(result) == own
    assert [card["index"] for card in result["ranks"][0]["report"]["health"]["gpus"]] == own
    assert [note["id"] for note in result["notes"]] == ["ranks-not-compared"]


def test_a_rank_ignores_other_ranks_cards_and_hidden_cards(check):
    """Rank 1 is testing card 1. No rank uses card 2, and the mask hides card 3."""
    cards = [sim.H100, sim.H100.but(used_mib=500), sim.H100, sim.H100]
    bad = {"volatile_uncorrected": 1}
    job = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}
    settings = health.of_cards({}, bad | {"processes": 1}, bad, bad) | job
    result = check(cards, CUDA_VISIBLE_DEVICES="0,1,2", **settings)
    assert [(f["id"], f["severity"], f["gpus"]) for f in result["findings"]] == [
        ("gpu-ecc-uncorrected", "warning", [2])
    ]
    assert [note["gpus"] for note in result["notes"] if note["id"] == "gpu-not-tried"] == [[2]]


@pytest.fixture
def check_in_process(monkeypatch, capsys):
    """Runs the check without child processes, which would not see monkeypatched hardware."""

    def run():
        monkeypatch.setattr(
            child, "call", lambda name, *given, **_: getattr(inspection, name.split(":")[1])(*given)
        )
        _cli.main(["check", "--json"])
        result = json.loads(capsys.readouterr().out)
        ids = (f["id"] for f in (*result["findings"], *result["notes"]))
        return [name for name in ids if name.startswith(("gpu", "cuda"))], proven(result)

    return run


def test_other_vendors_gpus_are_not_listed_as_proven(check_in_process, monkeypatch, tmp_path):
    stand_ins.amd(monkeypatch, tmp_path, kfd({}, {"gfx_target_version": 110000}))
    assert check_in_process() == (["gpu-mixed-models", "gpu-not-tried", "gpu-health-partial"], [])
    stand_ins.mac(monkeypatch, "arm64", "24.0.0")
    assert check_in_process() == (["gpu-not-tried"], [])


def test_bench_measures_the_node():
    done = run_hwcfg("check", "--bench", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    (entry,) = json.loads(done.stdout)["ranks"]
    assert entry["report"]["probes"]["bandwidth_dram_all_cores"]["value"] > 0


@pytest.fixture
def bench(check, monkeypatch):
    monkeypatch.setattr(probes, "measure_host", lambda snapshot: snapshot)
    return lambda cards, **settings: check(cards, "--bench", **settings)


def test_a_card_that_fails_the_bench_fails_the_check_and_is_tried_no_further(bench):
    settings = health.of_cards({"allocate": "!2"}, {}) | {"faults": {"cudaMalloc": 2}}
    result = bench([sim.H100] * 2, runtime=True, **settings)
    assert [(f["id"], f["severity"], f["gpus"]) for f in result["findings"]] == [
        ("cuda-failed", "error", [0]),
        ("gpu-bench-failed", "error", [1]),
    ]
    assert {key[:6] for key in result["ranks"][0]["report"]["probes"]} == {
        f"gpu1_{way}" for way in "hdo"
    }


def test_a_missing_runtime_is_a_warning_and_a_failed_matmul_is_an_error(bench):
    product, copies = bench([sim.H100], HWCFG_CUDART="absent")["findings"]
    assert (copies["id"], copies["severity"]) == ("gpu-not-measured", "warning")
    assert (product["id"], product["severity"]) == ("gpu-bench-failed", "error")
    assert "HWCFG_CUDART" in copies["message"] and "torch is a stand-in" in product["message"]


def test_cards_that_hang_in_the_bench_share_one_deadline(bench, monkeypatch):
    batches = []

    def call_all(calls, real=child.call_all, **options):
        copies = [call for call in calls if call.function.endswith("measure_copies")]
        batches.extend([len(copies)] if copies else [])
        return real(calls, timeout=4) if copies else real(calls, **options)

    monkeypatch.setattr(child, "call_all", call_all)
    result = bench([sim.H100] * 3, runtime=True, faults={"cudaMalloc": "hang"})
    assert set(result["ids"]) == {"gpu-bench-failed"} and batches == [3]
    assert sorted(gpu for finding in result["findings"] for gpu in finding["gpus"]) == [0, 1, 2]


def test_the_page_shows_each_fault_with_its_remedy(machine, capsys):
    machine([sim.H100], **health.of_cards({"reasons": 0x88, "persistence": 0}))
    assert _cli.main(["check"]) == 1
    page = " ".join(capsys.readouterr().out.split())
    assert "error gpu-slowdown GPU 0 (0000:18:00.0): the power brake" in page
    assert "power supplies" in page and "Note: GPU 0 (0000:18:00.0): persistence" in page
    assert "Failed: 1 error, " in page
