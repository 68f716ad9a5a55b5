"""Model configs, their traced peaks, and the scripts that made the traces."""

import importlib
import json
import sys
from unittest import mock

from support import REPOSITORY

_TABLES = REPOSITORY / "tests" / "planning"
GIB = 1 << 30
CONFIGS = json.loads((_TABLES / "configs.json").read_text(encoding="utf-8"))
TRACES, SHARDED = (
    [json.loads(line) for line in (_TABLES / name).read_text(encoding="utf-8").splitlines()]
    for name in ("traces.jsonl", "sharded.jsonl")
)


def tiny(model_type, **changes):
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 32}
    return {"model_type": model_type, "intermediate_size": 352, "vocab_size": 512} | sizes | changes


def script(name):
    with mock.patch.object(sys, "path", [str(REPOSITORY / "scripts"), *sys.path]):
        return importlib.import_module(name)
