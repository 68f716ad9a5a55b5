"""Simulated NVIDIA cards, loaded by the production code.

A reference such as owner/repo#1 is the GitHub report that a case reproduces.
"""

import subprocess

import pytest

import hwcfg
from hwcfg import _core
from hwcfg._gpu.vendors import nvidia_problems
from support import REPOSITORY, sim
from support.sim import A100, GB10, H100, L4, MIB, T4, V100, uuid_of

SLICED = H100.but(slices=(("2g.20gb", 20096), ("1g.10gb", 9984)))


@pytest.mark.parametrize("source", ["abi.c", "health_abi.c", "runtime_abi.c"])
def test_our_declarations_agree_with_nvidias_headers(source):
    command = [*sim.compiler(), "-Werror", "-fsyntax-only", REPOSITORY / "tests" / "sim" / source]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_identical_cards_need_no_child(survey):
    found = survey([H100.but(used_mib=1000)] * 8)
    assert (found.children, found.problems, found.device) == (0, "", "cuda")
    assert [gpu.index for gpu in found.gpus] == list(range(8))
    assert vars(found.gpus[1]) | {"numa_node": None} == {
        "index": 1,
        "vendor": "nvidia",
        "name": H100.name,
        "uuid": uuid_of(1),
        "pci_bus_id": "0000:19:00.0",
        "numa_node": None,
        "arch": "sm_90",
        "total_bytes": 81105 * MIB,
        "free_bytes": 80105 * MIB,
        "limit_bytes": None,
        "compute_capability": [9, 0],
        "bf16": True,
        "tf32": True,
        "fp8": True,
        "unified_memory": False,
        "mig": False,
        "device_id": 0x2330,
        "reported_units": None,
    }


def test_nvidias_own_client_reads_the_same(on):
    ours, theirs = on(
        [L4.but(used_mib=7)] * 2,
        """
        import pynvml as nv
        nv.nvmlInit()
        def read(handle):
            memory = nv.nvmlDeviceGetMemoryInfo(handle, version=nv.nvmlMemory_v2)
            return (nv.nvmlDeviceGetName(handle), nv.nvmlDeviceGetUUID(handle),
                    nv.nvmlDeviceGetCudaComputeCapability(handle),
                    memory.total - memory.reserved, memory.free,
                    nv.nvmlDeviceGetPciInfo(handle).busId[4:].lower())
        result = [
            [(g.name, g.uuid, g.compute_capability, g.total_bytes, g.free_bytes, g.pci_bus_id)
             for g in hwcfg.gpus()],
            [read(nv.nvmlDeviceGetHandleByIndex(n)) for n in range(nv.nvmlDeviceGetCount())],
        ]
        """,
    )
    assert len(ours) == 2 and ours == theirs


@pytest.mark.parametrize(
    ("card", "formats"),
    [(V100, ""), (T4, ""), (A100, "bf16 tf32"), (L4, "bf16 tf32 fp8"), (sim.B200, "bf16 tf32 fp8")],
)
def test_only_native_formats_count(survey, card, formats):
    """pytorch/pytorch#148322"""
    (gpu,) = survey([card]).gpus
    assert [name for name in ("bf16", "tf32", "fp8") if getattr(gpu, name)] == formats.split()


