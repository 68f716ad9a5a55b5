"""Tests a GPU's units, bandwidth and peak rates, for whole cards, shares of them and strangers."""

import json
import pickle
import re

import pytest

import hwcfg
from support import DATA, REPOSITORY, sim
from support.roots import kfd, unpack, write_files

GIB = 1 << 30
H100 = sim.H100.but(units=132, cores=16896)
# The slices of a real H100, as nvidia-smi lists them: profile, MiB and SMs.
H100_SLICES = (("3g.40gb", 40448, 60), ("2g.20gb", 20096, 32), ("1g.10gb", 9984, 16))
RATES = """
    def rates(gpus):
        return [[g.compute_units, g.memory_bandwidth, g.peak_flops("bfloat16")] for g in gpus]
    result = rates(hwcfg.gpus())
"""


def nvidia(name, **facts):
    return hwcfg.Gpu(index=0, vendor="nvidia", name=name, **facts)


def rates(gpu):
    return gpu.compute_units, gpu.memory_bandwidth, gpu.peak_flops("bfloat16")


def test_the_id_is_matched_before_the_name():
    assert rates(nvidia("NVIDIA PG509-210", device_id=0x20B2)) == (108, 2039e9, 312e12)
    assert rates(nvidia("NVIDIA H100 80GB HBM3", device_id=0x2331)) == (114, 2000e9, 756e12)
    assert rates(nvidia("NVIDIA L40", device_id=0xFFFF)) == (142, 864e9, 181e12)


@pytest.mark.parametrize(
    ("name", "device_id"),
    [
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0x2717),
        ("NVIDIA GeForce RTX 5090 D v2", 0x2B8C),
        ("NVIDIA GeForce RTX 3070 Ti", 0x2482),
        ("NVIDIA GeForce RTX 2080 Super with Max-Q Design", 0x1E93),
        ("NVIDIA RTX 4000 SFF Ada Generation", 0x27B0),
        ("NVIDIA H100", 0x2339),
        ("NVIDIA H800 NVL", 0x233A),
        ("NVIDIA A100-SXM-64GB", 0x20B3),
        ("NVIDIA A10M", 0x2238),
        ("NVIDIA L2", 0x27B6),
        ("NVIDIA A10-4Q", 0x2236),
        ("NVIDIA H100XM-80C", 0x2330),
        ("GRID A100D-3-40C MIG 3g.40gb", 0x20B2),
        ("NVIDIA L400", None),
        ("", None),
        (None, None),
    ],
)
def test_a_stranger_never_gets_a_neighbours_rates(name, device_id):
    assert rates(nvidia(name, device_id=device_id)) == (None, None, None)


def test_another_vendors_id_or_another_architecture_does_not_match():
    assert rates(hwcfg.Gpu(index=0, vendor="amd", device_id=0x2330)) == (None, None, None)
    assert rates(nvidia("NVIDIA T1000", arch="sm_75", device_id=0x2330)) == (None, None, None)


@pytest.mark.parametrize(
    ("gib", "expected"), [(9.8, (68, 760e9)), (11.7, (70, 912e9)), (0, (None, None))]
)
def test_memory_tells_apart_two_cards_with_one_name(gib, expected):
    gpu = nvidia("NVIDIA GeForce RTX 3080", total_bytes=int(gib * GIB) or None)
    assert rates(gpu)[:2] == expected


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        # From NVIDIA's data sheets: float32, tf32, float16, bfloat16 and 8-bit floats.
        ("NVIDIA H100 80GB HBM3", (67, 494.5, 989, 989, 1979)),
        ("NVIDIA A100-SXM4-40GB", (19.5, 156, 312, 312, None)),
        ("NVIDIA L4", (30.3, 60, 121, 121, 242)),
        ("Tesla T4", (8.1, None, 65, None, None)),
    ],
)
def test_each_type_has_its_rate_or_none(name, tflops):
    dtypes = ("float32", "tf32", "float16", "bfloat16", "float8_e4m3fn")
    expected = [rate and pytest.approx(rate * 1e12, rel=0.01) for rate in tflops]
    assert [*map(nvidia(name).peak_flops, dtypes)] == expected


def test_an_mi300_runs_only_its_own_8_bit_floats():
    gpu = hwcfg.Gpu(index=0, vendor="amd", name="AMD Instinct MI300X", reported_units=304)
    assert gpu.peak_flops("float8_e4m3fnuz") == pytest.approx(2610e12, rel=0.01)
    assert gpu.peak_flops("float8_e4m3fn") is None
    assert nvidia(H100.name).peak_flops("float8_e4m3fnuz") is None


def test_every_type_of_torch_is_accepted():
    torch, gpu = pytest.importorskip("torch"), nvidia(H100.name)
    types = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    assert {dtype: gpu.peak_flops(dtype) for dtype in types if gpu.peak_flops(dtype)} == {
        torch.float32: 67e12,
        **dict.fromkeys((torch.float16, torch.bfloat16), 989e12),
        **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), 2 * 989e12),
    }


