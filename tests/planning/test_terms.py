"""Memory as labelled terms: how they add up, and what each part of a step contributes."""

import pytest

import hwcfg
from hwcfg._cost import evaluation
from hwcfg._cost.terms import Phase, Term, breakdown, per_sample
from hwcfg._model.sources import describe
from support.models import CONFIGS, script

# Llama 3 8B: 32 layers, hidden size 4096, MLP 14336 and an untied vocabulary of 128,256.
LLAMA, PARAMETERS = CONFIGS["llama-8b"], 8_030_261_248
HEAD = 128_256 * 4096
LAYER = 2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 14336 * 4096 + 2 * 4096
SHARDED = {"zero": 3, "world_size": 8, "fsdp_version": 2}


def step_of(config=LLAMA, **settings):
    return script("trace_memory").step_of(describe(config), {"seq_len": 512} | settings)


def terms_at(name, config=LLAMA, *, batch=1, **settings):
    """Maps each label to its bytes at every moment of this name."""
    found = {}
    for phase in step_of(config, **settings).phases(batch):
        for index, moment in enumerate(phase.moments):
            for term in phase.terms if moment == name else ():
                found.setdefault(term.label, []).append(term.bytes_at(index, batch))
    return found


def test_the_peak_moves_with_the_batch_and_the_breakdown_follows_it():
    phase = Phase(
        ["early", "late"],
        [
            Term("weights", "always there", 100),
            Term("gradients", "only late", [0, 50]),
            Term("activations", "mostly early", [30, 10], per_sample),
            Term("logits", "grows in steps", [0, 1], lambda batch: batch // 2),
        ],
    )
    assert [phase.peak_bytes(batch) for batch in (1, 2, 3)] == [160, 171, 190]
    (late, small), (early, large) = phase.at_peak(2), phase.at_peak(3)
    assert (late, list(breakdown(small).values())) == ("late", [100, 50, 0, 20, 1, 0])
    assert (early, list(breakdown(large).values())) == ("early", [100, 0, 0, 90, 0, 0])


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("recipe", [{}, {"lora_rank": 8, "quantization": "nf4"}])
def test_no_term_is_negative_and_no_label_is_used_twice(zero, precision, recipe):
    settings = {"zero": zero, "world_size": 7, "precision": precision, "grad_accum": 1}
    for phase in step_of(**settings, **recipe).phases(1):
        assert len({term.label for term in phase.terms}) == len(phase.terms)
        moments = range(len(phase.moments))
        assert min(term.bytes_at(index, 1) for term in phase.terms for index in moments) >= 0


@pytest.mark.parametrize(
    ("optimizer", "precision", "expected"),
    [
        # The head is updated right after the last norm, which has 4096 elements.
        ("adamw", "32-true", 4 * (2 * HEAD + 4096)),
        ("adafactor", "32-true", 4 * (2 * HEAD + 4096)),
        ("adafactor", "bf16-true", 4 * (4 * HEAD + 4096)),
        ("adamw-foreach", "bf16-true", 2 * PARAMETERS),
        ("adamw-8bit", "32-true", 0),
    ],
)
def test_each_optimizers_temporaries(optimizer, precision, expected):
    terms = terms_at("optimizer", optimizer=optimizer, precision=precision)
    assert terms["the optimizer's temporaries"] == [expected]


def test_stage_1_shards_the_optimizers_temporaries_with_its_state():
    terms = terms_at("optimizer", optimizer="adamw-foreach", zero=1, world_size=4)
    assert terms["the optimizer's temporaries"] == [4 * PARAMETERS // 4]


def test_logits_that_the_loop_keeps_are_still_there_in_the_optimizers_step():
    terms = terms_at("optimizer", batch=2, keep_logits=True, precision="bf16-true")
    assert terms["the logits that the loop keeps"] == [2 * 512 * 128_256 * 2]


def test_the_chunked_loss_holds_ligers_chunk():
    """Liger splits 1,500 tokens into 32 chunks of 47 rows, which it rounds up to 64."""
    terms = terms_at("forward", batch=3, seq_len=500, loss="chunked", precision="bf16-true")
    assert max(terms["the chunked loss's logits"]) == 64 * 128_256 * 2


def test_double_quantization_keeps_a_byte_for_each_block_and_a_float_for_256_of_those():
    """The QLoRA paper, arXiv 2305.14314, gives 0.5 and 0.127 bits for each parameter."""
    quantized = 32 * (LAYER - 2 * 4096)
    for name, bits in (("nf4", 0.5), ("nf4-double", 0.127)):
        (size,) = terms_at("optimizer", lora_rank=8, quantization=name)["NF4's scales"]
        assert round(8 * size / quantized, 3) == bits


def test_fsdp2_stores_frozen_weights_in_float32_in_mixed_precision():
    terms = terms_at("optimizer", **SHARDED, lora_rank=8)
    assert terms["padding, and frozen weights' extra float32 bytes"] == [2 * PARAMETERS // 8]


def test_fsdp2_pads_the_optimizers_state_and_fsdp1_does_not():
    """On 16 GPUs, each tensor of eight experts, and each router, is padded to twice its size."""
    padding = 32 * 8 * (3 * 14336 * 4096 + 4096)
    for version, expected in ((2, 8 * padding // 16), (1, 0)):
        settings = {"zero": 3, "world_size": 16, "fsdp_version": version}
        terms = terms_at("optimizer", CONFIGS["mixtral-8x7b"], **settings)
        assert terms["the padding of the optimizer's state"] == [expected]


def test_a_reduced_shard_exists_in_both_types_while_it_is_converted():
    terms = terms_at("embedding", **SHARDED)
    assert max(terms["the gradients' padding, and the shard being reduced"]) == (2 + 4) * HEAD // 8


def test_stage_2_counts_one_copy_of_the_weights_and_frees_it_during_backward():
    stage_2 = SHARDED | {"zero": 2, "micro_batch": 1, "seq_len": 4096}
    assert hwcfg.estimate_memory(LLAMA, **stage_2).breakdown["weights"] == 2 * PARAMETERS
    assert max(terms_at("embedding", **stage_2)["gathered weights"]) == 2 * HEAD


def test_a_sharded_evaluation_holds_the_gathered_head():
    """The tail, which is the head and the last norm, is gathered. So is its all-gather's buffer."""
    _, terms = evaluation.phases(step_of(**SHARDED), 1)[0].at_peak(1)
    resident = sum(term.size for term in terms if term.category not in ("activations", "logits"))
    assert resident >= 12 * PARAMETERS // 8 + 2 * 2 * (HEAD + 4096)


@pytest.mark.parametrize(("precision", "itemsize"), [("bf16-mixed", 4), ("bf16-true", 2)])
def test_an_evaluation_gathers_float32_logits_in_mixed_precision(precision, itemsize):
    step = step_of(precision=precision, world_size=4)
    assert evaluation.gathered_logits_bytes(step, 2) == (1 + 4) * 2 * 512 * 128_256 * itemsize
