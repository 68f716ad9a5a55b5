"""What the README's recipe must lead to."""

import os


def hwcfg(recipe):
    first_line, *plan = recipe.output.splitlines()
    device, _, _, usable, *_ = first_line.split()
    assert device == recipe.cfg.device and 1 <= int(usable) <= os.cpu_count()
    choices = dict(line.split()[:2] for line in plan if len(line.split()) > 1)
    assert int(choices["micro_batch"]) * int(choices["grad_accum"]) * 8 == 1024
    assert "Fits:" in choices
