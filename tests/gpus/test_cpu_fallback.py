"""What each call does on a machine where no GPU can be used."""

import json
import sys
import types

import pytest

import hwcfg
from hwcfg import _core
from hwcfg._report import capture
from support import sim, stand_ins
from support.process import evaluate, run_hwcfg
from support.roots import kfd, write_files
from support.sim import H100, T4, V100

# Records each call's result or DeviceError, and its warnings.
CALLS = """
    import warnings
    job = dict(seq_len=128, global_batch=8)
    calls = {
        "launch": lambda: hwcfg.launch().device,
        "plan": lambda: hwcfg.plan(0.125, **job).device,
        "config": lambda: hwcfg.HardwareConfig(1, 1024).device,
        "capabilities": lambda: hwcfg.detect_hardware().device_name,
        "plan_on_cpu": lambda: hwcfg.plan(0.125, **job, device="cpu").device,
        "plan_on_cuda": lambda: hwcfg.plan(0.125, **job, device="cuda").device,
        "described": lambda: hwcfg.plan(0.125, **job, gpu="H100").model_args()["device_map"][""],
        "bind": lambda: hwcfg.bind().threads > 0,
    }
    result = {"problems": " ".join(hwcfg.gpu_problems())}
    for name, call in calls.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                answer, error = call(), ""
            except hwcfg.DeviceError as raised:
                answer, error = None, str(raised)
        assert all((w.category, w.filename) == (RuntimeWarning, "<string>") for w in caught)
        result[name] = [answer, error, " ".join(str(w.message) for w in caught)]
"""
# As sitecustomize.py, this makes a process and its children read the PCI bus and /dev from the
# folder that contains it.
OTHER_MACHINE = """
import os
from hwcfg import _core
root, devices, has_dxg = os.fsencode(os.path.dirname(__file__)), _core.pci_devices, _core.has_dxg
_core.pci_devices = lambda given, vendor: devices(given or root, vendor)
_core.has_dxg = lambda given: has_dxg(given or root)
"""
CPU_BUILD, ROCM = {"cuda": None}, {"cuda": None, "hip": "7.2.0"}
XPU = {"cuda": None, "xpu": "20250201", "version": "2.11.0+xpu"}
# Vendor, device and class, as lspci shows them.
ARC_A770, IRIS_XE = (0x8086, 0x56A0, 0x030000), (0x8086, 0x9A49, 0x030000)
XEON_BRIDGE, RTX_4090 = (0x8086, 0x09A2, 0x088000), (0x10DE, 0x2684, 0x030000)
TPU_V5E, GOOGLE_NIC = (0x1AE0, 0x0063, 0xFF0000), (0x1AE0, 0x0042, 0x020000)
ASCEND_910B, HUAWEI_BMC = (0x19E5, 0xD802, 0x120000), (0x19E5, 0x1711, 0x030000)
TRAINIUM, AMAZON_NIC = (0x1D0F, 0x7164, 0x088000), (0x1D0F, 0xEC20, 0x020000)
GAUDI_2, RADEON_7900 = (0x1DA3, 0x1020, 0x120000), (0x1002, 0x744C, 0x030000)
WSL2 = {"dev/dxg": ""}


def bus(*devices):
    return {
        f"sys/bus/pci/devices/0000:{slot:02x}:00.0/{name}": f"{number:#06x}"
        for slot, numbers in enumerate((XEON_BRIDGE, *devices))
        for name, number in zip(("vendor", "device", "class"), numbers, strict=True)
    }


def package(name):
    return {f"{name}/__init__.py": "raise ImportError('this package is a stand-in')"}


@pytest.fixture
def machine(tmp_path):
    """Builds the environment of a machine with the given files, torch and NVIDIA cards."""

    def build(files=None, torch=None, cards=None, **settings):
        site = write_files(
            tmp_path / "site", (files or bus()) | {"sitecustomize.py": OTHER_MACHINE}
        )
        nvidia = settings if cards is None else sim.environment(cards, **settings)
        return nvidia | sim.torch_build(site, **({"cuda": "12.6"} | (torch or {})))

    return build


def outcomes(env):
    found = evaluate(CALLS, env=env)
    found = types.SimpleNamespace(**found)
    # These three never depend on the machine's GPUs.
    assert (found.plan_on_cpu, found.bind) == (["cpu", "", ""], [True, "", ""])
    assert found.described[0].startswith("cuda") and found.described[1:] == ["", ""]
    return found


