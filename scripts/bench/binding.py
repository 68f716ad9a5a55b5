"""How long bind() takes, and what it gains where ranks have more threads than CPUs."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench._fresh import seconds
from bench.harness import Row, alternate, at_least, milliseconds

RANKS = 2
# One rank of a data-parallel job. It prints its median step after the first, all-reduce included.
TRAIN = """
import statistics, sys, time
import torch, torch.distributed as dist
import hwcfg

if sys.argv[1] == "bind":
    assert hwcfg.bind().applied
place = hwcfg.launch()
dist.init_process_group("gloo", sys.argv[2], rank=place.rank, world_size=place.world_size)
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 2))
optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(16, 64, 128)
steps, longest = [], torch.zeros(())
while len(steps) < 2 or longest < 3:  # seconds, by the same count on every rank
    start = time.perf_counter()
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    steps.append(time.perf_counter() - start)
    dist.all_reduce(longest.fill_(sum(steps[1:])), dist.ReduceOp.MAX)
print(statistics.median(steps[1:]))
del model
dist.destroy_process_group()
"""


def _step_seconds(mode: str) -> float:
    """The ranks start as under srun or mpirun, which leave each pool the whole machine."""
    env = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(RANKS))
    env |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", TRAIN, mode, Path(folder, "store").as_uri()]
        ranks = [
            subprocess.Popen(
                command,
                env=env | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                stdout=subprocess.PIPE,
            )
            for rank in range(RANKS)
        ]
        try:
            return max(float(rank.communicate(timeout=120)[0]) for rank in ranks)
        finally:
            for rank in ranks:
                rank.kill()


def rows() -> Iterator[Row]:
    codes = "import hwcfg; hwcfg.bind()", "import torch"
    ours, peer = alternate(*(partial(seconds, code) for code in codes), rounds=11)
    measure = "Cold `import hwcfg`, `bind()`"
    yield at_least(measure, milliseconds(ours), f"torch {milliseconds(peer)}", peer / ours, 300)

    bound, free = alternate(partial(_step_seconds, "bind"), partial(_step_seconds, "no"), rounds=3)
    measure = f"A small transformer's training step on {RANKS} CPU ranks, after `bind()`"
    without = f"without it {milliseconds(free)}"
    yield Row(measure, milliseconds(bound), without, f"{free / bound:.2f}x", "", None)
