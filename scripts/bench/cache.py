"""Times a WeightCache hit against a lookup in a dict under a lock.

A hit makes no CUDA call, so a simulated GPU is used if there is no real one.
"""

from collections.abc import Iterator

from bench._fresh import result_of
from bench.harness import Row, at_most
from hwcfg.device import cuda_available

HITS = """
    import statistics, threading, timeit
    import numpy
    from hwcfg.device import WeightCache

    cache, lock, key = WeightCache(0), threading.Lock(), "blocks.500.attn"
    for n in range(1000):
        cache.put(f"blocks.{n}.attn", numpy.zeros(8))
    table = {f"blocks.{n}.attn": n for n in range(1000)}
    statements = "cache.get(key)", "with lock: table.get(key)"
    rounds = [[timeit.timeit(s, number=200_000, globals=globals()) for s in statements]
              for _ in range(15)]
    assert cache.stats()["misses"] == 0
    result = [statistics.median(column) / 200_000 * 1e9 for column in zip(*rounds)]
"""


def rows() -> Iterator[Row]:
    from support import process, sim

    simulated = {} if cuda_available() else sim.environment([sim.H100], runtime=True)
    ours, peer = result_of(HITS, process.environment(simulated))
    yield at_most("A cache hit", f"{ours:.0f} ns", f"locked dict {peer:.0f} ns", ours / peer, 1)
