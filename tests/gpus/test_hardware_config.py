import dataclasses
import json
import pickle
import sys

import pytest

import hwcfg
from support import DATA, sim

ROWS = [json.loads(line) for line in (DATA / "hardware-config.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("row", ROWS, ids=range(len(ROWS)))
def test_summary(on, row):
    cards = []
    if gpu := row["gpu"]:
        sizes = gpu["nvml_total_mib"], gpu["nvml_reserved_mib"]
        cards = [sim.Card(gpu["name"], tuple(gpu["compute_capability"]), *sizes)] * row["count"]
    size, length = row["model_size_b"], row["context_length"]
    code = f"result = hwcfg.HardwareConfig({size}, {length}).summary(), "
    code += f"hwcfg.get_training_strategy({size})"
    summary, strategy = on(cards, code, WORLD_SIZE=row["world_size"])
    assert list(summary).index("ram_gb") == 4
    assert summary.pop("ram_gb") == round(hwcfg.memory().usable_bytes / 1e9, 2)
    assert list(summary.items()) == list(row["summary"].items())
    assert strategy == summary["strategy"]


def test_without_torch_the_gpu_counts(on):
    code = "import sys; sys.modules['torch'] = None; result = hwcfg.HardwareConfig(1, 1).device"
    assert on([sim.H100], code) == "cuda"


def test_no_topology_is_read(on):
    code = "from hwcfg import _core; del _core.cpu; result = hwcfg.HardwareConfig(1, 1).n_gpus"
    assert on([sim.H100], code) == 1


def test_it_is_a_dataclass_whose_summary_shows_what_is_assigned():
    config = hwcfg.HardwareConfig(1.5, 1000)
    assert dataclasses.asdict(config) == {"model_size_b": 1.5, "context_length": 1000}
    config.micro_batch, config.grad_accum, config.n_gpus, config.dtype_name = 3, 5, 2, "float16"
    summary = pickle.loads(pickle.dumps(config)).summary()
    assert (summary["effective_batch_tokens"], summary["dtype"]) == (30000, "torch.float16")
    assert config.use_qlora is False


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ((-1, 1), ValueError, "model_size_b"),
        ((float("nan"), 1), ValueError, "model_size_b"),
        (("7", 1), TypeError, "model_size_b"),
        ((1, -1), ValueError, "context_length"),
        ((1, 1.5), TypeError, "context_length"),
    ],
)
def test_the_error_names_a_wrong_argument(arguments, error, name):
    with pytest.raises(error, match=name):
        hwcfg.HardwareConfig(*arguments)


def test_dtype_without_torch_points_to_its_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="dtype_name"):
        _ = hwcfg.HardwareConfig(1, 1).dtype


def test_dtype_works_in_autocast():
    torch = pytest.importorskip("torch")
    config = hwcfg.HardwareConfig(1, 1)
    for dtype in (config.dtype, torch.bfloat16):
        config.dtype = dtype
        ones = torch.ones(2, 2, device=config.device)
        with torch.autocast(config.device, config.dtype, enabled=dtype is not torch.float32):
            assert (ones @ ones).dtype is dtype
    assert config.dtype_name == "bfloat16"
