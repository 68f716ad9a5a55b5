"""Plans for a described node, and the records behind their reasons."""

from unittest import mock

import hwcfg
from hwcfg._plan import planner


def plan(model, gpus=8, gib=80, seq_len=2048, sequences=1024, **keywords):
    job = {"global_batch_tokens": sequences * seq_len, "cpu_count": 64}
    job |= {"gpu_count": gpus, "gpu_memory_gib": gib}
    return hwcfg.plan(model, seq_len=seq_len, **job | keywords)


def remedy_changes(make_plan):
    """The keywords of each remedy of the plan that `make_plan()` makes."""
    with mock.patch.object(planner, "list_reasons", wraps=planner.list_reasons) as spy:
        make_plan()
    return [remedy.changes for remedy in spy.call_args.args[0].remedies]


def lines(result, name):
    """The texts of the reasons about `name`, such as "would fit" or "zero=3"."""
    return [line.partition(": ")[2] for line in result.reasons if line.startswith(f"{name}: ")]
