"""What the README's recipe must lead to."""

import os


def hwcfg(recipe):
    first_line, *plan = recipe.output.splitlines()
    device, rank, threads, ram_bytes = first_line.split()
    assert (device, rank) == (recipe.here.device, "0") and 1 <= int(threads) <= os.cpu_count()
    assert int(ram_bytes) > 0
    choices = dict(line.split()[:2] for line in plan if len(line.split()) > 1)
    assert int(choices["micro_batch"]) * int(choices["grad_accum"]) * 8 == 1024
    assert plan[0].startswith("Fits:")