def raises(outcome, expected_text):
    return outcome[0] is None and expected_text in outcome[1]


def warns(outcome, expected_text):
    return outcome[0] in ("cpu", "CPU") and expected_text in outcome[2]


def check(env):
    done = run_hwcfg("check", "--json", env=env)
    findings = json.loads(done.stdout)["findings"]
    return done.returncode, " ".join(f["message"] for f in findings if f["severity"] == "error")


FAULTS = {
    "hung": ({"faults": {"nvmlInit_v2": "hang"}, "HWCFG_GPU_TIMEOUT": 0.05}, "gave no answer"),
    "mismatched": ({"faults": {"nvmlInit_v2": 18}}, "driver/library version mismatch"),
    "unloaded": ({"faults": {"nvmlInit_v2": 9}, "files": bus(RTX_4090)}, "driver is not loaded"),
    "lost": ({"cards": [H100.but(handle_error=15)]}, "fallen off the bus"),
    "lost-and-asked-for": (
        {"cards": [H100, H100.but(handle_error=15)], "CUDA_VISIBLE_DEVICES": "1"},
        "fallen off the bus",
    ),
    "no-libcuda": ({"driver": False}, "libcuda.so.1"),
    "no-kernels": ({"cards": [V100], "torch": {"cuda": "13.0"}}, "has no kernels for"),
    "old-driver": ({"cuda_version": 12020, "torch": {"cuda": "13.0"}}, "too new for"),
    "rocm-torch": ({"torch": ROCM}, "is a ROCm build"),
    "rocm-torch-under-wsl2": ({"torch": ROCM, "files": WSL2}, "is a ROCm build"),
    "xpu-torch": ({"torch": XPU}, "is an XPU build"),
    "no-amdgpu": ({"cards": None, "torch": ROCM, "files": bus(RADEON_7900)}, "load the amdgpu"),
}


@pytest.mark.linux
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stops_launch_and_plan(machine, fault):
    settings, cause = FAULTS[fault]
    found = outcomes(machine(**{"cards": [H100], **settings}))
    assert cause in found.problems
    assert raises(found.launch, cause) and raises(found.launch, "CUDA_VISIBLE_DEVICES")
    assert raises(found.plan, cause) and raises(found.plan_on_cuda, cause)
    assert warns(found.config, cause) and warns(found.capabilities, cause)


@pytest.mark.linux
@pytest.mark.parametrize(
    "settings",
    [
        {"cards": None},
        {"cards": None, "torch": ROCM},
        {"cards": []},
        {"CUDA_VISIBLE_DEVICES": "7"},
        {"CUDA_VISIBLE_DEVICES": "", "faults": {"nvmlInit_v2": 18}},
        {"CUDA_VISIBLE_DEVICES": "-1", "driver": False},
        {"torch": CPU_BUILD},
        {"torch": CPU_BUILD, "faults": {"nvmlInit_v2": 18}},
        {"cards": None, "torch": ROCM, "files": WSL2, "HIP_VISIBLE_DEVICES": ""},
    ],
    ids=repr,
)
def test_no_warning_when_the_user_only_has_or_asked_for_the_cpu(machine, settings):
    found = outcomes(machine(**{"cards": [H100], **settings}))
    assert found.launch == found.plan == found.config == ["cpu", "", ""]
    assert found.capabilities == ["CPU", "", ""]


def test_a_cpu_build_of_torch_can_plan_for_the_machines_gpu(machine):
    assert outcomes(machine(torch=CPU_BUILD, cards=[H100])).plan_on_cuda == ["cuda", "", ""]


@pytest.mark.parametrize("cards", [None, [], [H100.but(handle_error=4)]], ids=repr)
def test_gpus_that_a_container_or_scheduler_withheld_give_a_warning(machine, cards):
    found = outcomes(machine(bus(RTX_4090), cards=cards))
    assert warns(found.launch, "container") and warns(found.plan, "container")
    assert raises(found.plan_on_cuda, "container")


def test_hardware_config_warns_when_only_gpu_0_is_unusable(machine):
    found = outcomes(
        machine(torch={"cuda": "13.0"}, cards=[V100, T4], CUDA_DEVICE_ORDER="PCI_BUS_ID")
    )
    assert (found.launch, found.plan) == (["cuda:1", "", ""], ["cuda", "", ""])
    assert warns(found.config, "V100") and warns(found.capabilities, "V100")


