"""TRL's rule for how many completions GRPO generates at once, over all ranks."""

import math

from hwcfg._base.keyword_error import KeywordError

STEP_SIZE = "{micro_batch} x {grad_accum} x {world_size}"  # a `name` for the check below


def generation_unit(num_generations: int, micro_batch: int, world_size: int) -> int:
    """A generation must have all of each prompt's completions, and fill whole micro batches."""
    return math.lcm(num_generations, micro_batch * world_size)


def require_whole_generation(
    name: str, size: int, num_generations: int, micro_batch: int, world_size: int
) -> None:
    """Raises an error if TRL would refuse this size. `name` is a template that says what it is."""
    unit = generation_unit(num_generations, micro_batch, world_size)
    if size % unit:
        raise KeywordError(
            "{trainer}='grpo' needs " + name + " to be a multiple of {num_generations} {group} and "
            "of {micro_batch} {micro} x {world_size} {ranks}, and {size} is not; the next that "
            "is would be {larger}",
            group=num_generations,
            micro=micro_batch,
            ranks=world_size,
            size=size,
            larger=size + -size % unit,
        )


def smallest_eval_batch(num_generations: int, world_size: int) -> int:
    """One pass of an evaluation, over all ranks, must have all of each prompt's completions too."""
    return generation_unit(num_generations, 1, world_size) // world_size


def require_whole_evaluation(eval_batch: int | None, num_generations: int, world_size: int) -> None:
    if eval_batch and eval_batch % smallest_eval_batch(num_generations, world_size):
        raise KeywordError(
            "{eval_batch}={size} contradicts {trainer}='grpo', which needs {eval_batch} x "
            "{world_size} {ranks} to be a multiple of {num_generations} {group}",
            size=eval_batch,
            ranks=world_size,
            group=num_generations,
        )
