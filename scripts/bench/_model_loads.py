"""Times load_model and from_pretrained on a synthetic model, each load in a new process."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bench._loaders import folder_on_disk, touch_free_memory
from hwcfg.device import load_model

# Each has 2 GB of weights in bfloat16.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 32_000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 20,
    "num_key_value_heads": 4,
}
EXPERTS = LLAMA | {
    "model_type": "mixtral",
    "hidden_size": 1024,
    "intermediate_size": 768,
    "num_hidden_layers": 12,
    "num_local_experts": 32,
}
_TINY = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
_PAGE_BYTES = 4096


class Load(NamedTuple):
    rate: float  # the checkpoint's GB per second
    peak_bytes: int  # the most by which the process's resident memory grew
    weight_bytes: int
    checksum: int


def _save(fields: dict[str, Any], dtype: str, folder: str) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**fields)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-0.05, 0.05)
    model.save_pretrained(folder)


@contextlib.contextmanager
def saved_model(fields: dict[str, Any], dtype: str = "bfloat16") -> Iterator[str]:
    """Saves a model with random weights in one file, and yields its temporary folder."""
    with folder_on_disk() as folder:
        _save(fields, dtype, folder)
        yield folder


def _from_pretrained(folder: str, device: str, *, dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, dtype=dtype)


LOADERS: dict[str, Callable[..., Any]] = {
    "load_model": load_model,
    "from_pretrained": _from_pretrained,
}


def _touch(model: Any) -> int:
    """Adds up one byte of each page, which is the least that makes a mapped weight resident."""
    import torch

    flat = (weight.data.view(-1).view(torch.uint8) for weight in model.parameters())
    return sum(int(data[::_PAGE_BYTES].sum()) for data in flat)


def _status_bytes(key: str) -> int:
    return int(re.findall(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def import_everything(load: Callable[..., Any], folder: str, device: str, dtype: str) -> None:
    """Loads a tiny model of the same type as the folder's, so that no import is timed later."""
    with tempfile.TemporaryDirectory() as tiny:
        model_type = json.loads(Path(folder, "config.json").read_bytes())["model_type"]
        _save({"model_type": model_type, **_TINY}, "float32", tiny)
        _touch(load(tiny, device, dtype=dtype))


def _measure(loader: str, folder: str, device: str, dtype: str) -> Load:
    load, size = LOADERS[loader], os.path.getsize(f"{folder}/model.safetensors")
    import_everything(load, folder, device, dtype)
    touch_free_memory(2 * size)  # for the tensors and the page cache
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _status_bytes("VmRSS"), time.perf_counter()
    model = load(folder, device, dtype=dtype)
    checksum = _touch(model)
    seconds = time.perf_counter() - start
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    return Load(size / seconds / 1e9, _status_bytes("VmHWM") - before, weight_bytes, checksum)


def race(
    folder: str,
    prepare: Callable[[str], None],
    rounds: int,
    *,
    device: str = "cpu",
    dtype: str = "auto",
) -> dict[str, list[Load]]:
    """Returns each loader's loads. They take turns, and `prepare` sets the page cache for each."""
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    loads: dict[str, list[Load]] = {loader: [] for loader in LOADERS}
    for loader in [*LOADERS] * rounds:
        prepare(f"{folder}/model.safetensors")
        command = [sys.executable, "-m", "bench._model_loads", loader, folder, device, dtype]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=env).stdout
        loads[loader].append(Load(*json.loads(output.splitlines()[-1])))
    if len({load.checksum for results in loads.values() for load in results}) > 1:
        raise RuntimeError("the loaders gave different weights")
    return loads


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
