"""The exceptions raised inside a trace. local_tracer.py turns each into a ValueError."""

TRITON_ADVICE = (
    "which needs real memory. Plan before the model is patched with such kernels; "
    "loss='chunked' or loss='fused' then counts Liger's"
)


class Untraceable(Exception):
    """The model cannot be traced. The text continues the sentence "MODEL cannot be traced: "."""


class UnsupportedSetting(Exception):
    """The model cannot be traced with one of the settings. The text is a whole sentence."""


class SyntheticSampleFailed(Exception):
    """The model failed on a made-up image or sound. The text describes it, and the cause is why."""


class LossReached(Exception):
    """Ends the forward pass at the head, because a chunked loss never makes the full logits."""

    def __init__(self, loss: object) -> None:
        self.loss = loss
