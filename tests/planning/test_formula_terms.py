"""Checks single terms of the formulas against the size of the tensor that each one counts."""

from hwcfg._model.description import PassSettings
from hwcfg._model.recipe import Lora
from hwcfg._model.sources import describe
from support.models import tiny

LAYERS, HIDDEN_SIZE, VOCAB_SIZE, SEQ_LEN = 3, 128, 512, 64
LLAMA = tiny("llama", num_hidden_layers=LAYERS, hidden_size=HIDDEN_SIZE, vocab_size=VOCAB_SIZE)
BFLOAT16, FLOAT32 = 2, 4


def end_of_forward(**changes):
    settings = PassSettings(SEQ_LEN, BFLOAT16, BFLOAT16)._replace(**changes)
    moments = describe(LLAMA).profile(settings, 1).moments
    return next(m for m in moments if (m.name, m.layer) == ("forward", LAYERS))


def test_flash_attention_saves_its_output_twice_in_a_padded_batch():
    """The kernel saves its unpadded output, and o_proj saves the copy with the padding put back."""
    padded, unpadded = (
        end_of_forward(attn_implementation="flash_attention_2", attention_mask=mask).activations
        for mask in (True, False)
    )
    assert padded - unpadded == LAYERS * SEQ_LEN * HIDDEN_SIZE * BFLOAT16


def test_before_ampere_the_chunked_loss_needs_two_temporary_gradients_of_a_trained_head():
    """Liger then multiplies each chunk into a new tensor, and calls float() on that to add it."""

    def extra_bytes(lora):
        before, since = (
            end_of_forward(loss="chunked", lora=lora, ampere_or_later=ampere).buffers
            for ampere in (False, True)
        )
        return before - since

    assert extra_bytes(lora=None) == VOCAB_SIZE * HIDDEN_SIZE * (BFLOAT16 + FLOAT32)
    assert extra_bytes(Lora(8, "all-linear", 0.0)) == 0  # The head is frozen.
