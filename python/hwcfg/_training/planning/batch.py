"""Splits the global batch exactly: micro_batch * grad_accum * world_size * seq_len tokens."""

import math


def sequences_per_rank(
    tokens: int, seq_len: int, world_size: int, micro_batch: int | None, grad_accum: int | None
) -> int:
    factors = {
        "seq_len": seq_len,
        "world_size": world_size,
        "micro_batch": micro_batch,
        "grad_accum": grad_accum,
    }
    unit = math.prod(filter(None, factors.values()))
    both_pinned = bool(micro_batch and grad_accum)
    if tokens == unit or (tokens % unit == 0 and not both_pinned):
        return tokens // (seq_len * world_size)

    product = " x ".join(f"{name} {value}" for name, value in factors.items() if value)
    below = tokens - tokens % unit
    options = [unit] if both_pinned or not below else [below, below + unit]
    nearest, *other = sorted(options, key=lambda option: abs(option - tokens))
    raise ValueError(
        f"global_batch_tokens={tokens} is not {'equal to' if both_pinned else 'a multiple of'} "
        f"{product}; the nearest that can be kept is {nearest}"
        + "".join(f", and the next {option}" for option in other)
    )


def largest_divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` that is at most `limit`, which is at least 1."""
    best = 1
    for small in range(1, min(limit, math.isqrt(number)) + 1):
        if number % small == 0:
            if number // small <= limit:
                return number // small
            best = small
    return best
