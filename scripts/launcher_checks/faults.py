"""Compares the results that a case's ranks saved with the expected ones."""

from collections.abc import Iterator
from typing import Any

from launcher_checks.cases import Ranks, Training

Saved = list[dict[str, Any]]
_NUMBERS = ("rank", "local_rank", "world_size", "local_world_size")


def _torch_environ_errors(case: Ranks, ranks: Saved) -> Iterator[str]:
    if case.refusal:
        if not all(case.refusal in rank.get("refusal", "") for rank in ranks):
            yield f"not every rank asked for {case.refusal}"
        return
    if refusals := {rank["refusal"] for rank in ranks if "refusal" in rank}:
        yield from refusals
        return
    variables = ranks[0]["variables"]
    several_nodes = len(case.node_sizes) > 1
    master_addr = variables.get("MASTER_ADDR") or (
        variables["SLURMD_NODENAME"] if several_nodes else "127.0.0.1"
    )
    for rank in ranks:
        expected = {field.upper(): str(rank["answer"][field]) for field in _NUMBERS}
        expected |= {"MASTER_ADDR": master_addr, "MASTER_PORT": ranks[0]["environ"]["MASTER_PORT"]}
        if rank["environ"] != expected:
            yield f"torch_environ() is {rank['environ']}, not {expected}"
        if rank["launch afterwards"] != rank["launch"]:
            yield f"the update turned {rank['launch']} into {rank['launch afterwards']}"


def rank_errors(case: Ranks, ranks: Saved) -> Iterator[str]:
    """Yields a message for each wrong value that the ranks reported.

    It also sorts `ranks`, and adds the values that the commands requested to each rank's answer.
    """
    ranks.sort(key=lambda rank: rank["answer"]["rank"])
    sizes = [size for size in case.node_sizes for _ in range(size)]
    if [rank["answer"]["rank"] for rank in ranks] != list(range(len(sizes))):
        yield f"{len(ranks)} of {len(sizes)} ranks answered"
        return
    for rank, size in zip(ranks, sizes, strict=True):
        requested = {"launcher": case.launcher, "world_size": len(sizes), "local_world_size": size}
        rank["answer"] = requested | rank["answer"]
        for field, expected in rank["answer"].items():
            found = rank["launch"][field]
            if found != expected and not (found is None and field in case.unstated):
                yield f"rank {rank['answer']['rank']}: {field} is {found}, not {expected}"
    yield from _torch_environ_errors(case, ranks)


def _step_errors(ranks: Saved) -> Iterator[str]:
    planned = ranks[0]["planned"]
    steps = list(zip(*(rank["steps"] for rank in ranks), strict=True))
    for number, step in enumerate(steps, 1):
        samples = [sample for rank in step for sample in rank["samples"]]
        if not len(samples) == len(set(samples)) == planned:
            yield (
                f"step {number} took {len(samples)} samples, {len(set(samples))} of them distinct, "
                f"and the plan has {planned}"
            )
        if len({rank["weights"] for rank in step}) > 1:
            yield f"the ranks' weights differ after step {number}"
    if len({step[0]["weights"] for step in steps}) < 2:
        yield "the weights never changed"


def training_errors(case: Training, ranks: Saved) -> Iterator[str]:
    jobs = [[rank for rank in ranks if rank["job"] == job] for job in range(len(case.commands))]
    if any(len(job) != case.ranks for job in jobs):
        yield f"{len(ranks)} of {case.ranks * len(jobs)} ranks answered"
    elif case.update:
        for job in jobs:
            yield from _step_errors(job)
        if len({rank["port"] for rank in ranks}) != len(jobs):
            yield "the jobs did not have one port each"
    else:
        for error in {rank.get("error", "no error") for rank in ranks}:
            if not (error.startswith("RuntimeError") and "torch_environ()" in error):
                yield f"hf_args() did not ask for torch_environ(), and the ranks ended in {error}"
        if any(rank["steps"] for rank in ranks):
            yield from _step_errors(ranks)
