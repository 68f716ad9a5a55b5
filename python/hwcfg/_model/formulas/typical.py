"""A decoder for a size alone. It takes after today's most demanding ones, so as to err high."""

from hwcfg._model.description import Parameter
from hwcfg._model.formulas.config import read_shape
from hwcfg._model.formulas.decoder import Decoder

_SIZE_RANGE_BILLIONS = (1e-4, 1e5)
_VOCABULARY = 262_144  # Gemma 3's, the largest among the families
_HEAD_DIM = 64


def typical_decoder(billions: float) -> Decoder:
    least, most = _SIZE_RANGE_BILLIONS
    if not least <= billions <= most:
        raise ValueError(
            f"model is a size in billions of parameters, from {least:g} to {most:,.0f}, "
            f"not {billions:g}"
        )
    parameters = round(billions * 1e9)
    # A layer has about 12 * hidden^2 parameters, and published models about hidden / 100 layers.
    hidden = _HEAD_DIM * max(int((parameters * 100 / 12) ** (1 / 3) / _HEAD_DIM), 1)
    while hidden > _HEAD_DIM and 12 * hidden**3 // 100 + _VOCABULARY * hidden > parameters:
        hidden -= _HEAD_DIM
    vocabulary = min(_VOCABULARY, parameters // hidden - 13 * hidden)
    in_layers = parameters - (vocabulary + 1) * hidden
    layers = round(in_layers / (12 * hidden**2))
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // _HEAD_DIM,
        # The MLP takes what attention's four matrices and the norms leave.
        "intermediate_size": (in_layers // (layers * hidden) - 4 * hidden - 6) // 3,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }
    shape = read_shape(config)._replace(
        norm="rms-float32", post_norms=True, query_norms="head", logit_cap=30.0
    )
    remainder = Parameter("remainder", "other", (parameters - Decoder(shape).parameters,))
    decoder = Decoder(shape)
    decoder.outer += (remainder,)
    decoder.summary = f"assumed to be {decoder.summary}, with Gemma's norms and capped logits"
    decoder.assumptions = (
        "a size alone is taken for a dense model with a large vocabulary, which errs high",
    )
    return decoder
