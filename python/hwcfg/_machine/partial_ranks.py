"""A rank whose torch variables came from Lightning or a job script, and may not tell all.

Throughout, `own` is what those variables say, and `outer` is the scheduler's task, if any.
"""

import sys

from hwcfg._machine.rank import ALONE, Rank, first_known, text_of


def _copied_from(own: Rank, outer: Rank) -> bool:
    """Whether a job script exported torch's variables from the scheduler's, or some of them."""
    if own.rank is None and None not in (own.local_rank, own.node) and outer.local_rank is None:
        return False  # these are Lightning's, and the scheduler gave nothing to copy them from
    pairs = [
        (own.rank, outer.rank),
        (own.world_size, outer.world_size),
        (own.local_rank if own.rank is None else None, outer.local_rank),
    ]
    return all(mine is None or theirs is None or mine == theirs for mine, theirs in pairs)


def _is_gpu_of(number: int, local_rank: int, gpu_count: int | None) -> bool:
    """Whether a local rank takes this GPU out of `gpu_count`, or else out of any count."""
    if gpu_count:
        return number == local_rank % gpu_count
    return 2 * number < local_rank


def before_torch_environ(own: Rank, outer: Rank | None, gpu_count: int | None) -> Rank | None:
    """What the launcher itself said, if all six of torch's variables only repeat it."""
    if outer is None:
        return ALONE if own.world_size == 1 and own.node is None else None
    if own.local_rank is None or outer.local_rank is None:
        return None
    repeated = (
        own.rank == outer.rank
        and outer.world_size in (None, own.world_size)
        and outer.local_world_size in (None, own.local_world_size)
        and (
            own.local_rank == outer.local_rank
            or _is_gpu_of(own.local_rank, outer.local_rank, gpu_count)
        )
    )
    sizes = {"world_size": own.world_size, "local_world_size": own.local_world_size}
    return outer._replace(**sizes) if repeated else None


def _lightnings_own_rank() -> int:
    """A loaded Lightning keeps a rank here: the local one, until it has set the job up."""
    module = sys.modules.get("lightning_utilities.core.rank_zero")
    rank = getattr(getattr(module, "rank_zero_only", None), "rank", 0)
    return rank if type(rank) is int else 0


def _ranks_per_node(own: Rank, outer: Rank | None, gpu_count: int | None) -> int | None:
    """Lightning starts as many on each node, and does not say how many.

    That follows from the number of nodes, where a scheduler started one process on each; or else
    from the GPUs, as Lightning takes all that it sees unless told otherwise.
    """
    size, node = own.world_size, own.node or 0
    if own.local_world_size or not size:
        return own.local_world_size
    # A step of one node proves nothing: a job script may start one for each node.
    if outer and (outer.rank, outer.local_world_size) == (node, 1) and (outer.world_size or 1) > 1:
        count = size // (outer.world_size or 1)
    else:
        count = gpu_count or 0
    agrees = (own.local_rank or 0) < count <= size // (node + 1) and size % count == 0
    return count if agrees else None


def _lightning(own: Rank, outer: Rank | None, gpu_count: int | None) -> Rank:
    """ddp sets NODE_RANK, LOCAL_RANK and WORLD_SIZE; ddp_spawn only LOCAL_RANK and MASTER_PORT."""
    size, node, local_rank = own.world_size, own.node, own.local_rank or 0
    local_size = _ranks_per_node(own, outer, gpu_count)
    if node is None and (size == local_size if size else text_of("MASTER_PORT")):
        node = 0
    rank = None
    if node == 0 or (node and local_size):
        rank = node * (local_size or 0) + local_rank
    if node and max(node, local_rank) < (stated := _lightnings_own_rank()) != rank:
        rank, local_size = stated, None  # the job takes fewer GPUs than it sees, or none
    if size and size > 1 and local_rank + (node or 0) >= size:
        raise ValueError(f"LOCAL_RANK={local_rank} on node {node or 0} is beyond WORLD_SIZE={size}")
    return own._replace(launcher="lightning", rank=rank, local_world_size=local_size, node=node)


def completed(own: Rank, outer: Rank | None, gpu_count: int | None) -> Rank:
    # Kubeflow sets RANK to the pod's number, which all the ranks that Lightning starts inherit.
    if own.rank == own.node and (own.local_rank or _lightnings_own_rank() > (own.rank or 0)):
        own = own._replace(rank=None)
    by_torch = own.rank is not None or own.world_size is not None
    if outer and _copied_from(own, outer):
        if not by_torch:
            return outer._replace(local_rank=first_known(outer.local_rank, own.local_rank))
        known = {name: value for name, value in own._asdict().items() if value is not None}
        return outer._replace(**known | {"node": first_known(outer.node, own.node)})
    # LOCAL_RANK=0 and nothing else is left over in many a shell.
    if outer and outer.local_rank and not by_torch and own.local_rank == 0:
        return outer
    in_a_job = by_torch or own.local_rank or text_of("MASTER_PORT")
    if own.rank is None and own.local_rank is not None and in_a_job:
        return _lightning(own, outer, gpu_count)
    if own.rank and own.world_size is None:
        raise ValueError(f"RANK is {own.rank}, but WORLD_SIZE is not set")
    return own if by_torch else ALONE
