"""Runs the manual's `load_weights` recipe on each kind of checkpoint that transformers reads."""

import json

import pytest

from support.manual import RECIPES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"input_ids": torch.tensor([[3, 1, 4]])}


@pytest.fixture
def load_with_recipe(tmp_path, monkeypatch):
    """Runs the recipe unchanged, with `snapshot_download` returning the test's folder."""
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tmp_path))

    def run():
        variables = {}
        exec(RECIPES["gpu_weights.load_a_checkpoint"].code, variables)
        return variables["model"].cpu()

    return run


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, **SIZES))


def bert():
    config = transformers.BertConfig(vocab_size=9, intermediate_size=8, **SIZES)
    return transformers.BertForMaskedLM(config)


def vit():
    config = transformers.ViTConfig(image_size=16, intermediate_size=8, **SIZES)
    return transformers.ViTForImageClassification(config)


@pytest.mark.parametrize(
    ("build", "published_name", "inputs"),
    [
        (gpt2, lambda key: key.removeprefix("transformer."), TOKENS),
        (bert, lambda key: key.replace("LayerNorm.weight", "LayerNorm.gamma"), TOKENS),
        (vit, str, {"pixel_values": torch.ones(1, 3, 16, 16)}),
    ],
    ids=["gpt2", "bert", "vit"],
)
def test_checkpoint_names_that_differ_from_the_models_are_mapped(
    tmp_path, load_with_recipe, build, published_name, inputs
):
    model, path = build().eval(), tmp_path / "model.safetensors"
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)  # so that a norm that fails to load changes the logits
    model.save_pretrained(tmp_path)
    saved = safetensors.load(path.read_bytes())
    safetensors.save_file({published_name(key): tensor for key, tensor in saved.items()}, path)
    torch.testing.assert_close(load_with_recipe()(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("variant", [None, "fp16", "non_ema.v2"])
@pytest.mark.parametrize("shard_size", ["2KB", "1GB"])
def test_every_file_layout_of_save_pretrained_loads(
    tmp_path, load_with_recipe, variant, shard_size
):
    model = gpt2().eval()
    model.save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)
    torch.testing.assert_close(load_with_recipe()(**TOKENS).logits, model(**TOKENS).logits)


def test_an_overlay_shard_loads_as_in_from_pretrained(tmp_path, load_with_recipe):
    gpt2().save_pretrained(tmp_path, max_shard_size="2KB")
    path, key = tmp_path / "model.safetensors.index.json", "transformer.ln_f.bias"
    index = json.loads(path.read_text())
    index["weight_map"][key] = "model-overlay-00001.safetensors"
    path.write_text(json.dumps(index))
    safetensors.save_file({key: torch.ones(8)}, tmp_path / index["weight_map"][key])
    plain = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert (
        load_with_recipe().get_parameter(key).tolist()
        == plain.get_parameter(key).tolist()
        == [1] * 8
    )
