"""Implements `hwcfg check` and `hwcfg compare`, which find problems before a job starts.

Each folder imports only the folders listed before it:

    node/        takes a snapshot of what one rank sees
    bench/       measures the GPUs, the host and the links between nodes
    checks/      pure functions from a snapshot to findings
    comparison/  pure functions from several nodes' reports to their differences
    job/         collects the results of all ranks and combines them into one

A check yields a `Finding` (finding.py), which wording.py turns into text with the templates in
catalogue.py. store.py opens the torch.distributed store that bench/ and job/ both use.

Data stays in typed records within a process. It is converted to JSON only for a child process,
another rank or `--json`, and `_base/stored.py` reads it back.
"""