def test_short_names_are_accepted_and_other_real_types_have_no_rate():
    answers = map(nvidia(H100.name).peak_flops, ("bf16", "torch.half", "fp32", "int8", "float64"))
    assert [*answers] == [989e12, 989e12, 67e12, None, None]


@pytest.mark.parametrize("name", [H100.name, "a stranger"])
@pytest.mark.parametrize("dtype", ["bfloat17", "", "bf16-mixed", None, 16, float])
def test_a_wrong_type_is_named_even_for_an_unknown_card(name, dtype):
    with pytest.raises(ValueError, match=f"^dtype must be .*, not {re.escape(repr(dtype))}$"):
        nvidia(name).peak_flops(dtype)


@pytest.mark.parametrize("libraries", [{}, {"nvml": False}], ids=["NVML", "the CUDA driver"])
def test_detected_cards_have_their_rates_and_a_stranger_only_its_units(on, libraries):
    laptop = sim.Card("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), 16376, units=76, cores=9728)
    old = sim.Card("Quadro RTX 8000", (7, 5), 49152, units=72, cores=4608)
    cards = [H100, laptop, old]
    assert on(cards, RATES, CUDA_DEVICE_ORDER="PCI_BUS_ID", **libraries) == [
        [132, 3350e9, 989e12],
        [76, None, None],
        [72, None, None],
    ]


def test_lanes_are_not_divided_for_an_unknown_architecture(on):
    assert on([sim.Card("NVIDIA X1", (15, 0), 81920, cores=16384)], RATES) == [[None] * 3]


@pytest.mark.parametrize(
    ("position", "eighths", "libraries"), [(0, 4, {}), (1, 2, {"driver": False}), (2, 1, {})]
)
def test_a_mig_slice_gets_its_share(on, position, eighths, libraries):
    mask, units = sim.uuid_of(0, position), H100_SLICES[position][2]
    (found,) = on([H100.but(slices=H100_SLICES)], RATES, CUDA_VISIBLE_DEVICES=mask, **libraries)
    assert found == pytest.approx([units, 3350e9 * eighths / 8, 989e12 * units / 132])


@pytest.mark.parametrize(
    ("name", "gib", "expected"),
    [
        ("NVIDIA A100-SXM4-40GB MIG 2g.10gb", 9.75, (None, 1555e9 / 4, 312e12 * 2 / 7)),
        ("NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb", 19.6, (None, 1555e9 / 2, 312e12 / 7)),
        ("NVIDIA A30 MIG 1g.6gb", 5.8, (None, 933e9 / 4, 165e12 / 4)),
        ("NVIDIA A30", 0, (None, None, None)),
    ],
)
def test_a_slice_whose_units_were_not_counted_gets_its_profiles_share(name, gib, expected):
    gpu = nvidia(name, mig=True, total_bytes=int(gib * GIB) or None)
    assert rates(gpu) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mi210-8gpu", (104, 1638e9, 181e12)),
        ("mi300-cpx", (38, 5300e9 / 8, 1307e12 / 8)),
        ("mi308", (20, None, None)),
        ("old-kernel-2gpu", (64, None, None)),
    ],
)
def test_recorded_amd_machines(machines, tmp_path, name, expected):
    gpus = hwcfg.gpus(sysroot=unpack(machines / "amd" / "kfd" / f"{name}.tar.xz", tmp_path))
    assert set(map(rates, gpus)) == {expected}


@pytest.mark.parametrize(
    ("device_id", "target", "simds", "per_unit", "expected"),
    [
        (0x740C, 90010, 440, 4, (110, 1638e9, 383e12 / 2)),  # one die of an MI250X
        (0x740C, 90010, 416, 4, (104, 1638e9, 362e12 / 2)),  # one of an MI250
        (0x744C, 110000, 192, 2, (96, 960e9, 122.8e12)),  # an RX 7900 XTX
        (0x744C, 110000, 160, 2, (80, None, None)),  # an RX 7900 GRE
        (0x744C, 110000, 192, 0, (None, None, None)),
    ],
)
def test_units_tell_apart_amds_cards_with_one_id(
    tmp_path, device_id, target, simds, per_unit, expected
):
    node = {"device_id": device_id, "gfx_target_version": target}
    files = kfd(node | {"simd_count": simds, "simd_per_cu": per_unit})
    assert [*map(rates, hwcfg.gpus(sysroot=write_files(tmp_path, files)))] == [expected]


def test_the_recorded_nvidia_cards_are_known_by_id_and_by_name_alike(machines):
    cards = set()
    for path in (machines / "gpus" / "nvidia-smi").iterdir():
        pattern = r"(?is)product.name(?:>| +: )([^<\n]+).*?device.id(?:>| +: 0x)(\w{4})10DE"
        cards.update(re.findall(pattern, path.read_text(encoding="utf-8"))[:1])
    by_name = {name: rates(nvidia(name)) for name, _ in cards}
    assert by_name == {name: rates(nvidia(None, device_id=int(n, 16))) for name, n in cards}
    assert len(by_name) == 8
    assert [name for name, found in by_name.items() if not found[0]] == ["Tesla K80"]


