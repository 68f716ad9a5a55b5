"""Which cards the installed torch can use.

A reference such as owner/repo#1 is the GitHub report that a case reproduces.
"""

import io
import itertools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hwcfg
from hwcfg import _core
from hwcfg._gpu.vendors.nvidia import runs_code
from support import sim, stand_ins
from support.roots import kfd
from support.sim import H100, RTX5090, V100

# What torch.cuda.get_arch_list() gives in these wheels.
CU130 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CU128 = f"{CU130} compute_120"
ROCM63 = "gfx900 gfx906 gfx908 gfx90a gfx942 gfx1030 gfx1100 gfx1101 gfx1102 gfx1200 gfx1201"

ORIN = sim.Card("Orin", (8, 7), 62840, integrated=True, memory_error=3)
CHUNK = 1 << 16


def arch_list(contents):
    return _core.torch_arch_list(io.BytesIO(contents))


@pytest.mark.parametrize(
    ("strings", "expected"),
    [
        ([CU128], CU128),
        (["sm_90a"], "sm_90a"),
        (["compute_90"], "compute_90"),
        (["gfx90a:xnack- gfx11-generic"], "gfx90a:xnack- gfx11-generic"),
        (["gfx942", ROCM63, "gfx950"], ROCM63),
        (["gfx1151", "gfx1151"], "gfx1151"),
        (["gfx942", "gfx1151"], None),
        ([CU128, CU130], None),
        (["sm_80 or later is needed", "needs sm_80 sm_90", "sm_count", "gfx", "compute_"], None),
        (["sm_80 " * 200], None),
    ],
)
def test_the_arch_list_is_found_among_other_strings(strings, expected):
    assert arch_list(sim.elf_file("".join(f"{text}\0" for text in strings).encode())) == expected


def test_the_arch_list_is_found_across_a_chunk_boundary():
    for offset in range(CHUNK - len(CU130) - 2, CHUNK + 3):
        assert arch_list(sim.elf_file(bytes(offset) + CU130.encode() + b"\0")) == CU130
        assert arch_list(sim.elf_file(b"x" * offset + b"sm_90\0")) is None


def test_only_rodata_is_searched_in_an_elf_file_and_everything_in_other_files():
    elsewhere = b"\0sm_50 sm_60\0"
    assert arch_list(sim.elf_file(b"sm_87\0", elsewhere)) == "sm_87"
    assert arch_list(b"MZ" + bytes(3 * CHUNK) + elsewhere) == "sm_50 sm_60"
    assert arch_list(b"MZ" + elsewhere[:-1]) is None


@given(st.lists(st.tuples(st.integers(0, 279), st.integers(0, 255))), st.integers(0, 290))
def test_a_damaged_file_gives_a_list_or_none(changes, size):
    contents = bytearray(sim.elf_file(b"sm_80\0"))
    for position, value in changes:
        contents[position] = value
    found = arch_list(contents[:size])
    assert found is None or found.encode() + b"\0" in contents


def test_a_library_from_a_real_linker(tmp_path):
    source = f'const char *flags(void) {{ return "{CU128}"; }} char data[] = "\\0sm_50 sm_60";'
    command = [*sim.compiler(), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "library"]
    subprocess.run(command, input=source, text=True, check=True)
    assert arch_list((tmp_path / "library").read_bytes()) == CU128


def test_binary_compatibility_is_torchs_own_table():
    table = getattr(pytest.importorskip("torch").cuda, "DEVICE_REQUIREMENT", None)
    if table is None:
        pytest.skip("this torch is older than its table")
    # Releases differ on 10.1, which was renamed to 11.0.
    for code, card in itertools.product(table.keys() - {101}, repeat=2):
        assert runs_code(divmod(card, 10), f"sm_{code}", (13, 0)) == (card in table[code])


@pytest.mark.parametrize(
    ("capability", "arch", "cuda", "runs"),
    [
        ((8, 7), "sm_80", (13, 2), True),
        ((10, 1), "sm_110", (13, 0), True),
        ((10, 1), "sm_100", (13, 0), False),
        ((8, 9), "sm_87", (13, 2), False),
        ((12, 0), "compute_90", (12, 6), True),
        ((8, 7), "compute_80", (12, 6), True),
        ((8, 0), "compute_90", (12, 6), False),
        ((9, 0), "sm_90a", (12, 6), True),
        ((10, 0), "compute_90a", (12, 8), False),
        ((10, 3), "sm_100a", (13, 0), False),
        ((10, 3), "sm_100f", (13, 0), True),
        ((12, 0), "compute_100f", (13, 0), False),
    ],
)
def test_ptx_and_suffixes(capability, arch, cuda, runs):
    assert runs_code(capability, arch, cuda) is runs