def test_a_rank_is_warned_when_a_lost_card_makes_it_share_a_gpu(machine):
    ranks = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    device, _, warning = outcomes(machine(cards=[H100, H100.but(handle_error=15)], **ranks)).launch
    assert device == "cuda:0" and "shares cuda:0" in warning and "fallen off the bus" in warning


OTHERS = {
    "arc": (bus(IRIS_XE, ARC_A770), XPU, "has an Intel GPU, which torch 2.11.0+xpu drives"),
    "xpu-under-wsl2": (WSL2, XPU, "may have an Intel GPU"),
    "rocm-under-wsl2": (WSL2, ROCM, "hwcfg cannot see one under WSL2"),
    "torch-xla": (bus(TPU_V5E) | package("torch_xla"), None, "has a TPU, which torch_xla drives"),
    "jax": (bus(TPU_V5E) | package("libtpu"), CPU_BUILD, "has a TPU"),
    "ascend": (bus(ASCEND_910B) | package("torch_npu"), CPU_BUILD, "has an Ascend NPU"),
    "gaudi": (bus(GAUDI_2) | package("habana_frameworks"), CPU_BUILD, "has a Gaudi"),
    "trainium": (bus(TRAINIUM) | package("torch_neuronx"), None, "has an AWS Neuron"),
    "unknown-ids": (bus() | package("torch_sdaa"), CPU_BUILD, "may have a Tecorigin"),
}


@pytest.mark.parametrize("other", OTHERS)
def test_an_accelerator_that_only_the_installed_packages_drive(machine, other):
    files, torch, name = OTHERS[other]
    found = outcomes(machine(files, torch))
    assert name in found.problems and raises(found.plan, name)
    assert all(warns(outcome, name) for outcome in (found.launch, found.config, found.capabilities))


def test_an_xpu_build_with_an_nvidia_card_is_no_fault_if_there_is_an_intel_gpu(machine):
    found = outcomes(machine(bus(ARC_A770, RTX_4090), XPU, [H100]))
    assert warns(found.launch, "Intel GPU") and "is an XPU build" in found.problems


@pytest.mark.parametrize(
    ("files", "torch"),
    [
        (bus(IRIS_XE), CPU_BUILD),
        (bus(ARC_A770, TPU_V5E, ASCEND_910B), None),
        (bus(), XPU),
        (bus(RADEON_7900), CPU_BUILD),
        (WSL2 | package("torch_xla"), None),
        (
            bus(GOOGLE_NIC, HUAWEI_BMC, AMAZON_NIC)
            | package("torch_xla")
            | package("torch_npu")
            | package("torch_neuronx"),
            CPU_BUILD,
        ),
    ],
)
def test_hardware_or_a_package_alone_is_no_problem(machine, files, torch):
    found = outcomes(machine(files, torch))
    assert found.problems == ""
    assert found.launch == found.plan == found.config == ["cpu", "", ""]


def test_other_accelerators_are_not_reported_when_a_gpu_is_usable(machine):
    found = outcomes(machine(bus(TPU_V5E) | package("libtpu"), cards=[H100]))
    assert (found.problems, found.launch) == ("", ["cuda:0", "", ""])


def test_rocm_on_windows_is_not_taken_for_no_gpu(monkeypatch, tmp_path):
    stand_ins.no_nvidia(monkeypatch)
    stand_ins.torch_build(monkeypatch, tmp_path, **ROCM)
    hwcfg.gpu_problems()  # imports the modules, which ask for the real platform
    monkeypatch.setattr(sys, "platform", "win32")
    assert "cannot see one on Windows" in hwcfg.gpu_problems()[0]


def test_amds_integrated_graphics_do_not_make_launch_raise(monkeypatch, tmp_path, recwarn):
    stand_ins.amd(monkeypatch, tmp_path, kfd({"gfx_target_version": 110003}))
    stand_ins.torch_build(monkeypatch, tmp_path / "cpu", **CPU_BUILD)
    assert (hwcfg.gpu_problems(), hwcfg.launch().device, recwarn.list) == ((), "cpu", [])
    with pytest.raises(hwcfg.DeviceError, match="CPU-only build"):
        hwcfg.require_gpus()
    stand_ins.torch_build(monkeypatch, tmp_path / "cuda", cuda="13.0")
    with pytest.warns(RuntimeWarning, match="install a ROCm build"):
        assert hwcfg.launch().device == "cpu"


