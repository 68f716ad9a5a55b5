"""The copies of experts' weights that transformers makes while a GPU generates for a small batch.

It copies an expert for each token that is sent to it, if it expects that to be quicker than a
grouped matmul. The rule is that of get_best_experts_implementation() in transformers 5.27.
"""

import bisect

from hwcfg._model.description import Model

_FASTEST_MEMORY = 8e12  # bytes a second, of any known card
# The host's time for a layer with a grouped matmul, and what it adds for each expert that is used.
_LAYER_SECONDS, _SECONDS_PER_EXPERT = 984e-6, 17.5e-6
_PASSES_OVER_A_COPY = 3


def expert_bytes(model: Model, itemsize: int) -> int:
    """Returns the size of all the matrices of one expert."""
    layer_elements = max(
        sum(p.size for p in block.parameters if p.role == "experts") for block in model.blocks
    )
    return itemsize * layer_elements // model.experts


def copied_bytes(model: Model, tokens: int, itemsize: int, memory_bandwidth: float | None) -> int:
    """Returns the most that the copies take in a pass over up to so many tokens."""
    if not model.experts:
        return 0
    size = expert_bytes(model, itemsize)
    bandwidth = memory_bandwidth or _FASTEST_MEMORY
    # If the router's number of choices is not known, any number of copies up to the limit can come.
    chosen = model.experts_per_token or 1
    most_tokens = tokens if model.experts_per_token else tokens * model.experts

    def prefers_grouped_matmul(count: int) -> bool:
        used = model.experts * (1 - (1 - chosen / model.experts) ** count)  # if routing is random
        grouped = _LAYER_SECONDS + used * (_SECONDS_PER_EXPERT + size / bandwidth)
        return _PASSES_OVER_A_COPY * count * chosen * size / bandwidth >= grouped

    copying = bisect.bisect_left(range(1, most_tokens + 1), True, key=prefers_grouped_matmul)
    return copying * chosen * size
