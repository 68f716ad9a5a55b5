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
    """Returns the config of a very small model of this type."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 32}
    return {"model_type": model_type, "intermediate_size": 352, "vocab_size": 512} | sizes | changes


def script(name):
    """Imports a module from scripts/."""
    with mock.patch.object(sys, "path", [str(REPOSITORY / "scripts"), *sys.path]):
        return importlib.import_module(name)


def _qwen3_vl(text, vision, *, tied=False, experts=False):
    kind, head = ("qwen3_vl_moe", "Qwen3VLMoe") if experts else ("qwen3_vl", "Qwen3VL")
    rope = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    shared = {"model_type": f"{kind}_text", "dtype": "bfloat16", "vocab_size": 151936}
    shared |= {"head_dim": 128, "max_position_embeddings": 262144, "rope_scaling": rope}
    tower = {"model_type": kind, "num_heads": 16, "num_position_embeddings": 2304, "patch_size": 16}
    return {
        "model_type": kind,
        "architectures": [f"{head}ForConditionalGeneration"],
        "tie_word_embeddings": tied,
        "text_config": shared | text,
        "vision_config": tower | vision | {"out_hidden_size": text["hidden_size"]},
    }


def _decoder(hidden, mlp, layers, heads, key_heads):
    widths = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    return widths | {"num_attention_heads": heads, "num_key_value_heads": key_heads}


def _vision_tower(hidden, mlp, depth, deepstack_layers):
    widths = {"hidden_size": hidden, "intermediate_size": mlp}
    return widths | {"depth": depth, "deepstack_visual_indexes": deepstack_layers}


# The sizes in the published configs of models that have no formula.
PUBLISHED = {
    "Qwen3-VL-2B": _qwen3_vl(
        _decoder(2048, 6144, 28, 16, 8), _vision_tower(1024, 4096, 24, [5, 11, 17]), tied=True
    ),
    "Qwen3-VL-8B": _qwen3_vl(
        _decoder(4096, 12288, 36, 32, 8), _vision_tower(1152, 4304, 27, [8, 16, 24])
    ),
    "Qwen3-VL-30B-A3B": _qwen3_vl(
        _decoder(2048, 6144, 48, 32, 4)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        _vision_tower(1152, 4304, 27, [8, 16, 24]),
        experts=True,
    ),
    "gpt-oss-20b": _decoder(2880, 2880, 24, 64, 8)
    | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "vocab_size": 201088}
    | {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
    | {"max_position_embeddings": 131072},
}


def save_tiny_checkpoint(folder):
    """Saves a tiny Llama whose tokenizer makes one token of each word, and returns `folder`."""
    import tokenizers
    import torch
    import transformers

    config = tiny("llama", hidden_size=8, intermediate_size=8, num_attention_heads=2)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
    )
    model.save_pretrained(folder)
    words = ["<unknown>", "<start>", "<end>", "Very", "No", *map(str, range(100))]
    vocabulary = {word: n for n, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=words[2]
    ).save_pretrained(folder)
    return folder