def test_a_cuda_build_with_an_amd_card_raises_unless_the_card_is_hidden(monkeypatch, tmp_path):
    stand_ins.amd(monkeypatch, tmp_path, kfd({}))
    stand_ins.torch_build(monkeypatch, tmp_path / "cuda", cuda="13.0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    with pytest.raises(hwcfg.DeviceError, match=r"ROCm build.* set HIP_VISIBLE_DEVICES to the"):
        hwcfg.launch()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert hwcfg.launch().device == "cpu"


def test_several_ranks_on_a_mac_are_told_why_they_get_the_cpu(monkeypatch):
    stand_ins.mac(monkeypatch, "arm64", "24.0.0")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(RuntimeWarning, match="no backend for mps"):
        assert hwcfg.launch().device == "cpu"


@pytest.mark.linux
def test_the_commands_name_the_accelerator(machine, tmp_path):
    env = machine(bus(ARC_A770), XPU)
    status, errors = check(env)
    assert status == 1 and "Intel GPU" in errors
    planned = run_hwcfg("plan", "1B", env=env)
    assert planned.returncode == 1 and planned.stderr.startswith("hwcfg: ")
    assert "Intel GPU" in planned.stderr
    saved = tmp_path / "machine.json"
    assert run_hwcfg("capture", saved, env=env).returncode == 0
    replayed = json.loads(run_hwcfg("report", "--json", "--sysroot", saved).stdout)
    assert ["Intel GPU" in problem for problem in replayed["gpu_problems"]] == [True]
    plan = hwcfg.plan(0.125, seq_len=128, global_batch=8, sysroot=saved)
    assert plan.device == "cpu" and "had a GPU problem" in str(plan)


@pytest.mark.linux
def test_a_plan_for_a_capture_names_the_problem_that_it_assumes_is_fixed(tmp_path):
    env = sim.environment([H100], cuda_version=12020) | sim.torch_build(tmp_path)
    assert run_hwcfg("capture", tmp_path / "node.json", env=env).returncode == 0
    plan = hwcfg.plan(0.125, seq_len=128, global_batch=8, sysroot=tmp_path / "node.json")
    assert any("too new for the NVIDIA driver" in line for line in plan.assumptions)


def test_the_command_prints_a_warning_with_its_own_prefix(machine):
    done = run_hwcfg("plan", "0.125B", "--seq-len", "128", env=machine(bus(RTX_4090)))
    assert done.stderr.startswith("hwcfg: warning: hwcfg is falling back to the CPU. The PCI bus")


def test_the_dispatcher_does_not_silently_place_layers_on_the_cpu(machine):
    code = """
        try:
            result = hwcfg.device.DeviceDispatcher.fit([1]).num_gpu_layers()
        except hwcfg.DeviceError as error:
            result = str(error)
    """
    assert "Intel GPU" in evaluate(code, env=machine(bus(ARC_A770), XPU))


@pytest.mark.linux
def test_a_capture_keeps_the_accelerators_and_nothing_else_of_dev(tmp_path):
    root = write_files(tmp_path / "root", bus(ARC_A770, TPU_V5E) | WSL2 | {"dev/sda1": ""})
    saved = tmp_path / "machine.json"
    saved.write_text(json.dumps(capture.record(root, {})))
    stored = hwcfg._machine.facts.sources(saved, None)[0]
    assert _core.pci_devices(stored, 0x8086) == [(0x09A2, 0x0880), (0x56A0, 0x0300)]
    assert _core.pci_devices(stored, 0x1AE0) == [(0x0063, 0xFF00)]
    assert _core.has_dxg(stored) and "sda1" not in saved.read_text()


def test_a_package_is_found_despite_invalid_sys_path_entries(tmp_path, monkeypatch):
    odd = [None, 7, "a\0b", str(tmp_path / "absent"), "x" * 10_000]
    monkeypatch.chdir(tmp_path)
    assert not _core.has_backend([*odd, ""], True)
    write_files(tmp_path, package("torch_npu"))
    assert not _core.has_backend(odd, True)
    # The empty entry is the working folder.
    for entry in ("", str(tmp_path), tmp_path):
        assert _core.has_backend([*odd, entry], True)
