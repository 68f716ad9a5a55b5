"""Makes up a decoder for a model that is given only as a number of parameters.

The decoder has the most memory-hungry features of current models, so that estimates err high.
"""

from hwcfg._model.description import Parameter
from hwcfg._model.formulas.config import read_shape
from hwcfg._model.formulas.decoder import Decoder

_MIN_BILLIONS, _MAX_BILLIONS = 1e-4, 1e5
_VOCAB_SIZE = 262_144  # Gemma 3's, which is the largest among the families
_HEAD_DIM = 64


def typical_decoder(billions: float) -> Decoder:
    """Returns a dense decoder that has exactly this many billion parameters."""
    if not _MIN_BILLIONS <= billions <= _MAX_BILLIONS:
        raise ValueError(
            f"model is a size in billions of parameters, from {_MIN_BILLIONS:g} to "
            f"{_MAX_BILLIONS:,.0f}, not {billions:g}"
        )
    parameters = round(billions * 1e9)
    # A layer has about 12 * hidden^2 parameters, and published models have about hidden / 100
    # layers. Start from the hidden size that this gives, and shrink it until the embedding fits.
    hidden = _HEAD_DIM * max(int((parameters * 100 / 12) ** (1 / 3) / _HEAD_DIM), 1)
    while hidden > _HEAD_DIM and 12 * hidden**3 // 100 + _VOCAB_SIZE * hidden > parameters:
        hidden -= _HEAD_DIM
    # A tiny model gets a smaller vocabulary, so that one layer still fits.
    vocab_size = min(_VOCAB_SIZE, parameters // hidden - 13 * hidden)
    parameters_in_layers = parameters - (vocab_size + 1) * hidden
    layers = round(parameters_in_layers / (12 * hidden**2))
    # The MLP's three matrices take what is left after attention's four matrices and six norms.
    intermediate_size = (parameters_in_layers // (layers * hidden) - 4 * hidden - 6) // 3
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // _HEAD_DIM,
        "intermediate_size": intermediate_size,
        "vocab_size": vocab_size,
        "tie_word_embeddings": True,
    }
    shape = read_shape(config)._replace(
        norm="rms-float32", post_norms=True, qk_norms="head", logit_softcap=30.0
    )
    decoder = Decoder(shape)
    # Rounding leaves some parameters over, and one more vector takes them.
    decoder.outer += (Parameter("remainder", "other", (parameters - decoder.parameters,)),)
    decoder.parameters = parameters
    decoder.summary = f"assumed to be {decoder.summary}, with Gemma's norms and capped logits"
    decoder.assumptions = (
        "only a size was given, so the model is assumed to be dense with a large vocabulary, "
        "which errs high",
    )
    return decoder