@pytest.mark.linux
def test_a_capture_and_a_report_keep_a_slices_rates(on, tmp_path):
    code = f"""{RATES}
    import json, subprocess, sys
    def command(*words):
        return subprocess.check_output([sys.executable, "-m", "hwcfg", *words], text=True)
    path = {str(tmp_path / "capture.json")!r}
    command("capture", path)
    result = result, rates(hwcfg.gpus(sysroot=path)), command("report", "--sysroot", path)
    """
    live, replayed, page = on([H100.but(name="renamed", slices=H100_SLICES)], code)
    assert live == replayed == [[60, 1675e9, pytest.approx(989e12 * 60 / 132)]]
    assert "60 SMs, 450 TFLOP/s in bf16, 1675 GB/s" in " ".join(page.split())


def test_a_capture_and_a_pickle_from_before_the_ids_get_rates_by_name():
    assert "device_id" not in json.loads((DATA / "capture-v1.json").read_bytes())["nvidia_gpus"][0]
    (gpu,) = hwcfg.gpus(sysroot=DATA / "capture-v1.json")
    del vars(gpu)["device_id"], vars(gpu)["reported_units"]
    assert rates(pickle.loads(pickle.dumps(gpu))) == (132, 3350e9, 989e12)


def test_only_asking_for_a_rate_imports_the_table(on):
    code = """
        import sys
        gpu = hwcfg.gpus()[0]
        hwcfg.HardwareConfig(1, 1), hwcfg.launch(), hwcfg.torch_build(), gpu.to_dict(), repr(gpu)
        result = ["hwcfg._gpu.card_table" in sys.modules]
        result += [gpu.compute_units, "hwcfg._gpu.card_table" in sys.modules]
    """
    assert on([H100], code) == [False, 132, True]


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    from gpu_checks import rates as module

    monkeypatch.setattr(module, "require", lambda package: None)
    return module


def test_the_check_on_a_real_gpu_fails_for_a_rate_that_is_far_off(gpu_check, monkeypatch):
    measured = {"bfloat16": 700e12, "float16": 1500e12, "tf32": 100e12, "float32": 50e12}
    monkeypatch.setattr(hwcfg, "require_gpus", lambda: [nvidia(H100.name), nvidia("a stranger")])
    monkeypatch.setattr(gpu_check, "product_flops", lambda device, dtype: measured[dtype])
    monkeypatch.setattr(gpu_check, "copy_bandwidth", lambda device: 3000e9)
    assert [row.met for row in gpu_check.products()] == [True, False, False, True, *[None] * 4]
    assert [row.met for row in gpu_check.bandwidth()] == [True, None]


def test_the_check_on_a_real_gpu_would_catch_a_sparse_rate(gpu_check, monkeypatch):
    """An H100 was published to reach 736 TFLOP/s, and an L4 54 of its 121."""
    for gpu, tflops, met in (
        (nvidia(H100.name), 736 / 2, False),
        (nvidia("NVIDIA L4", arch="sm_89"), 54, True),
    ):
        monkeypatch.setattr(hwcfg, "require_gpus", lambda gpu=gpu: [gpu])
        monkeypatch.setattr(gpu_check, "product_flops", lambda *_, tflops=tflops: tflops * 1e12)
        assert next(gpu_check.products()).met is met


def test_a_slice_that_is_a_whole_b300_has_all_of_its_bandwidth():
    whole = nvidia("NVIDIA B300 SXM6 AC MIG 7g.269gb", arch="sm_103", mig=True)
    assert whole._replace(total_bytes=274_000 << 20).memory_bandwidth == 8e12


def test_an_mi300_whose_units_were_not_counted_may_be_a_partition():
    gpu = hwcfg.Gpu(index=0, vendor="amd", name="AMD Instinct MI300X", arch="gfx942")
    assert (gpu.compute_units, gpu.memory_bandwidth, gpu.peak_flops("bf16")) == (None, None, None)


def test_the_check_on_a_real_gpu_counts_units_flops_and_bytes(gpu_check, monkeypatch):
    torch = pytest.importorskip("torch")
    properties = type("Properties", (), {"multi_processor_count": 132})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(hwcfg, "require_gpus", lambda: [nvidia(H100.name, reported_units=264)])
    assert [row.met for row in gpu_check.units()] == [True, False]

    # Ten calls take one second by this clock.
    clock = type("Clock", (), {"perf_counter": iter(range(99)).__next__})
    for name, value in {"time": clock, "MATRIX_SIZE": 10, "COPY_BYTES": 400}.items():
        monkeypatch.setattr(gpu_check, name, value)
    assert gpu_check.product_flops("cpu", "bfloat16") == pytest.approx(10 * 2000)
    assert gpu_check.copy_bandwidth("cpu") == pytest.approx(10 * 800)
