"""Tests of examples/stream_weights.py, and of the checkpoint benchmark in scripts/gpu_checks.

They share a file so that transformers is imported only once.
"""

import json
import runpy

import pytest

import hwcfg
from hwcfg.device import DeviceDispatcher, open_weights
from support import REPOSITORY


@pytest.fixture(scope="module")
def example():
    for name in ("torch", "transformers", "accelerate"):
        pytest.importorskip(name)
    return runpy.run_path(str(REPOSITORY / "examples" / "stream_weights.py"))


def test_the_example_runs_offline_in_bfloat16(example, monkeypatch, capsys):
    monkeypatch.setattr(hwcfg, "bind", lambda: None)  # bind() would pin the test process itself
    monkeypatch.setattr("sys.argv", ["stream_weights.py", "--random"])
    example["main"]()
    assert "bfloat16 in 9 layers, on cpu.\nThe logits equal plain" in capsys.readouterr().out


def test_the_gpu_checkpoint_benchmark_runs_and_verifies_the_bytes(example, tmp_path, monkeypatch):
    """The timings mean nothing here. torch has no GPU, so the tensors are copied to the host."""
    import torch

    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    from bench import _loaders
    from gpu_checks import copies

    def on_host(path, device):
        return _loaders.safetensors(path, "cpu")

    from_dlpack = torch.from_dlpack
    monkeypatch.setattr(torch, "from_dlpack", lambda tensor: from_dlpack(tensor.numpy()))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(_loaders, "PEERS", {"safetensors": on_host, "absent-peer": None})
    monkeypatch.setenv("BENCH_FOLDER", str(tmp_path))
    assert [row.peer.split()[0] for row in copies.checkpoint_rows([(9,), (99, 9)])] == [
        "safetensors"
    ] * 2
    monkeypatch.setattr(torch, "from_dlpack", lambda tensor: -from_dlpack(tensor.numpy()))
    with pytest.raises(RuntimeError, match="wrong bytes"):
        list(copies.checkpoint_rows([(9,)]))


def test_shards_with_tied_weights_stream_through_two_gpus(example, tmp_path, monkeypatch):
    """torch cannot compute on a simulated GPU, so each weight is copied back to the host."""
    import torch
    import transformers

    config = transformers.GPT2Config(n_layer=6, n_embd=64, n_head=2, vocab_size=99, n_positions=8)
    plain, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 1, 4, 15]])
    plain.save_pretrained(tmp_path, max_shard_size="400KB")
    weights, model = open_weights(tmp_path), example["empty_model"](tmp_path)
    budget = sum(weight.nbytes for weight in weights.values()) // 3
    dispatcher = DeviceDispatcher(["cuda:0"] * 5 + ["cuda:1"] * 5, capacity_bytes=budget)
    example["stream"](model, weights, dispatcher)

    from_dlpack = torch.from_dlpack
    monkeypatch.setattr(torch, "from_dlpack", lambda tensor: from_dlpack(tensor.numpy()))
    for _ in range(3):
        torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)
    stats = dispatcher.get_weight_cache(1).stats()
    assert stats["hits"] and stats["evictions"] and stats["bytes"] <= budget
    assert all(parameter.is_meta for parameter in model.parameters())


def streamed(example, folder):
    model = example["empty_model"](folder)
    example["stream"](model, open_weights(folder), DeviceDispatcher([]))
    return model


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "changes",
    [{}, {"dtype": "float32"}, {"dtype": None}, {"tie_word_embeddings": True}],
    ids=["saved buffers", "another type", "no type", "a head of its own"],
)
def test_the_streamed_model_matches_from_pretrained(example, tmp_path, changes):
    """Apertus saves two buffers of its activation function."""
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 9}
    config = transformers.ApertusConfig(num_attention_heads=2, initializer_range=1.0, **sizes)
    saved = transformers.ApertusForCausalLM(config).bfloat16()
    saved.model.layers[0].mlp.act_fn.beta.fill_(3)
    saved.save_pretrained(tmp_path)
    change_config(tmp_path, **changes)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens = torch.tensor([[3, 1, 4]])
    torch.testing.assert_close(streamed(example, tmp_path)(tokens).logits, plain(tokens).logits)


def test_a_checkpoint_that_cannot_be_streamed_is_refused(example, tmp_path):
    example["save_random_model"](tmp_path)
    change_config(tmp_path, num_hidden_layers=7)
    with pytest.raises(ValueError, match=r"has no model\.layers\.6\."):
        streamed(example, tmp_path)
    change_config(tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match="is quantized"):
        streamed(example, tmp_path)
