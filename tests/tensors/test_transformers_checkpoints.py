"""Loads each kind of checkpoint that transformers reads."""

import json
from functools import partial

import pytest

from hwcfg.device import load_model, load_weights

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"input_ids": torch.tensor([[3, 1, 4]])}


@pytest.fixture(params=["load_model", "load_weights"])
def load(request, tmp_path):
    """Loads the test's folder with load_model, or by giving from_pretrained a state dict."""

    def from_state_dict():
        weights = {key: torch.from_dlpack(t) for key, t in load_weights(tmp_path, "cpu").items()}
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        model_class = getattr(transformers, config.architectures[0])
        return model_class.from_pretrained(None, config=config, state_dict=weights)

    return (
        partial(load_model, tmp_path, "cpu") if request.param == "load_model" else from_state_dict
    )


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
    tmp_path, load, build, published_name, inputs
):
    model, path = build().eval(), tmp_path / "model.safetensors"
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)  # so that a norm that fails to load changes the logits
    model.save_pretrained(tmp_path)
    saved = safetensors.load(path.read_bytes())
    safetensors.save_file({published_name(key): tensor for key, tensor in saved.items()}, path)
    torch.testing.assert_close(load()(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("variant", [None, "fp16", "non_ema.v2"])
@pytest.mark.parametrize("shard_size", ["2KB", "1GB"])
def test_every_file_layout_of_save_pretrained_loads(tmp_path, load, variant, shard_size):
    model = gpt2().eval()
    model.save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)
    torch.testing.assert_close(load()(**TOKENS).logits, model(**TOKENS).logits)


def test_an_overlay_shard_loads_as_in_from_pretrained(tmp_path, load):
    gpt2().save_pretrained(tmp_path, max_shard_size="2KB")
    path, key = tmp_path / "model.safetensors.index.json", "transformer.ln_f.bias"
    index = json.loads(path.read_text())
    index["weight_map"][key] = "model-overlay-00001.safetensors"
    path.write_text(json.dumps(index))
    safetensors.save_file({key: torch.ones(8)}, tmp_path / index["weight_map"][key])
    plain = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert load().get_parameter(key).tolist() == plain.get_parameter(key).tolist() == [1] * 8
