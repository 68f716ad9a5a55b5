"""What a trace takes for granted about a module, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hwcfg._model.tracing.building import has_untied_head
from hwcfg._model.tracing.subject import Subject
from hwcfg._model.tracing.timeline import Timeline

NO_LOSS = (
    "it computes no loss of its own here, so a float32 cross-entropy over its output is counted"
)
UNREACHED = "every trainable parameter gets a gradient, even those that this sample does not reach"
DRAWS = (
    "no step takes more than the largest of three, in which Python's and NumPy's random numbers "
    "are low, high and mixed"
)
_RECURRENT = ("mamba", "deltanet", "mixer", "rwkv")


def of_config(fields: Mapping[str, Any], subject: Subject) -> Iterator[str]:
    if not fields.get("architectures"):
        yield f"the head is {type(subject.pretrained).__name__}'s, as the config names none"
    if has_untied_head(fields, subject.pretrained):
        yield "the checkpoint has a head of its own, which from_pretrained leaves untied"
    if subject.has_cache:
        yield "use_cache is off, as Trainer sets it"


def of_modules(subject: Subject) -> Iterator[str]:
    classes = {type(module) for module in subject.modules}
    library = [c.__name__.lower() for c in classes if c.__module__.startswith("transformers.")]
    if any("expert" in name or "moe" in name for name in library):
        yield "tokens are routed evenly among the experts"
    if any(word in name for name in library for word in _RECURRENT):
        yield "recurrent layers run in torch, without optional kernel packages"
    rates = (v for c, _ in subject.configs for k, v in vars(c).items() if k.endswith("layerdrop"))
    if any(rates):
        yield "no layer is dropped at random"
    if any(issubclass(cls, nn.modules.conv._ConvNd) for cls in classes):
        yield "on a GPU, a convolution's workspace is at most a copy of its input and its result"
    if any(issubclass(cls, nn.RNNBase) for cls in classes):
        yield "on a GPU, torch's recurrent layers keep what they keep on the CPU"
    if subject.is_compiled:
        yield "compiled code keeps what it would keep as it is written"


def leaves_weights_unreached(subject: Subject, results: list[Any], timeline: Timeline) -> bool:
    """Whether the results depend on only some of the trained weights. Call it during a trace."""
    pending, nodes = [tensor.grad_fn for tensor in results], set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    reached = {id(getattr(node, "variable", None)) for node in nodes}
    layers = list(subject.layers.values())
    for call in (call for call in timeline.calls if call.like):
        reached |= set(map(id, layers[call.layer].parameters()))
    with torch._C.DisableTorchFunction():
        return any(p.requires_grad and id(p) not in reached for p in subject.module.parameters())
