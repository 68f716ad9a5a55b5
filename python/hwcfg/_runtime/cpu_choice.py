"""Chooses a rank's cores. The choice is deterministic, so all ranks compute the same split."""

from hwcfg._core import Record
from hwcfg._machine import share

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._machine.rank import Rank
    from hwcfg._runtime.gpu_locality import NumaClaims

    # One CPU from _core.cpu_layout: its number, NUMA node, last-level cache and core, and whether
    # it is an efficiency core.
    Location = tuple[int, int, int, int, bool]


class Core(Record):
    """The allowed CPUs of one physical core. An unknown node or cache is -1."""

    cpus: tuple[int, ...]
    node: int
    cache: int
    efficiency: bool


class CpuChoice(Record):
    """A Binding before it is applied. `sets_affinity` is False if the affinity is to be kept."""

    cpus: tuple[int, ...]
    numa_node: int | None
    threads: int
    sets_affinity: bool
    reason: str


def keep_affinity(
    allowed: share.Allowance, ranks: int, cause: str, node: int | None = None
) -> CpuChoice:
    return CpuChoice(
        cpus=allowed.cpus,
        numa_node=node,
        threads=allowed.share(ranks),
        sets_affinity=False,
        reason=f"The CPU affinity is unchanged because {cause}.",
    )


def choose(
    allowed: share.Allowance, cores: list[Core], rank: "Rank", claims: "NumaClaims | None"
) -> CpuChoice:
    """Chooses this rank's part of the allowed `cores`. `claims` is None if there is no GPU."""
    ranks, local_rank = rank.local_world_size, rank.local_rank
    if not cores:
        return keep_affinity(allowed, 1, "the machine's CPUs are unknown")
    if allowed.pinned:
        node, cause = _common_node(cores), "the launcher has pinned this rank"
        home = claims.gpu.numa_node if claims else None
        if home is not None and not {core.node for core in cores} & {home, -1}:
            cause += f", though not to NUMA node {home}, where its GPU is"
        return keep_affinity(allowed, ranks or 1, cause, node)
    if ranks is None or local_rank is None or (local_rank >= ranks > 1):
        cause = "the launcher does not provide the local rank and local world size"
        return keep_affinity(allowed, ranks or 1, f"{cause} (pass local_rank and local_world_size)")
    if ranks > len(cores):
        cause = f"{ranks} local ranks need a core each, and only {len(cores)} can be used"
        if share.openmp_pins_threads() and len(cores) == 1:
            cause += (
                " (under OMP_PROC_BIND, OpenMP pins the launcher to one core, which ranks inherit)"
            )
        return keep_affinity(allowed, ranks, cause)
    if claims:
        return _choose_near_gpu(allowed, cores, ranks, claims)
    if ranks == 1:
        return _pin_to(allowed, cores, 1, "A node's only rank, with no GPU, keeps all its CPUs.")
    own = divide(cores, ranks)[local_rank]
    reason = f"Local rank {local_rank} of {ranks} gets {len(own)} of {len(cores)} allowed cores."
    return _pin_to(allowed, own, ranks, reason)


def _choose_near_gpu(
    allowed: share.Allowance, cores: list[Core], ranks: int, claims: "NumaClaims"
) -> CpuChoice:
    gpu, node = f"GPU {claims.gpu.index}", claims.gpu.numa_node
    if node is None:
        return keep_affinity(allowed, ranks, f"the NUMA node of {gpu} is unknown")
    near, parts = [core for core in cores if core.node == node], claims.nodes.count(node)
    home = f"NUMA node {node}, where {gpu} is"
    if not near:
        return keep_affinity(allowed, ranks, f"{home}, has no CPU that this process may use")
    if parts > len(near):
        cause = f"{parts} ranks need a core each on {home}, and only {len(near)} can be used there"
        return keep_affinity(allowed, ranks, cause)
    own = divide(near, parts)[claims.nodes[: claims.own].count(node)]
    reason = f"This rank gets {len(own)} of the {len(near)} allowed cores on {home}."
    if claims.reserves_for_unseen_gpus:
        reason += f" It cannot see the other ranks' GPUs, so it leaves room there for all {ranks}."
    choice = _pin_to(allowed, own, ranks, reason)
    nodes: list[int | None] = [core.node for core in cores]
    if all(nodes.count(other) >= claims.nodes.count(other) for other in {*claims.nodes}):
        return choice
    # Some node has too few cores for its ranks. Those ranks stay unpinned and run here too.
    return choice._replace(threads=min(choice.threads, allowed.share(ranks)))


def _pin_to(allowed: share.Allowance, own: list[Core], ranks: int, reason: str) -> CpuChoice:
    cpus = tuple(sorted(cpu for core in own for cpu in core.cpus))
    threads = allowed.threads_for(len(cpus), ranks)
    return CpuChoice(
        cpus=cpus, numa_node=_common_node(own), threads=threads, sets_affinity=True, reason=reason
    )


def _common_node(cores: list[Core]) -> int | None:
    nodes = {core.node for core in cores}
    return nodes.pop() if len(nodes) == 1 and -1 not in nodes else None


def group_into_cores(locations: "list[Location]", allowed: tuple[int, ...]) -> list[Core]:
    """Groups the allowed CPUs into physical cores, ordered by NUMA node and last-level cache."""
    known = {location[0]: location for location in locations}
    threads: dict[int, list[Location]] = {}
    for cpu in allowed:
        location = known.get(cpu, (cpu, -1, -1, -1, False))
        threads.setdefault(location[3] if location[3] >= 0 else ~cpu, []).append(location)
    by_cache: dict[tuple[int, int], list[Core]] = {}
    for siblings in threads.values():
        _, node, cache, _, efficiency = siblings[0]
        cpus = tuple(location[0] for location in siblings)
        core = Core(cpus=cpus, node=node, cache=cache, efficiency=efficiency)
        by_cache.setdefault((node, cache), []).append(core)
    # A cpuset may include only part of a cache's cores. Complete caches come first, so that the
    # partial ones do not shift the boundaries between ranks off the caches' boundaries.
    groups = sorted(by_cache.values(), key=lambda group: (group[0].node, -len(group)))
    return [core for group in groups for core in group]


def divide(cores: list[Core], parts: int) -> list[list[Core]]:
    """Splits the cores into `parts` sets whose sizes differ by at most one."""
    if len({core.efficiency for core in cores}) > 1:
        # A job runs at the pace of its slowest rank, so none may get only the slow cores.
        by_speed = sorted(cores, key=lambda core: core.efficiency)
        return [by_speed[part::parts] for part in range(parts)]
    cuts = _best_cuts(cores, parts)
    return [cores[cuts[part] : cuts[part + 1]] for part in range(parts)]


def _best_cuts(cores: list[Core], parts: int) -> tuple[int, ...]:
    """Returns the indices at which to split `cores`, including 0 and len(cores).

    Some sets get one spare core. Dynamic programming chooses which, so that as many cuts as
    possible fall between NUMA nodes, and then between caches.
    """

    def score(cut: int) -> int:
        before, after = cores[cut - 1], cores[cut % len(cores)]
        return parts if before.node != after.node else int(before.cache != after.cache)

    size, spare = divmod(len(cores), parts)
    # Maps the number of spare cores given out so far to the best score and its cuts.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for part in range(1, parts + 1):
        earlier, best = best, {}
        for given in range(min(part, spare) + 1):
            total, cuts = max(earlier[n] for n in (given - 1, given) if n in earlier)
            cut = part * size + given
            best[given] = total + score(cut), (*cuts, cut)
    return best[spare][1]
