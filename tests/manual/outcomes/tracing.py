"""What the recipes of docs/tracing.md must give."""

import pytest

import hwcfg


def a_config(recipe):
    import torch
    import transformers

    usual = hwcfg.estimate_memory(recipe.resnet, micro_batch=8)
    assert "224 by 224" in usual.assumptions[0]
    assert recipe.large_images.breakdown["activations"] == pytest.approx(
        4 * usual.breakdown["activations"], rel=0.1
    )
    ten_seconds = hwcfg.estimate_memory(recipe.wav2vec2, micro_batch=8)
    assert recipe.long_sound.breakdown["activations"] == pytest.approx(
        3 * ten_seconds.breakdown["activations"], rel=0.1
    )
    assert any("does not reach" in words for words in recipe.text_alone.assumptions)
    with torch.device("meta"):
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    assert (recipe.traced.method, recipe.traced.parameters) == ("trace", llama.num_parameters())


def your_own_module(recipe):
    plan = recipe.plan
    assert plan.fits and plan.micro_batch * plan.grad_accum == 256
    assert plan.memory.parameters == sum(weight.numel() for weight in recipe.model.parameters())
    assert not any("cross-entropy" in words for words in plan.memory.assumptions)


def what_is_refused(recipe):
    import torch

    assert "depends on its data, through aten.index" in recipe.refusal
    assert "in pick()" in recipe.refusal
    saved = {}

    def note(tensor):
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with hooks, torch.autocast("cpu", torch.bfloat16):
        recipe.Picky(256, 256)(torch.ones(8, 1024, 256))
    assert recipe.worst.breakdown["activations"] >= sum(saved.values())
