import json

import pytest

import hwcfg
from hwcfg._cli.render.report import _NOTABLE_FEATURES
from hwcfg._report.sections import ISA_KEYS
from hwcfg._report.verdict import _INT8_DOT_PRODUCTS
from support.roots import cpuid_dump, write_files

AES, OSXSAVE = 1 << 25, 1 << 27
SKYLAKE = {
    (0, 0): (0xD, 0x756E6547, 0x6C65746E, 0x49656E69),
    (1, 0): (0x50654, 0, 0x7FFEFBFF, 0xBFEBFBFF),
    (4, 0): (0x121, 0x01C0003F, 0x3F, 0),
    (7, 0): (0, 0xD39FFFFB, 0, 0),
    (0x80000000, 0): (0x80000001, 0, 0, 0),
    (0x80000001, 0): (0, 0, 0x121, 0x2C100800),
}
DUMP = cpuid_dump(SKYLAKE)


@pytest.fixture
def cpu_of(tmp_path):
    def read(text):
        (tmp_path / "dump").write_bytes(text if isinstance(text, bytes) else text.encode())
        return hwcfg.cpu(cpuid_dump=tmp_path / "dump")

    return read


def without(bit):
    eax, ebx, ecx, edx = SKYLAKE[1, 0]
    return cpuid_dump(SKYLAKE | {(1, 0): (eax, ebx, ecx & ~bit, edx)})


def test_a_dump_shows_one_cpu_and_nothing_of_this_machine(cpu_of):
    cpu = cpu_of(DUMP)
    assert (cpu.arch, cpu.vendor, cpu.family, cpu.model) == ("x86_64", "GenuineIntel", 6, 85)
    assert cpu.features >= {"avx2", "fma", "avx512f"}
    assert cpu.caches == (hwcfg.Cache(kind="l1d", size_bytes=32768, line_bytes=64),)
    assert {cpu.name, cpu.logical, cpu.affinity, cpu.quota, cpu.usable} == {None}


@pytest.mark.parametrize(
    ("xcr0", "usable"),
    [("e7", {"avx", "avx2", "fma", "avx512f"}), ("7", {"avx", "avx2", "fma"}), ("3", set())],
)
def test_features_need_the_os_to_save_their_registers(tmp_path, xcr0, usable):
    """ggml-org/llama.cpp#20940"""
    root = write_files(tmp_path, {"hwcfg/cpuid": DUMP, "hwcfg/xcr0": xcr0, "proc/cpuinfo": ""})
    features = hwcfg.cpu(sysroot=root).features
    assert features & {"sse4_2", "avx", "avx2", "fma", "avx512f"} == usable | {"sse4_2"}


NEWEST = {"amx_fp16", "avx10", "avx10_1", "avx10_2"}


@pytest.mark.parametrize(
    ("version", "xcr0", "expected"),
    [
        (2, "600e7", NEWEST),
        (1, "600e7", NEWEST - {"avx10_2"}),
        (2, "e7", NEWEST - {"amx_fp16"}),
        (2, "7", set()),
    ],
)
def test_amx_fp16_and_avx10(tmp_path, version, xcr0, expected):
    leaves = {(0, 0): (0x24, 0, 0, 0), (7, 0): (1, 0, 0, 0), (7, 1): (1 << 21, 0, 0, 1 << 19)}
    dump = cpuid_dump(leaves | {(0x24, 0): (0, 0x70000 | version, 0, 0)})
    root = write_files(tmp_path, {"hwcfg/cpuid": dump, "hwcfg/xcr0": xcr0, "proc/cpuinfo": ""})
    assert hwcfg.cpu(sysroot=root).features == expected


def test_granite_rapids_under_a_kvm_that_passes_them_on_and_one_that_does_not(machines):
    new, old = (
        hwcfg.cpu(cpuid_dump=machines / "cpuid" / f"vm-kvm-graniterapids-host{kernel}.txt")
        for kernel in ("6.18", "5.10")
    )
    assert (new.features & NEWEST, old.features & NEWEST) == (NEWEST - {"avx10_2"}, set())


def test_every_feature_that_is_displayed_can_be_decoded(cpu_of, tmp_path):
    leaves = (0, 1, 7, 0xD, 0x24, 0x80000000, 0x80000001)
    x86 = cpu_of(cpuid_dump({(leaf, sub): [2**32 - 1] * 4 for leaf in leaves for sub in (0, 1)}))
    every_bit = {"hwcfg/hwcap": "f" * 16, "hwcfg/hwcap2": "f" * 16, "proc/cpuinfo": ""}
    arm = hwcfg.cpu(sysroot=write_files(tmp_path / "arm", every_bit))
    displayed = {*_NOTABLE_FEATURES, *ISA_KEYS, *_INT8_DOT_PRODUCTS}
    # That is asimd's name in the cpuinfo of 32-bit Arm, which is reported unchanged.
    assert displayed - x86.features - arm.features == {"neon"}


def test_masking_one_feature_hides_no_other(cpu_of):
    """archspec/archspec#40"""
    assert cpu_of(DUMP).features - cpu_of(without(AES)).features == {"aes"}


def test_a_dump_is_taken_to_have_everything_enabled(cpu_of):
    assert "avx512f" in cpu_of(without(OSXSAVE)).features


@pytest.mark.parametrize(
    "saved",
    [
        DUMP.replace("\n", "\r\n"),
        DUMP.replace("\n", "\r"),
        "\ufeff" + DUMP.removeprefix("CPU 0:\n"),
        DUMP.replace("\n", "\n\n"),
        DUMP.upper(),
        DUMP.rstrip(),
        "$ cpuid -r\n" + DUMP + without(AES).replace("CPU 0", "CPU 1"),
    ],
    ids=["crlf", "cr", "bom", "blank lines", "upper case", "no last newline", "two cpus"],
)
def test_a_dump_as_people_save_it(cpu_of, saved):
    assert cpu_of(saved) == cpu_of(DUMP)


def test_a_cut_dump_keeps_its_whole_lines(cpu_of):
    cpu = cpu_of(DUMP[: DUMP.index("ebx=0xd39ffffb") + 9])
    assert "avx" in cpu.features and "avx2" not in cpu.features


@pytest.mark.parametrize("text", ["", "processor : 0\n", bytes(range(256))])
def test_a_file_that_is_not_a_dump_is_refused(cpu_of, text):
    with pytest.raises(ValueError, match=r"cpuid_dump .*cpuid -r"):
        cpu_of(text)


def test_every_real_dump(machines):
    expected = json.loads((machines / "cpuid" / "expected.json").read_text())
    assert len(expected) >= 57
    found = {}
    for name, facts in expected.items():
        cpu = hwcfg.cpu(cpuid_dump=machines / "cpuid" / f"{name}.txt")
        ours = {"vendor": cpu.vendor, "brand": cpu.name, "family": cpu.family, "model": cpu.model}
        ours |= dict.fromkeys(("l1d", "l2", "l3"), 0) | {c.kind: c.size_bytes for c in cpu.caches}
        ours["features"] = {flag: flag in cpu.features for flag in facts.get("features", ())}
        found[name] = {key: ours[key] for key in facts}
    assert found == expected
