"""How much of a device's memory a plan leaves free.

`hwcfg check` reports a card as occupied once other jobs hold more than this.
"""

# This covers the CUDA context and the libraries' workspaces, or Python and torch themselves in RAM.
FIXED_HEADROOM = 1 << 30
GPU_HEADROOM_PERCENT = 10  # for fragmentation in the caching allocator
RAM_HEADROOM_PERCENT = 25  # for fragmentation, the system and the data loaders
HOST_HEADROOM_PERCENT = 10  # for the system, while a GPU's weights pass through RAM


def budget_of(capacity_bytes: int, headroom_percent: int) -> int:
    """Returns the most that a plan's tensors may take on a device with this capacity."""
    return max(capacity_bytes * (100 - headroom_percent) // 100 - FIXED_HEADROOM, 0)


def capacity_for(tensor_bytes: int, headroom_percent: int) -> int:
    """Returns the least capacity whose budget has room for these tensors."""
    return -(-(tensor_bytes + FIXED_HEADROOM) * 100 // (100 - headroom_percent))
