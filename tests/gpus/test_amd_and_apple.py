import pytest

import hwcfg
from support import stand_ins
from support.roots import kfd, unpack, write_files

DRM = "sys/class/drm/renderD128/device"


@pytest.mark.parametrize(
    ("target", "arch", "capability", "formats"),
    [
        (90006, "gfx906", (9, 0), ""),
        (90010, "gfx90a", (9, 0), "bf16"),
        (90402, "gfx942", (9, 4), "bf16 tf32 fp8"),
        (90500, "gfx950", (9, 5), "bf16 fp8"),
        (100300, "gfx1030", (10, 3), ""),
        (110000, "gfx1100", (11, 0), "bf16"),
        (120001, "gfx1201", (12, 0), "bf16 fp8"),
    ],
)
def test_each_architectures_native_formats(tmp_path, target, arch, capability, formats):
    (gpu,) = hwcfg.gpus(sysroot=write_files(tmp_path, kfd({"gfx_target_version": target})))
    assert (gpu.vendor, gpu.arch, gpu.compute_capability) == ("amd", arch, capability)
    assert [name for name in ("bf16", "tf32", "fp8") if getattr(gpu, name)] == formats.split()


def test_name_free_memory_and_numa_node_come_from_drm(tmp_path):
    files = {"product_name": "Instinct MI210", "mem_info_vram_used": 1 << 30, "numa_node": 1}
    root = write_files(tmp_path, kfd({}) | {f"{DRM}/{name}": text for name, text in files.items()})
    (gpu,) = hwcfg.gpus(sysroot=root)
    assert (gpu.name, gpu.total_bytes, gpu.free_bytes) == ("Instinct MI210", 64 << 30, 63 << 30)
    assert (gpu.uuid, gpu.pci_bus_id, gpu.numa_node) == ("GPU-000000000000ab00", "0000:10:00.0", 1)


@pytest.mark.linux
@pytest.mark.parametrize(
    ("name", "count", "cards", "arch"),
    [
        ("mi210-8gpu", 8, 8, "gfx90a"),
        ("mi300-cpx", 63, 8, "gfx942"),
        ("mi308", 32, 8, "gfx942"),
        ("old-kernel-2gpu", 2, 1, None),
    ],
)
def test_sysfs_recorded_from_real_machines(
    machines, tmp_path, monkeypatch, name, count, cards, arch
):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")  # a replay takes nothing from this machine
    gpus = hwcfg.gpus(sysroot=unpack(machines / "amd" / "kfd" / f"{name}.tar.xz", tmp_path))
    assert [(gpu.index, gpu.arch) for gpu in gpus] == [(n, arch) for n in range(count)]
    assert len({gpu.pci_bus_id for gpu in gpus}) == cards


@pytest.mark.parametrize(
    ("masks", "seen", "problem"),
    [
        ({}, [0, 1], ""),
        ({"CUDA": "1"}, [1], ""),
        ({"HIP": "1,0", "CUDA": "0"}, [1, 0], ""),
        ({"ROCR": "GPU-000000000000AB01,0"}, [1, 0], ""),
        ({"ROCR": "1", "HIP": "0"}, [1], ""),  # Parsl/parsl#3858
        ({"ROCR": "1", "HIP": "1"}, [], "hides every GPU"),
        ({"ROCR": "1", "HIP": "0,1"}, [], "torch refuses"),
        ({"ROCR": ""}, [], "hides every GPU"),
        ({"ROCR": "1", "CUDA": "1"}, [1], "set only one"),
    ],
)
def test_masks(tmp_path, monkeypatch, masks, seen, problem):
    stand_ins.amd(monkeypatch, tmp_path, kfd({}, {}))
    for name, mask in masks.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", mask)
    assert [int(gpu.uuid[-1]) for gpu in hwcfg.gpus()] == seen
    assert [problem in sentence for sentence in hwcfg.gpu_problems()] == ([True] if problem else [])
    assert hwcfg.HardwareConfig(1, 1024).device == ("cuda" if seen else "cpu")


