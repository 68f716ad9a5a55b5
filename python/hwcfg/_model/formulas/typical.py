"""Makes up a decoder for a model that is given only as a number of parameters.

For memory, the decoder has the most memory-hungry features of current models, so that estimates err
high. A time should err neither way, so its work is that of a plain Llama of the same size.
"""

from hwcfg._base.lazy import lazy_attribute
from hwcfg._model.description import Parameter, PassSettings
from hwcfg._model.formulas.config import read_shape
from hwcfg._model.formulas.decoder import Decoder
from hwcfg._model.formulas.shape import Shape
from hwcfg._model.work import PassWork

_MIN_BILLIONS, _MAX_BILLIONS = 1e-4, 1e5
_LARGEST_VOCAB_SIZE, _USUAL_VOCAB_SIZE = 262_144, 128_256  # Gemma 3's and Llama 3's
_HEAD_DIM = 64


class _SizedDecoder(Decoder):
    has_module_names = False

    def __init__(self, parameters: int) -> None:
        shape = _llama_shape(parameters, _LARGEST_VOCAB_SIZE)._replace(
            norm="rms-float32", post_norms=True, qk_norms="head", logit_softcap=30.0
        )
        super().__init__(shape)
        # Rounding leaves some parameters over, and one more vector takes them.
        self.outer += (Parameter("remainder", "other", (parameters - self.parameters,)),)
        self.parameters = parameters
        self.summary = f"assumed to be {self.summary}, with Gemma's norms and capped logits"
        self.assumptions = (
            "only a size was given, so the model is assumed to be dense with a large vocabulary, "
            "which errs high for memory; its time is a plain Llama's",
        )

    @lazy_attribute
    def _plain(self) -> Decoder:
        return Decoder(_llama_shape(self.parameters, _USUAL_VOCAB_SIZE))

    def work(self, settings: PassSettings, micro_batch: int) -> PassWork:
        return self._plain.work(settings, micro_batch)


def typical_decoder(billions: float) -> Decoder:
    """Returns a dense decoder that has exactly this many billion parameters."""
    if not _MIN_BILLIONS <= billions <= _MAX_BILLIONS:
        raise ValueError(
            f"model is a size in billions of parameters, from {_MIN_BILLIONS:g} to "
            f"{_MAX_BILLIONS:,.0f}, not {billions:g}"
        )
    return _SizedDecoder(round(billions * 1e9))


def _llama_shape(parameters: int, most_vocab_size: int) -> Shape:
    # A layer has about 12 * hidden^2 parameters, and published models have about hidden / 100
    # layers. Start from the hidden size that this gives, and shrink it until the embedding fits.
    hidden = _HEAD_DIM * max(int((parameters * 100 / 12) ** (1 / 3) / _HEAD_DIM), 1)
    while hidden > _HEAD_DIM and 12 * hidden**3 // 100 + most_vocab_size * hidden > parameters:
        hidden -= _HEAD_DIM
    # A tiny model gets a smaller vocabulary, so that one layer still fits.
    vocab_size = min(most_vocab_size, parameters // hidden - 13 * hidden)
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
    return read_shape(config)