@pytest.mark.parametrize(
    ("card", "torch", "driver", "expected_text"),
    [
        (H100, {"cuda": None, "version": "2.9.0+cpu"}, 13000, "CPU-only"),  # pytorch#37320
        (H100, {"cuda": None, "hip": "6.4", "archs": ROCM63}, 13000, "a ROCm build"),
        (H100, {"cuda": "13.0"}, 12080, "update the driver to 580"),
        (H100, {"cuda": "12.9"}, 12020, None),
        # Without an arch list, only the range of cards that the toolkit supports is checked.
        (V100, {"cuda": "13.0"}, 13000, "no kernels for a card as old"),
        (RTX5090, {"cuda": "12.6"}, 13000, "CUDA 12.8 or later"),
        (V100, {"cuda": "12.6"}, 13000, None),
        (V100, {"cuda": "12.8", "version": "2.11.0+cu128"}, 13000, None),
        # nikopueringer/CorridorKey#141
        (V100, {"cuda": "12.8", "version": "2.7.1+cu128", "archs": CU128}, 13000, "CUDA 12.6"),
        # Sites' own builds.
        (V100, {"cuda": "12.8", "version": "2.11.0+cu128", "archs": "sm_70"}, 13000, None),
        (H100, {"cuda": "12.6", "archs": "sm_80"}, 13000, "(sm_90), only for sm_80; install"),
        (RTX5090, {"cuda": "12.6", "archs": "sm_90 compute_90"}, 13000, None),
        (H100, {"cuda": "12.6", "archs": "sm_80 compute_80"}, 12020, "one for CUDA 12.6"),
        (ORIN, {"cuda": "12.6", "archs": "sm_80 sm_90"}, 12060, "JetPack"),
        (ORIN, {"cuda": "12.6", "archs": "sm_87"}, 12060, None),
    ],
)
def test_the_installed_torch_decides_the_device(survey, card, torch, driver, expected_text):
    found = survey([card], torch=torch, cuda_version=driver)
    assert [gpu.name for gpu in found.gpus] == [card.name]
    assert found.device == ("cpu" if expected_text else "cuda")
    assert expected_text in found.problems if expected_text else not found.problems


@pytest.mark.parametrize("good", [0, 1])
def test_each_gpu_is_checked_separately(on, good):
    code = """
        result = [[gpu.index for gpu in hwcfg.require_gpus(1)], hwcfg.HardwareConfig(1, 1).device]
        result.append([hwcfg.detect_hardware(f"cuda:{n}").cuda for n in range(2)])
        try:
            hwcfg.require_gpus(2)
        except hwcfg.DeviceError as error:
            result.append(str(error))
    """
    cards = [V100, H100] if good else [H100, V100]
    torch = {"cuda": "13.0", "archs": CU130}
    usable, device, flags, refusal = on(cards, code, torch=torch, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert (usable, flags) == ([good], [good == 0, good == 1])
    assert device == ("cpu" if good else "cuda")  # plain "cuda" is GPU 0
    assert refusal.startswith("2 GPUs are required and 1 can be used.") and V100.name in refusal
    assert refusal.endswith(f"or leave cuda:{1 - good} out of CUDA_VISIBLE_DEVICES.")


@pytest.mark.parametrize(
    ("target", "archs", "override", "expected_text"),
    [
        (100100, ROCM63, {}, "or set HSA_OVERRIDE_GFX_VERSION"),  # pytorch/pytorch#132570
        (100100, ROCM63, {"": "10.3.0"}, None),
        (100100, ROCM63, {"": "10.3"}, "or set HSA_OVERRIDE_GFX_VERSION"),
        (100100, ROCM63, {"_1": "10.3.0"}, None),
        (100100, None, {}, None),
        (100300, ROCM63, {"": "10.3.1"}, "(set to gfx1031 by HSA_OVERRIDE_GFX_VERSION)"),
        (90012, ROCM63, {"": "9.0.10"}, None),
        (90010, "gfx90a:xnack- gfx942", {}, None),
        (110501, "gfx942 gfx11-generic", {}, None),
        (120001, "gfx942 gfx11-generic", {}, "no kernels for gfx1201"),
    ],
)
def test_a_rocm_build(tmp_path, monkeypatch, target, archs, override, expected_text):
    stand_ins.amd(monkeypatch, tmp_path, kfd({"gfx_target_version": target}), archs=archs)
    for suffix, value in override.items():
        monkeypatch.setenv(f"HSA_OVERRIDE_GFX_VERSION{suffix}", value)
    assert [expected_text in sentence for sentence in hwcfg.gpu_problems()] == (
        [True] if expected_text else []
    )
    assert hwcfg.HardwareConfig(1, 1).device == ("cpu" if expected_text else "cuda")


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        ({"cuda": "13.0", "archs": CU130}, ["13.0", None, "CUDA", CU130.split()]),
        ({"cuda": None, "hip": "6.3", "archs": ROCM63}, [None, "6.3", "ROCm", ROCM63.split()]),
        ({"cuda": None}, [None, None, None, None]),
    ],
)
def test_torch_build_describes_a_torch_that_cannot_be_imported(on, build, expected):
    code = "b = hwcfg.torch_build(); result = [b.version, b.cuda, b.hip, b.toolkit, b.archs]"
    assert on([], code, torch=build) == ["2.11.0", *expected]


def test_torch_build_is_none_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert hwcfg.torch_build() is None
