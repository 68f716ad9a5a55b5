"""The copies of experts' weights that transformers makes while a GPU generates for a small batch.

It copies an expert for each token that is sent to it, if it expects that to be quicker than a
grouped matmul. The rule is that of get_best_experts_implementation() in transformers 5.27.
"""

from hwcfg._model.description import Model

_FASTEST_MEMORY = 8e12  # bytes a second, of any known card
# The host's time for a layer with a grouped matmul, and what it adds for each expert that is used.
_LAYER_SECONDS, _SECONDS_PER_EXPERT = 1.008e-3, 17.5e-6
_PASSES_OVER_A_COPY = 3


def copied_bytes(model: Model, tokens: int, itemsize: int, memory_bandwidth: float | None) -> int:
    """Returns the most that the copies take in a pass over up to so many tokens."""
    if not model.experts:
        return 0
    layer_elements = max(
        sum(p.size for p in block.parameters if p.role == "experts") for block in model.blocks
    )
    expert_bytes = itemsize * layer_elements // model.experts
    choices = tokens * (model.experts_per_token or model.experts)
    used = min(choices, model.experts)
    host_seconds = _LAYER_SECONDS + used * _SECONDS_PER_EXPERT
    # In the time of the grouped matmul, the GPU could move this many bytes.
    break_even = host_seconds * (memory_bandwidth or _FASTEST_MEMORY) + used * expert_bytes
    most_copies = int(break_even / _PASSES_OVER_A_COPY) // expert_bytes
    return expert_bytes * min(choices, most_copies - most_copies % (model.experts_per_token or 1))