def test_a_cuda_build_of_torch_cannot_drive_an_amd_card(tmp_path, monkeypatch):
    stand_ins.amd(monkeypatch, tmp_path, kfd({}))
    stand_ins.torch_build(monkeypatch, tmp_path / "other", cuda="13.0")
    assert (len(hwcfg.gpus()), hwcfg.HardwareConfig(1, 1024).device) == (1, "cpu")
    assert "install a ROCm build" in hwcfg.gpu_problems()[0]


@pytest.mark.parametrize(("target", "flash"), [(90402, True), (90006, False)])
def test_kernels_on_amd(tmp_path, monkeypatch, target, flash):
    packages = {
        "flash_attn/__init__.py": "",
        "flash_attn_2_cuda.py": "",
        "block_sparse_attn/__init__.py": "",
    }
    stand_ins.amd(monkeypatch, tmp_path, kfd({"gfx_target_version": target}) | packages)
    found = hwcfg.detect_hardware()
    assert (found.cuda, found.flash_attn2, found.block_sparse) == (True, flash, False)


@pytest.mark.parametrize(
    ("target", "version", "modules", "triton_setting", "expected_text"),
    [
        (90402, "2.8.3", "flash_attn_2_cuda", None, None),
        (90402, "2.8.3", "aiter", None, "needs FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE"),
        (90402, "2.8.3", "", "1", "needs FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE"),
        (90402, "2.8.3.post1", "", "TRUE", None),
        (90402, "2.8.4", "", "TRUE", "the module aiter was not found"),
        (90402, "2.8.4", "aiter", None, None),
        (90402, "2.8.4", "flash_attn_2_cuda", None, None),
        (90402, "2.8.4", "flash_attn_2_cuda", "TRUE", "the module aiter was not found"),
        (110000, "2.8.3", "flash_attn_2_cuda", None, "needs a release after 2.8.3"),
        (110000, "2.8.3", "flash_attn_2_cuda", "TRUE", None),
        (110000, "2.8.4", "flash_attn_2_cuda", None, None),
    ],
)
def test_flash_attention_2_needs_a_backend(
    tmp_path, monkeypatch, target, version, modules, triton_setting, expected_text
):
    files = {f"{name}.py": "" for name in modules.split()}
    files["flash_attn/__init__.py"] = f'__version__ = "{version}"'
    stand_ins.amd(monkeypatch, tmp_path, kfd({"gfx_target_version": target}) | files)
    if triton_setting:
        monkeypatch.setenv("FLASH_ATTENTION_TRITON_AMD_ENABLE", triton_setting)
    found = hwcfg.detect_hardware()
    assert found.flash_attn2 is (expected_text is None)
    if expected_text:
        with pytest.raises(RuntimeError, match=expected_text):
            hwcfg.select_kernels(found, attention="flash_attn2")


@pytest.mark.parametrize(("darwin", "dtype"), [("22.6.0", "float16"), ("23.0.0", "bfloat16")])
def test_apple_silicon(monkeypatch, darwin, dtype):
    """pytorch/pytorch#139386: macOS 13 has no bfloat16."""
    stand_ins.mac(monkeypatch, "arm64", darwin)
    config, (gpu,) = hwcfg.HardwareConfig(1, 1024), hwcfg.gpus()
    assert (config.device, config.dtype_name, config.n_gpus, config.vram_gb) == ("mps", dtype, 0, 0)
    assert (config.strategy["mode"], config.use_amp) == ("mps-single", True)
    assert (gpu.vendor, gpu.unified_memory, hwcfg.launch().device) == ("apple", True, "mps")
    assert not config.use_flash_attn and not hwcfg.detect_hardware().cuda


def test_an_intel_mac_has_no_gpu(monkeypatch):
    stand_ins.mac(monkeypatch, "x86_64", "24.0.0")
    assert (hwcfg.gpus(), hwcfg.HardwareConfig(1, 1024).device) == ((), "cpu")