def test_mixed_cards_come_in_cudas_order(survey):
    """vllm-project/vllm#53834"""
    cards = [T4, H100.but(used_mib=5)]
    found = survey(cards)
    assert (found.uuids, found.children) == ([uuid_of(1), uuid_of(0)], 1)
    assert found.gpus[0].free_bytes == H100.total_bytes - 5 * MIB
    assert survey(cards, CUDA_VISIBLE_DEVICES="1").uuids == [uuid_of(0)]
    by_bus = survey(cards, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert (by_bus.uuids, by_bus.children) == ([uuid_of(0), uuid_of(1)], 0)
    by_uuid = survey(cards, CUDA_VISIBLE_DEVICES=uuid_of(0))
    assert (by_uuid.uuids, by_uuid.children) == ([uuid_of(0)], 0)


def test_cards_that_differ_only_in_their_pci_device_id_count_as_mixed(on, tmp_path):
    """Two models can have one name and different speeds, and CUDA puts the faster one first."""
    code = """
        from hwcfg import _core
        real_nvml_gpus = _core.nvml_gpus
        def with_two_device_ids(library):
            listing = real_nvml_gpus(library)
            listing["gpus"][1]["device_id"] += 1
            return listing
        _core.nvml_gpus = with_two_device_ids
        result = len(hwcfg.gpus())
    """
    assert on([H100] * 2, code, log=tmp_path / "calls") == 2
    assert len(sim.calls(tmp_path / "calls", "cuInit")) == 1


def test_cuda_orders_by_bus_where_nvml_does_not(survey):
    assert survey([H100.but(bus=0xA0), H100.but(bus=0x0B)]).uuids == [uuid_of(1), uuid_of(0)]


def test_a_mig_slice_selected_by_uuid(survey):
    """vllm-project/vllm#13815"""
    found = survey([H100, SLICED], CUDA_VISIBLE_DEVICES=uuid_of(1, 0))
    (gpu,) = found.gpus
    assert (gpu.mig, gpu.uuid, gpu.total_bytes) == (True, uuid_of(1, 0), 20096 * MIB)
    assert (gpu.arch, gpu.bf16, found.problems) == ("sm_90", True, "")


def test_mig_without_a_mask_shows_what_the_driver_exposes(survey):
    """pytorch/pytorch#131667"""
    found = survey([SLICED] * 8)
    assert found.uuids == [uuid_of(0, 0)]
    assert "1 of the 16 slices" in found.problems


def test_a_slice_that_an_old_driver_reports_under_its_cards_uuid(on):
    """The slice must not get the card's UUID or the card's free memory."""
    code = f"""
        from hwcfg._base import child
        real_call = child.call
        def call_old_driver(*arguments, **keywords):
            listing = real_call(*arguments, **keywords)
            listing["gpus"][0].update(uuid={uuid_of(0)!r}, mig=False)
            return listing
        child.call = call_old_driver
        result = [(gpu.mig, gpu.uuid, gpu.total_bytes, gpu.free_bytes) for gpu in hwcfg.gpus()]
    """
    assert on([SLICED], code) == [[True, None, 20096 * MIB, None]]


@pytest.mark.parametrize(("mask", "shown"), [(None, 0), ("0", 0), (uuid_of(0, 1), 1)])
def test_nvml_alone_gives_the_same_mig_slice_as_the_cuda_driver(on, mask, shown):
    code = "result = [gpu.uuid for gpu in hwcfg.gpus()]"
    without_child = f"import sys; sys.executable = '/nonexistent/python'; {code}"
    assert on([SLICED], code, CUDA_VISIBLE_DEVICES=mask) == [uuid_of(0, shown)]
    assert on([SLICED], without_child, CUDA_VISIBLE_DEVICES=mask) == [uuid_of(0, shown)]


def test_mig_mode_with_no_slice(survey):
    found = survey([H100.but(slices=())])
    assert not found.gpus and "has no slices" in found.problems


@pytest.mark.parametrize("settings", [{}, {"nvml": False}], ids=["gb10", "jetson"])
def test_an_integrated_gpu_has_the_hosts_memory(survey, settings):
    """XuehaiPan/nvitop#208"""
    (gpu,) = survey([GB10], **settings).gpus
    assert gpu.unified_memory and gpu.total_bytes == hwcfg.memory().total_bytes
    assert 0 < gpu.free_bytes <= gpu.total_bytes


def test_wsl2_has_a_second_nvml(on):
    """ollama/ollama#1888"""
    shadow = str(sim.library("nvml", defines=("SIM_INIT_ERROR=9",)))
    code = f"""
        from hwcfg._gpu.vendors.nvidia import NVML_LIBRARIES
        result = [name.decode() for name in NVML_LIBRARIES[1:]]
        NVML_LIBRARIES[:] = {shadow!r}.encode(), {str(sim.library("nvml"))!r}.encode()
        result += [gpu.name for gpu in hwcfg.gpus()], hwcfg.gpu_problems()
    """
    assert on([L4], code) == ["/usr/lib/wsl/lib/libnvidia-ml.so.1", [L4.name], []]


def test_a_missing_nvml_function_leaves_only_its_own_value_unknown(survey):
    found = survey([L4], without=("nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetPciInfo_v3"))
    (gpu,) = found.gpus
    assert (gpu.total_bytes, gpu.pci_bus_id, gpu.name) == (L4.total_mib * MIB, None, L4.name)


def test_a_driver_with_no_nvml(survey):
    found = survey([T4, H100], nvml=False)
    assert [(gpu.name, gpu.total_bytes, gpu.free_bytes) for gpu in found.gpus] == [
        (card.name, card.total_bytes, None) for card in (H100, T4)
    ]
    assert (found.uuids, found.children, found.problems) == ([uuid_of(1), uuid_of(0)], 1, "")


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        ({"handle_error": 15}, "GPU 1 (nvidia-smi's index) is lost"),
        ({"query_error": 15}, "GPU 1 (nvidia-smi's index) is lost"),
        ({"query_error": 999}, "GPU 1 (nvidia-smi's index) does not answer, NVML error 999"),
        ({"handle_error": 4}, "no permission to use NVIDIA GPU 1 (nvidia-smi's index)"),
    ],
)
def test_one_bad_card_among_good_ones(survey, fault, expected_text):
    found = survey([H100, H100.but(**fault), H100])
    assert [(gpu.index, gpu.uuid) for gpu in found.gpus] == [(0, uuid_of(0)), (1, uuid_of(2))]
    assert expected_text in found.problems


