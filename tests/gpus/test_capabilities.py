import dataclasses
import warnings

import pytest

import hwcfg
from support import sim
from support.roots import write_files

MODULES = ("flash_attn/__init__", "flash_attn_2_cuda", "flash_attn_interface")
MODULES += ("block_sparse_attn/__init__", "flashvsr_attn/__init__")
FLAGS = ("flash_attn2", "flash_attn3", "block_sparse", "triton_block_sparse")
CHOICES = f"""
    found = hwcfg.detect_hardware()
    result = [[name for name in {FLAGS} if found.supports(name)],
              hwcfg.select_kernels(found), hwcfg.select_kernels(found, sparse=False)]
"""
MALFORMED = ["", "cuda:", "cuda:-1", "cuda:01", "cuda: 0", "cuda0", "cuda:0:1", ":0", "0", "gpu"]
MALFORMED += ["CUDA", "rocm", " cuda", "cuda:99999999999"]


def install(tmp_path, modules):
    write_files(
        tmp_path / "site", {f"{name}.py": "raise SystemExit('imported')" for name in modules}
    )


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (sim.H100, [list(FLAGS), "block_sparse", "flash_attn3"]),
        (sim.T4, [[], "sdpa", "sdpa"]),  # huggingface/transformers#28188
        (sim.RTX5090, [[FLAGS[0], *FLAGS[2:]], "block_sparse", "flash_attn2"]),  # nanochat#820
    ],
)
def test_a_kernel_needs_a_card_that_runs_it(on, tmp_path, card, expected):
    install(tmp_path, MODULES)
    assert on([card], CHOICES, torch={"cuda": "13.0"}) == expected


def test_a_partly_installed_package_does_not_count(on, tmp_path):
    install(tmp_path, ["flash_attn/__init__", "flashvsr_attn/leftover"])
    (tmp_path / "site" / "block_sparse_attn").mkdir()
    assert on([sim.H100], CHOICES) == [[], "sdpa", "sdpa"]


def test_each_gpu_has_its_own_capabilities(on):
    code = """
        import dataclasses
        found = [hwcfg.detect_hardware(name) for name in ("cuda", "cuda:1")]
        result = [(*dataclasses.astuple(one)[:6], one.sm) for one in found]
        for call in (lambda: hwcfg.detect_hardware("cuda:2"),
                     *(lambda one=one: hwcfg.select_kernels(one, attention="flash_attn2")
                       for one in found)):
            try:
                call()
            except RuntimeError as error:
                result.append(f"{type(error).__name__}: {error}")
    """
    first, second, absent, uninstalled, too_old = on([sim.T4, sim.H100], code)
    assert first == ["cuda", sim.H100.name, [9, 0], sim.H100.total_bytes / 2**30, True, True, 90]
    assert second == ["cuda:1", sim.T4.name, [7, 5], sim.T4.total_bytes / 2**30, True, False, 75]
    assert absent.startswith("DeviceError: there is no device cuda:2")
    assert "flash_attn was not found; install it" in uninstalled
    assert too_old.startswith(
        "RuntimeError: attention kernel 'flash_attn2' is unavailable on Tesla T4: it needs compute"
    )


def test_plain_cuda_is_torchs_current_device_once_it_has_started(on):
    code = """
        import sys, types
        cuda = types.SimpleNamespace(is_initialized=lambda: started, current_device=lambda: 1)
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        result = []
        for started in (False, True):
            result.append(hwcfg.detect_hardware("cuda").sm)
    """
    assert on([sim.T4, sim.H100], code) == [90, 75]


def test_a_device_that_is_not_cuda_has_the_cpus_capabilities():
    found = hwcfg.detect_hardware("meta")
    assert dataclasses.astuple(found) == ("meta", "CPU", None, 0.0, *[False] * 6)
    assert (found.sm, found.supports("sdpa"), found.supports("bf16")) == (None, True, False)
    assert not dataclasses.replace(found, flash_attn2=True).supports("flash_attn2")
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.cuda = True
    with pytest.raises(RuntimeError, match=r"^attention kernel 'x' is unavailable on CPU"):
        hwcfg.select_kernels(found, attention="x")


@pytest.mark.parametrize("text", [*MALFORMED, "cuda:128"])
def test_a_malformed_device(text):
    with pytest.raises(hwcfg.DeviceError, match="invalid device"):
        hwcfg.detect_hardware(text)


def test_device_strings_are_parsed_as_torch_parses_them():
    torch = pytest.importorskip("torch")
    for text in MALFORMED:
        with pytest.raises(RuntimeError):
            torch.device(text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for text in ("cpu", "cpu:0", "mps", "xpu:127", "privateuseone:3"):
            assert hwcfg.detect_hardware(torch.device(text)).device == text
