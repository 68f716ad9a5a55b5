"""Tests the sentences that explain a report."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwcfg._measure.series import DOUBTS
from hwcfg.report import verdict
from support import DATA

STORED = json.loads((DATA / "report-v1.json").read_text())


def ladder(*rates):
    entries = ({"buffer_mb": 1, "gbps": r} if r is not None else {"error": "no"} for r in rates)
    return {
        "bandwidth_ladder": dict(zip(("l2_class", "l3_class", "dram_class"), entries, strict=True))
    }


def test_the_stored_sample_is_explained():
    """Its sweep found a quarter of the reported L3, which rules out the sentence on that cache."""
    sentences = verdict(STORED | {"sweep": None})
    assert len(sentences) == 4
    assert f"{STORED['bandwidth_ladder']['dram_class']['gbps']:.1f} GB/s from RAM" in sentences[1]
    assert verdict(STORED) == sentences[1:]


@pytest.mark.parametrize("kb", [512, 6144, 16384, 20480, 32768, 36608, 98304, 327680])
def test_the_model_takes_80_to_90_percent_of_one_l3(kb):
    (sentence,) = verdict({"cpu": {"cache": {"per_level_kb": {"l3": kb}}}})
    megabytes = float(sentence.split("about ")[1].split()[0])
    assert 0.8 <= megabytes * 1e6 / (kb * 1024) <= 0.9


def test_rates_and_their_ratio():
    assert verdict(ladder(90, 60.04, 20)) == [
        "One core reads 90.0 GB/s from L2, 60.0 GB/s from L3 and 20.0 GB/s from RAM: "
        "L2 is 4.5x as fast as RAM."
    ]
    assert "L2 is 1.5x as fast as L3" in verdict(ladder(90, 60, None))[0]
    assert verdict(ladder(0, None, 20)) == ["One core reads 20.0 GB/s from RAM."]
    assert verdict(ladder(None, None, None)) == []


@pytest.mark.parametrize("flag", DOUBTS)
def test_a_doubtful_figure_is_left_out(flag):
    doubtful = {"value": 0.25, "flags": [flag]}
    assert verdict(ladder(90, 60, 20) | {"probes": {"bandwidth_dram": doubtful}}) == [
        "One core reads 90.0 GB/s from L2 and 60.0 GB/s from L3: L2 is 1.5x as fast as L3."
    ]
    barrier = {"thread_sync_us_per_round": 12.5}
    assert verdict(barrier | {"probes": {"sync_block": doubtful}}) == []
    assert verdict(barrier | {"probes": {"sync_spin": doubtful}}) == verdict(barrier)
    assert "0.25 if they spin" in verdict(barrier | {"probes": {"sync_spin": {"value": 0.25}}})[0]


@pytest.mark.parametrize(("agrees", "sentences"), [(True, 1), (None, 1), (False, 0)])
def test_an_l3_size_that_the_sweep_contradicts_is_left_out(agrees, sentences):
    checks = [{"level": "l2", "agrees": False}, {"level": "l3", "agrees": agrees}]
    data = {"cpu": {"cache": {"per_level_kb": {"l3": 32768}}}, "sweep": {"caches": checks}}
    assert len(verdict(data)) == sentences


def test_barrier():
    (sentence,) = verdict({"thread_sync_us_per_round": 12.5})
    assert "about 12.5 microseconds" in sentence
    assert "one thread is better for steps shorter than 25.0" in sentence


@pytest.mark.parametrize(
    ("isa", "words"),
    [
        ({"avx2": True, "fma": True, "avx512_vnni": True}, "dot products here: AVX-512 VNNI."),
        ({"avx512_vnni": False, "features": ["avx_vnni"]}, "dot products here: AVX-VNNI."),
        ({"features": ["amx_int8"]}, "dot products here: AMX."),
        ({"neon": True, "asimddp": True}, "dot products here: Arm dotprod."),
        ({"avx2": True, "fma": True, "avx512f": True}, "only AVX2 with FMA"),
        ({"avx2": True, "fma": False}, "no hardware dot products here:"),
        ({"neon": True, "asimddp": False}, "no hardware dot products here:"),
    ],
)
def test_int8(isa, words):
    (sentence,) = verdict({"isa": isa})
    assert words in sentence


@pytest.mark.parametrize(("quota", "words"), [(2.5, "2 busy threads."), (0.5, "1 busy thread.")])
def test_quota(quota, words):
    (sentence,) = verdict({"virtualization": {"detected": None, "vcpu_quota": quota}})
    assert f"{quota}" in sentence
    assert "throttled" in sentence
    assert sentence.endswith(words)


def test_what_is_unknown_gets_no_sentence():
    assert verdict({}) == []
    assert verdict(dict.fromkeys(STORED)) == []
    assert verdict({"isa": {"avx2": None}, "virtualization": {"vcpu_quota": None}}) == []
    with pytest.raises(TypeError, match="data"):
        verdict([])


@given(st.none() | st.booleans() | st.floats() | st.integers() | st.text() | st.just([{}]))
def test_odd_values_never_raise(odd):
    def replaced(value):
        return {k: replaced(v) for k, v in value.items()} if isinstance(value, dict) else odd

    assert not any(" nan" in line or " inf" in line for line in verdict(replaced(STORED)))
