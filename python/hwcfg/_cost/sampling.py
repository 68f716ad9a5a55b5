"""The copies of the last token's logits that transformers' generate() makes to draw the next."""

from hwcfg._model.description import FLOAT32, Model, PassProfile

# generate() keeps the last token's float32 logits and probabilities during the next pass. To draw a
# token it holds the new logits, their copy for the temperature, the probabilities, and the noise.
_KEPT_FLOATS_PER_LOGIT, _SAMPLING_FLOATS_PER_LOGIT = 2, 4
# top_p adds a sorted copy with its int64 indexes, their softmax and its running sum, and a GPU
# needs a second such copy while it sorts. top_k and a repetition penalty each add one more copy.
_FILTERING_FLOATS_PER_LOGIT = 10


def with_sampling(model: Model, profile: PassProfile, *, filters: bool) -> PassProfile:
    """Adds the copies to a pass of generate(). `filters` is for top_p, top_k and the like."""
    at_head = _SAMPLING_FLOATS_PER_LOGIT + filters * _FILTERING_FLOATS_PER_LOGIT
    moments, row_bytes = [], FLOAT32 * model.vocabulary
    for moment in profile.moments:
        rows = at_head if moment.layer == model.layer_count else _KEPT_FLOATS_PER_LOGIT
        moments.append(moment._replace(logits=moment.logits + rows * row_bytes))
    return PassProfile(moments, input_bytes=profile.input_bytes)
