"""Makes plans for a node given by keywords, and reads their reasons and remedies."""

from unittest import mock

import hwcfg
from hwcfg._plan import planner


def plan(model, gpus=8, gib=80, seq_len=2048, sequences=1024, **keywords):
    """Plans for `gpus` GPUs of `gib` GiB each, with a global batch of `sequences` sequences."""
    job = {"global_batch_tokens": sequences * seq_len, "cpu_count": 64}
    job |= {"gpu_count": gpus, "gpu_memory_gib": gib}
    return hwcfg.plan(model, seq_len=seq_len, **job | keywords)


def remedy_changes(make_plan):
    """Calls `make_plan`, and returns the plan() keywords that each of its remedies would change."""
    with mock.patch.object(planner, "list_reasons", wraps=planner.list_reasons) as spy:
        make_plan()
    return [remedy.changes for remedy in spy.call_args.args[0].remedies]


def lines(result, name):
    """Returns the text of each reason labeled `name`, such as "would fit" or "zero=3"."""
    return [line.partition(": ")[2] for line in result.reasons if line.startswith(f"{name}: ")]
