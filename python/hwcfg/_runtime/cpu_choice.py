"""Chooses a rank's cores. Pure functions, so that every rank comes to the same answer."""

from hwcfg._core import Record
from hwcfg._machine import share

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._machine.rank import Rank
    from hwcfg._runtime.gpu_locality import Claims

    # One CPU, as _core.cpu_layout gives it.
    Location = tuple[int, int, int, int, bool]


class Core(Record):
    """The allowed CPUs of one physical core. An unknown node or cache is -1."""

    cpus: tuple[int, ...]
    node: int
    cache: int
    efficiency: bool


class Choice(Record):
    """A Binding before it is applied. `moves` is false where the affinity is to stay."""

    cpus: tuple[int, ...]
    numa_node: int | None
    threads: int
    moves: bool
    reason: str


def stay(allowed: share.Allowance, ranks: int, cause: str, node: int | None = None) -> Choice:
    return Choice(
        cpus=allowed.cpus,
        numa_node=node,
        threads=allowed.share(ranks),
        moves=False,
        reason=f"The affinity stays, as {cause}.",
    )


def choose(
    allowed: share.Allowance, cores: list[Core], rank: "Rank", claims: "Claims | None"
) -> Choice:
    """`cores` are those of the allowed CPUs, and `claims` is None where there is no GPU."""
    ranks, local_rank = rank.local_world_size, rank.local_rank
    if not cores:
        return stay(allowed, 1, "the machine's CPUs are unknown")
    if allowed.pinned:
        node, cause = _node_of(cores), "the launcher has pinned this rank"
        home = claims.gpu.numa_node if claims else None
        if home is not None and not {core.node for core in cores} & {home, -1}:
            cause += f", though not to NUMA node {home}, where its GPU is"
        return stay(allowed, ranks or 1, cause, node)
    if ranks is None or local_rank is None or (local_rank >= ranks > 1):
        cause = "the launcher does not say which of how many local ranks this is"
        return stay(allowed, ranks or 1, f"{cause} (pass local_rank and local_world_size)")
    if ranks > len(cores):
        cause = f"{ranks} local ranks need a core each, and the allowed CPUs make {len(cores)}"
        if share.openmp_pins() and len(cores) == 1:
            cause += " (under OMP_PROC_BIND, ranks inherit the one that OpenMP left the launcher)"
        return stay(allowed, ranks, cause)
    if claims:
        return _beside_gpu(allowed, cores, ranks, claims)
    if ranks == 1:
        return _take(allowed, cores, 1, "A node's only rank, with no GPU, keeps all its CPUs.")
    own = divide(cores, ranks)[local_rank]
    reason = f"Local rank {local_rank} of {ranks} gets {len(own)} of {len(cores)} allowed cores."
    return _take(allowed, own, ranks, reason)


def _beside_gpu(
    allowed: share.Allowance, cores: list[Core], ranks: int, claims: "Claims"
) -> Choice:
    gpu, node = f"GPU {claims.gpu.index}", claims.gpu.numa_node
    if node is None:
        return stay(allowed, ranks, f"the NUMA node of {gpu} is unknown")
    near, parts = [core for core in cores if core.node == node], claims.nodes.count(node)
    home = f"NUMA node {node}, where {gpu} is"
    if not near:
        return stay(allowed, ranks, f"{home}, has no CPU that this process may use")
    if parts > len(near):
        cause = f"{parts} ranks need a core each on {home}, and its allowed CPUs make {len(near)}"
        return stay(allowed, ranks, cause)
    own = divide(near, parts)[claims.nodes[: claims.own].count(node)]
    reason = f"This rank gets {len(own)} of the {len(near)} allowed cores on {home}."
    if claims.cautious:
        reason += f" It cannot tell the other ranks' GPUs, so it leaves room there for all {ranks}."
    choice = _take(allowed, own, ranks, reason)
    nodes: list[int | None] = [core.node for core in cores]
    if all(nodes.count(other) >= claims.nodes.count(other) for other in {*claims.nodes}):
        return choice
    # The ranks whose affinity stays run on these cores too.
    return choice._replace(threads=min(choice.threads, allowed.share(ranks)))


def _take(allowed: share.Allowance, own: list[Core], ranks: int, reason: str) -> Choice:
    cpus = tuple(sorted(cpu for core in own for cpu in core.cpus))
    threads = allowed.threads_on(len(cpus), ranks)
    return Choice(cpus=cpus, numa_node=_node_of(own), threads=threads, moves=True, reason=reason)


def _node_of(cores: list[Core]) -> int | None:
    nodes = {core.node for core in cores}
    return nodes.pop() if len(nodes) == 1 and -1 not in nodes else None


def whole_cores(locations: "list[Location]", allowed: tuple[int, ...]) -> list[Core]:
    """The cores of the allowed CPUs, with those of a node together, and those of a cache."""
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
    # The caches that a cpuset left whole go first, so that the remnants do not shift their edges.
    groups = sorted(by_cache.values(), key=lambda group: (group[0].node, -len(group)))
    return [core for group in groups for core in group]


def divide(cores: list[Core], parts: int) -> list[list[Core]]:
    """All the cores in `parts` sets, whose sizes differ by one at most."""
    if len({core.efficiency for core in cores}) > 1:
        # A job runs at the pace of its slowest rank, so none may get only the slow cores.
        by_speed = sorted(cores, key=lambda core: core.efficiency)
        return [by_speed[part::parts] for part in range(parts)]
    cuts = _best_cuts(cores, parts)
    return [cores[cuts[part] : cuts[part + 1]] for part in range(parts)]


def _best_cuts(cores: list[Core], parts: int) -> tuple[int, ...]:
    """Places the larger sets so that the most cuts fall between nodes, and then between caches."""

    def merit(cut: int) -> int:
        before, after = cores[cut - 1], cores[cut % len(cores)]
        return parts if before.node != after.node else int(before.cache != after.cache)

    size, spare = divmod(len(cores), parts)
    # For each count of spare cores given out so far, the best merit and its cuts.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for part in range(1, parts + 1):
        earlier, best = best, {}
        for given in range(min(part, spare) + 1):
            total, cuts = max(earlier[n] for n in (given - 1, given) if n in earlier)
            cut = part * size + given
            best[given] = total + merit(cut), (*cuts, cut)
    return best[spare][1]
