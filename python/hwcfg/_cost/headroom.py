"""How much of a device's memory a plan leaves free. The check holds other jobs' use against it."""

# For the CUDA context and libraries' workspaces, or for Python and torch themselves in RAM.
FIXED_HEADROOM = 1 << 30
GPU_HEADROOM_PERCENT = 10  # the caching allocator's fragmentation
RAM_HEADROOM_PERCENT = 25  # that, the system and the loaders
HOST_HEADROOM_PERCENT = 10  # the system, while a GPU's weights pass through RAM


def budget_of(capacity_bytes: int, headroom_percent: int) -> int:
    """The most that a plan's tensors may take of so much memory."""
    return max(capacity_bytes * (100 - headroom_percent) // 100 - FIXED_HEADROOM, 0)
