"""Completes a rank whose torch variables were set only in part, by Lightning or a job script.

In every function, `from_torch` is the rank that torch's variables describe, and `task` is the rank
that a scheduler's or MPI's variables describe, if there is one.
"""

import sys

from hwcfg._machine.rank import ALONE, Rank, env_text, first_not_none


def _was_copied_from(from_torch: Rank, task: Rank) -> bool:
    """Whether a job script copied some or all of torch's variables from the scheduler's."""
    if (
        from_torch.rank is None
        and None not in (from_torch.local_rank, from_torch.node)
        and task.local_rank is None
    ):
        return False  # Lightning set them, since the scheduler has no local rank to copy
    pairs = [
        (from_torch.rank, task.rank),
        (from_torch.world_size, task.world_size),
        (from_torch.local_rank if from_torch.rank is None else None, task.local_rank),
    ]
    return all(mine is None or theirs is None or mine == theirs for mine, theirs in pairs)


def _could_be_gpu_index(number: int, local_rank: int, gpu_count: int | None) -> bool:
    """Whether launch() gives `local_rank` GPU `number`; with no `gpu_count`, for some count."""
    if gpu_count:
        return number == local_rank % gpu_count
    return 2 * number < local_rank


def before_torch_environ(from_torch: Rank, task: Rank | None, gpu_count: int | None) -> Rank | None:
    """Returns the launcher's own rank if torch_environ() could have set torch's variables.

    launch() then gives the same result before and after they are exported. Otherwise returns None.
    """
    if task is None:
        return ALONE if from_torch.world_size == 1 and from_torch.node is None else None
    if from_torch.local_rank is None or task.local_rank is None:
        return None
    repeated = (
        from_torch.rank == task.rank
        and task.world_size in (None, from_torch.world_size)
        and task.local_world_size in (None, from_torch.local_world_size)
        and (
            from_torch.local_rank == task.local_rank
            or _could_be_gpu_index(from_torch.local_rank, task.local_rank, gpu_count)
        )
    )
    sizes = {"world_size": from_torch.world_size, "local_world_size": from_torch.local_world_size}
    return task._replace(**sizes) if repeated else None


def _rank_stored_by_lightning() -> int:
    """Returns an imported Lightning's rank, which is the local rank until the job is set up."""
    module = sys.modules.get("lightning_utilities.core.rank_zero")
    rank = getattr(getattr(module, "rank_zero_only", None), "rank", 0)
    return rank if type(rank) is int else 0


def _ranks_per_node(from_torch: Rank, task: Rank | None, gpu_count: int | None) -> int | None:
    """Infers the local world size, which is equal on all nodes but is in no Lightning variable.

    If a scheduler started one process per node, it follows from the number of nodes. Otherwise it
    is the number of GPUs, because Lightning uses all visible GPUs by default.
    """
    size, node = from_torch.world_size, from_torch.node or 0
    if from_torch.local_world_size or not size:
        return from_torch.local_world_size
    # A one-node step does not give the number of nodes, as a script may start one step per node.
    if task and (task.rank, task.local_world_size) == (node, 1) and (task.world_size or 1) > 1:
        count = size // (task.world_size or 1)
    else:
        count = gpu_count or 0
    agrees = (from_torch.local_rank or 0) < count <= size // (node + 1) and size % count == 0
    return count if agrees else None


def _lightning_rank(from_torch: Rank, task: Rank | None, gpu_count: int | None) -> Rank:
    """ddp sets NODE_RANK, LOCAL_RANK and WORLD_SIZE; ddp_spawn only LOCAL_RANK and MASTER_PORT."""
    size, node, local_rank = from_torch.world_size, from_torch.node, from_torch.local_rank or 0
    local_size = _ranks_per_node(from_torch, task, gpu_count)
    if node is None and (size == local_size if size else env_text("MASTER_PORT")):
        node = 0
    rank = None
    if node == 0 or (node and local_size):
        rank = node * (local_size or 0) + local_rank
    if node and max(node, local_rank) < (stored := _rank_stored_by_lightning()) != rank:
        rank, local_size = stored, None  # the job uses fewer GPUs than it sees, or none
    if size and size > 1 and local_rank + (node or 0) >= size:
        raise ValueError(f"LOCAL_RANK={local_rank} on node {node or 0} is beyond WORLD_SIZE={size}")
    return from_torch._replace(
        launcher="lightning", rank=rank, local_world_size=local_size, node=node
    )


def complete_rank(from_torch: Rank, task: Rank | None, gpu_count: int | None) -> Rank:
    # Kubeflow sets RANK to the pod's number, which all the ranks that Lightning starts inherit.
    if from_torch.rank == from_torch.node and (
        from_torch.local_rank or _rank_stored_by_lightning() > (from_torch.rank or 0)
    ):
        from_torch = from_torch._replace(rank=None)
    has_rank_or_size = from_torch.rank is not None or from_torch.world_size is not None
    if task and _was_copied_from(from_torch, task):
        if not has_rank_or_size:
            return task._replace(local_rank=first_not_none(task.local_rank, from_torch.local_rank))
        known = {name: value for name, value in from_torch._asdict().items() if value is not None}
        return task._replace(**known | {"node": first_not_none(task.node, from_torch.node)})
    # Many shells have a leftover LOCAL_RANK=0 and none of torch's other variables.
    if task and task.local_rank and not has_rank_or_size and from_torch.local_rank == 0:
        return task
    in_a_job = has_rank_or_size or from_torch.local_rank or env_text("MASTER_PORT")
    if from_torch.rank is None and from_torch.local_rank is not None and in_a_job:
        return _lightning_rank(from_torch, task, gpu_count)
    if from_torch.rank and from_torch.world_size is None:
        raise ValueError(f"RANK is {from_torch.rank}, but WORLD_SIZE is not set")
    return from_torch if has_rank_or_size else ALONE
