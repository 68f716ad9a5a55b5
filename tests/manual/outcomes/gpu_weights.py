"""Checks the results of the recipes in docs/gpu-weights.md."""


def load_a_model(recipe):
    import torch

    plain = type(recipe.model).from_pretrained(recipe.name, device_map=recipe.device)
    tokens = torch.tensor([[504, 3575, 282, 4649, 314]], device=recipe.device)
    with torch.no_grad():
        assert torch.equal(recipe.model(tokens).logits, plain(tokens).logits)
    assert recipe.model.generation_config == plain.generation_config
    assert recipe.model.name_or_path == recipe.name
    assert "Paris" in recipe.output


def load_as_a_plan_says(recipe):
    assert str(recipe.model.dtype) == f"torch.{recipe.plan.dtype_name}"
    assert recipe.model.device.type == recipe.plan.device


def load_a_checkpoint(recipe):
    import torch

    inputs = torch.rand(3, 8)
    assert torch.equal(recipe.model(inputs), recipe.trained(inputs))
    assert set(recipe.only_head) == {"2.weight", "2.bias"}


def stream_a_model_that_does_not_fit_2(recipe):
    import torch

    plain = type(recipe.model).from_pretrained(recipe.name, device_map=recipe.device)
    assert torch.equal(recipe.logits, plain(recipe.tokens).logits)
    assert list(recipe.model.parameters()) == []