def test_a_card_that_only_cuda_misses_is_a_problem():
    listed = [{"fault": None, "mig": False, "mig_mode": False, "number": n} for n in range(3)]
    (problem,) = nvidia_problems.find({"gpus": listed}, {"fault": None}, 2, {})
    assert "only 2 of the 3 GPUs" in problem.message
    assert not nvidia_problems.find({"gpus": listed}, None, 2, {"CUDA_VISIBLE_DEVICES": "0,1"})


def test_a_driver_and_library_mismatch(survey):
    """vllm-project/vllm#29737"""
    found = survey([H100], faults={"nvmlInit_v2": 18})
    assert (found.gpus, found.device) == ([], "cpu")
    assert "mismatch" in found.problems and "reboot" in found.problems


def test_a_mask_that_hides_all_is_a_problem_only_where_there_are_gpus(survey):
    assert (
        "CUDA_VISIBLE_DEVICES='' hides every GPU" in survey([L4], CUDA_VISIBLE_DEVICES="").problems
    )
    assert survey([], CUDA_VISIBLE_DEVICES="").problems == ""


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [("crash", "crashed with signal 9"), (802, "fabricmanager"), (999, "(error 999)")],
)
def test_a_failing_child_becomes_a_problem_once(survey, fault, expected_text):
    found = survey([T4, H100], faults={"cuInit": fault})
    assert expected_text in found.problems and (found.children, found.device) == (1, "cpu")


def test_a_child_that_hangs_becomes_a_problem(survey):
    # The deadline grows until the child has had time to start, however loaded the machine.
    for seconds in (0.7, 5, 30):
        found = survey([T4, H100], faults={"cuInit": "hang"}, HWCFG_GPU_TIMEOUT=seconds)
        if "could not start" not in found.problems:
            break
    assert f"its GPUs gave no answer in {seconds} s" in found.problems and found.device == "cpu"


