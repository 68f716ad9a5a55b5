"""Splits the global batch exactly: micro_batch * grad_accum * world_size samples."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hwcfg._base.arguments import optional_count
from hwcfg._base.keyword_error import KeywordError, field
from hwcfg._plan.choice import Choice, as_given

DEFAULT_GLOBAL_BATCH = 64
_KEYWORDS = ("global_batch", "global_batch_tokens", "micro_batch", "grad_accum")
_PAIR = "2 sequences in a pair"


class Batch(NamedTuple):
    """The caller's keywords about the batch. Those that were not given are None.

    Attributes:
        sequences_per_sample: 2 if a sample is a pair.
        group: A number that the global batch must be a multiple of, such as a prompt's completions.
    """

    global_batch: int | None = None
    global_batch_tokens: int | None = None
    micro_batch: int | None = None
    grad_accum: int | None = None
    sequences_per_sample: int = 1
    group: int = 1

    def per_rank(self, seq_len: int | None, world_size: int) -> int:
        """Returns one rank's samples in a step, rounded up to a multiple of what is pinned."""
        pinned = (self.micro_batch or 1) * (self.grad_accum or 1)
        if self.micro_batch and self.grad_accum:
            return pinned
        sequences = self.global_batch or DEFAULT_GLOBAL_BATCH
        if self.global_batch_tokens and seq_len:
            sequences = -(-self.global_batch_tokens // (seq_len * self.sequences_per_sample))
        unit = math.lcm(world_size * pinned, self.group)
        return -(-sequences // unit) * unit // world_size

    def global_choice(self, seq_len: int | None, world_size: int) -> Choice:
        """Returns the global batch in sequences, with its reason."""
        sequences = self.per_rank(seq_len, world_size) * world_size
        if self.global_batch:
            return as_given(sequences)
        if self.global_batch_tokens:
            return Choice(sequences, "follows from global_batch_tokens")
        if self.micro_batch and self.grad_accum:
            return Choice(sequences, "follows from micro_batch and grad_accum")
        if sequences == DEFAULT_GLOBAL_BATCH:
            return Choice(sequences, "the default")
        reason = f"the default of {DEFAULT_GLOBAL_BATCH}, rounded up to divide evenly"
        return Choice(sequences, reason)

    def is_exact(self, seq_len: int | None, world_size: int) -> bool:
        """Whether the global batch comes out exactly as it was given."""
        sequences = self.per_rank(seq_len, world_size) * world_size
        tokens = seq_len and sequences * seq_len * self.sequences_per_sample
        return self.global_batch in (None, sequences) and self.global_batch_tokens in (None, tokens)

    def require_exact(self, seq_len: int | None, world_size: int) -> None:
        """Unless the global batch is exact, raises an error that names the nearest that are."""
        if self.is_exact(seq_len, world_size):
            return
        tokens = self.global_batch_tokens
        if tokens and not seq_len:
            raise KeywordError(
                "{global_batch_tokens} needs {seq_len}; this model's inputs have no length to set, "
                "so count samples with {global_batch}"
            )
        sample_tokens = (seq_len or 1) * self.sequences_per_sample
        if tokens and self.global_batch not in (None, tokens / sample_tokens):
            raise KeywordError(
                "{global_batch}={sequences} contradicts {global_batch_tokens}={tokens} "
                "at {seq_len} {length}; give one of them",
                sequences=self.global_batch,
                tokens=tokens,
                length=seq_len,
            )
        factors = {
            "seq_len": seq_len if tokens else None,
            _PAIR: 2 if tokens and self.sequences_per_sample == 2 else None,
            "world_size": world_size,
            "micro_batch": self.micro_batch,
            "grad_accum": self.grad_accum,
        }
        name = "global_batch_tokens" if tokens else "global_batch"
        raise _not_a_multiple(name, getattr(self, name), factors)


def _not_a_multiple(name: str, total: int, factors: dict[str, int | None]) -> KeywordError:
    unit = math.prod(filter(None, factors.values()))
    both_pinned = factors["micro_batch"] and factors["grad_accum"]
    named = (
        _PAIR if factor == _PAIR else f"{field(factor)} {value}"
        for factor, value in factors.items()
        if value
    )
    product = " x ".join(named)
    below = total - total % unit
    options = [unit] if both_pinned or not below else [below, below + unit]
    nearest, *other = sorted(options, key=lambda option: abs(option - total))
    return KeywordError(
        f"{field(name)}={total} is not {'equal to' if both_pinned else 'a multiple of'} "
        f"{product}; the nearest that can be kept is {nearest}"
        + "".join(f", and the next {option}" for option in other)
    )


def read_batch(keywords: Mapping[str, object]) -> Batch:
    return Batch(*(optional_count(name, keywords.get(name)) for name in _KEYWORDS))  # type: ignore[arg-type]


def largest_divisor(number: int, limit: int) -> int:
    """Returns the largest divisor of `number` that is at most `limit`, or else 1."""
    best = 1
    for small in range(1, min(limit, math.isqrt(number)) + 1):
        if number % small == 0:
            if number // small <= limit:
                return number // small
            best = small
    return best
