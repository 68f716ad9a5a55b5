"""Tests the table of known GPUs, and looking a GPU up by name."""

import re

import pytest

import hwcfg
from hwcfg._gpu.cards import CARDS, card_named
from support import sim, stand_ins
from support.process import evaluate
from support.roots import kfd


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *((card.name, card.name) for card in CARDS),
        ("h100", "H100"),
        ("H100-80GB", "H100"),
        ("h100_sxm", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100nvl", "H100 NVL"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("h100-pcie-80gb", "H100 PCIe"),
        ("H100 NVL PCIe", "H100 NVL"),
        ("a100 pcie", "A100 PCIe-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe-80GB"),
        ("Tesla V100-PCIE-32GB", "V100 PCIe-32GB"),
        ("v100", "V100-16GB"),
        ("p100", "P100"),
        ("Tesla P100-PCIE-16GB", "P100"),
        ("Tesla P100-SXM2-16GB", "P100 SXM"),
        ("L40S PCIe", "L40S"),
        ("l40", "L40"),
        ("gb200", "GB200"),
        ("b300", "B300"),
        ("gh200", "GH200-96GB"),
        ("NVIDIA GH200 480GB", "GH200-96GB"),
        ("NVIDIA GeForce RTX 3060", "RTX 3060"),
        ("4060 ti", "RTX 4060 Ti-8GB"),
        ("4060ti 16gb", "RTX 4060 Ti-16GB"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 Server"),
        ("rtx 4090", "RTX 4090"),
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("Tesla T4", "T4"),
        ("a100 80g", "A100-80GB"),
        ("a10080gb", "A100-80GB"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("A100-SXM-40GB", "A100-40GB"),
        ("A100", "A100-40GB"),
        ("V100 SXM 32GB", "V100-32GB"),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("a6000", "RTX A6000"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("AMD Instinct MI300X", "MI300X"),
        ("Radeon RX 7900 XTX", "RX 7900 XTX"),
    ],
)
def test_a_card_is_found_by_each_spelling_of_its_name(text, name):
    assert card_named(text).name == name


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ("H1000", "nearest are H100"),
        ("A100-96GB", "nearest are A100-"),
        ("RTX 4090 Laptop", "nearest are RTX 4090"),
        ("H200 PCIe", "nearest are .*H200"),
        ("H100 MIG 1g.10gb", "H100"),
        ("", f"known cards are {CARDS[0].name}, "),
        ("?" * 10**6, f"known cards are {CARDS[0].name}, "),
    ],
    ids=lambda text: text[:16],
)
def test_an_unknown_name_lists_the_nearest(text, listed):
    with pytest.raises(ValueError, match=f"is not a known card; .*{listed}"):
        hwcfg.plan(1, gpu=text)


def test_a_plan_uses_the_cards_memory_and_number_formats():
    old, new = hwcfg.plan(1, gpu="T4"), hwcfg.plan(1, gpu="H100")
    assert (old.precision, new.precision) == ("16-mixed", "bf16-mixed")
    assert (old.capacity_bytes >> 20, new.capacity_bytes >> 30) == (14912, 79)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("RTX 4090", "8x4090-idle.txt"),
        ("H100", "8xh100-power-brake.txt"),
        ("H100", "h100-80gb-hbm3__590.48.01.txt"),
        ("A10", "a10-remap-pending.txt"),
        ("A10G", "a10g.xml"),
        ("L40S", "l40s__595.80.txt"),
        ("RTX 3090", "rtx-3090-v12.xml"),
        ("T4", "tesla-t4.xml"),
    ],
)
def test_listed_memory_is_at_most_one_percent_below_the_real_cards(machines, name, file):
    text = (machines / "gpus" / "nvidia-smi" / file).read_text(encoding="utf-8")
    usage = re.search(r"(?i)fb.memory.usage>?\s+<?total\W+(\d+) MiB\S*\s+<?reserved\W+(\d+)", text)
    real = int(usage[1]) - int(usage[2])
    if name == "RTX 4090":  # It was recorded with ECC off, and shows 23,028 MiB with ECC on.
        real -= int(usage[1]) - 23028
    assert 0.99 * real <= card_named(name).total_mib <= real


def formats(gpu):
    return tuple(name for name in ("bf16", "tf32", "fp8") if gpu[name])


def test_listed_number_formats_match_detection(monkeypatch, tmp_path):
    nvidia = {card.arch: card.formats for card in CARDS if card.arch.startswith("sm_")}
    cards = [sim.Card(arch, divmod(int(arch[3:]), 10), 1024) for arch in nvidia]
    env = sim.environment(cards, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    found = evaluate("result = [gpu.to_dict() for gpu in hwcfg.gpus()]", env=env)
    versions = (90010, 90402, 90500, 110000, 120001)
    stand_ins.amd(monkeypatch, tmp_path, kfd(*({"gfx_target_version": v} for v in versions)))
    detected = {gpu["arch"]: formats(gpu) for gpu in (*found, *(g.to_dict() for g in hwcfg.gpus()))}
    assert [card.name for card in CARDS if card.formats != detected[card.arch]] == []