@pytest.mark.parametrize("cards", [[H100] * 2, [T4, H100]], ids=["identical", "mixed"])
@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"driver": False}, "'compute' capability"),  # NVIDIA/nvidia-docker#533
        ({"faults": {"cuDriverGetVersion": 34, "cuInit": 34}}, "the toolkit's stub"),
    ],
    ids=["absent", "stub"],
)
def test_nvml_without_a_cuda_driver(survey, cards, settings, expected_text):
    if "driver" in settings and _core.cuda_driver_fault() != "no-library":
        pytest.skip("this machine has a CUDA driver of its own")
    found = survey(cards, **settings)
    assert (len(found.gpus), found.device, found.children) == (2, "cpu", 0)
    assert found.problems.count(expected_text) == 1


def test_problems_are_records_that_name_the_card(on):
    code = """
        from hwcfg._gpu.diagnosis import problems
        from hwcfg._gpu.survey import Survey
        result = [(problem.id, problem.gpu, problem.card) for problem in problems(Survey())]
    """
    found = on([H100.but(handle_error=15), V100, H100], code, torch={"cuda": "13.0"})
    assert found == [["gpu-lost", None, 0], ["torch-lacks-kernels", 1, None]]


def test_driver_output_does_not_corrupt_the_childs_result(survey):
    found = survey([T4, H100], faults={"cuInit": "noisy"})
    assert (found.uuids, found.problems) == ([uuid_of(1), uuid_of(0)], "")


def test_require_gpus(on):
    code = """
        result = [len(hwcfg.require_gpus()), len(hwcfg.require_gpus(2))]
        try:
            hwcfg.require_gpus(3)
        except hwcfg.DeviceError as error:
            result.append(str(error))
    """
    *counts, message = on([H100] * 4, code, CUDA_VISIBLE_DEVICES="0,1")
    assert counts == [2, 2]
    assert message.startswith("3 GPUs are required and 2 can be used. CUDA_VISIBLE_DEVICES='0,1'")


def test_the_report_shows_gpus_and_problems_but_no_uuid(on):
    code = "result = hwcfg.report.collect(skip_bench=True)"
    report = on([H100, H100.but(handle_error=15)], code, CUDA_VISIBLE_DEVICES=uuid_of(0))
    assert [(gpu["name"], gpu["driver_version"]) for gpu in report["gpus"]] == [
        (H100.name, "580.82.07")
    ]
    assert "is lost" in report["gpu_problems"][0] and uuid_of(0) not in str(report)


@pytest.mark.parametrize("cards", [[H100] * 2, [T4, H100]], ids=["identical", "mixed"])
def test_cuda_starts_in_a_child_forked_after_detection(on, cards):
    """deepspeedai/DeepSpeed#7918"""
    code = """
        import ctypes, os
        def in_fork():
            if not (child := os.fork()):
                found = hwcfg.gpus()
                os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0) or 10 * (found != before))
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        before = hwcfg.gpus()
        hwcfg.HardwareConfig(1, 1), hwcfg.detect_hardware(), hwcfg.device.cuda_available()
        result = [len(before), in_fork()]
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        result.append(in_fork())
    """
    assert on(cards, code, runtime=True) == [2, 0, 3]


@pytest.mark.busy_fork
@pytest.mark.parametrize("cards", [[H100] * 2, [T4, H100]], ids=["identical", "mixed"])
def test_sixteen_threads_with_forks_in_the_middle(on, cards):
    code = """
        import os, signal
        from concurrent.futures import ThreadPoolExecutor
        def detect(_=None):
            return len(hwcfg.gpus()), hwcfg.HardwareConfig(1, 1).n_gpus, hwcfg.gpu_problems()
        with ThreadPoolExecutor(16) as pool:
            answers, statuses = pool.map(detect, range(320)), []
            for _ in range(6):
                if not (child := os.fork()):
                    signal.alarm(60)
                    os._exit(detect() != (2, 2, ()))
                statuses.append(os.waitpid(child, 0)[1])
            result = list(set(answers)), statuses
    """
    assert on(cards, code, faults={"nvmlInit_v2": "slow"}) == [[[2, 2, []]], [0] * 6]
