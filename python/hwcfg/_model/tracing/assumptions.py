"""The sentences that tell the user what a trace assumes, and the tests of when each applies."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from hwcfg._model.tracing import torch_private
from hwcfg._model.tracing.building import has_untied_head
from hwcfg._model.tracing.meta_model import MetaModel
from hwcfg._model.tracing.timeline import Timeline

NO_LOSS = (
    "the model computes no loss for this sample, so a float32 cross-entropy over its output is "
    "counted"
)
UNUSED_WEIGHTS = (
    "every trainable parameter gets a gradient, even those that this sample does not reach"
)
RANDOM_NUMBERS = (
    "no step needs more than the largest of three traces, in which Python's and NumPy's random "
    "numbers are low, high and mixed"
)
_RECURRENT_CLASS_NAME_PARTS = ("mamba", "deltanet", "mixer", "rwkv")


def about_config(fields: Mapping[str, Any], model: MetaModel) -> Iterator[str]:
    if not fields.get("architectures"):
        yield f"the head is {type(model.hf_model).__name__}'s, as the config names none"
    if has_untied_head(fields, model.hf_model):
        yield "the checkpoint has a head of its own, which from_pretrained leaves untied"
    if model.uses_cache:
        yield "use_cache is off, as Trainer sets it"


def about_modules(model: MetaModel) -> Iterator[str]:
    classes = {type(module) for module in model.modules}
    hf_names = [c.__name__.lower() for c in classes if c.__module__.startswith("transformers.")]
    if any("expert" in name or "moe" in name for name in hf_names):
        yield "tokens are routed evenly among the experts"
    if any(part in name for name in hf_names for part in _RECURRENT_CLASS_NAME_PARTS):
        yield "recurrent layers run in torch, without optional kernel packages"
    settings = (item for config, _ in model.configs for item in vars(config).items())
    if any(name.endswith("layerdrop") and rate for name, rate in settings):
        yield "no layer is dropped at random"
    if any(issubclass(cls, torch_private.ConvolutionBase) for cls in classes):
        yield "on a GPU, a convolution's workspace is at most a copy of its input and its output"
    if has_torch_rnn(model):
        yield "torch's recurrent layers need as much memory on a GPU as on the CPU"
    if model.is_compiled:
        yield "compiled code needs as much memory as it would without torch.compile"


def has_torch_rnn(model: MetaModel) -> bool:
    return any(isinstance(module, nn.RNNBase) for module in model.modules)


def has_unused_weights(model: MetaModel, outputs: list[Any], timeline: Timeline) -> bool:
    """Whether some trained weight has no effect on the outputs. Call this during a trace."""
    pending, nodes = [tensor.grad_fn for tensor in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    used = {id(getattr(node, "variable", None)) for node in nodes}
    layers = list(model.layers.values())
    for call in timeline.layer_calls:
        if call.template:  # A skipped layer's weights are not in the graph.
            used |= set(map(id, layers[call.layer].parameters()))
    with torch_private.no_torch_function():
        return any(p.requires_grad and id(p) not in used for p in model.module.parameters())
