"""A smoke test of cism, an optional third-party inference engine."""

import contextlib
import importlib
import importlib.util
import sys
from typing import Any

_TINY_LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 128,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}


def _random_weights() -> dict[str, Any]:
    import numpy

    hidden, intermediate = _TINY_LLAMA["hidden_size"], _TINY_LLAMA["intermediate_size"]
    query_size = _TINY_LLAMA["num_attention_heads"] * _TINY_LLAMA["head_dim"]
    kv_size = _TINY_LLAMA["num_key_value_heads"] * _TINY_LLAMA["head_dim"]
    layer_shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (query_size, hidden),
        "self_attn.k_proj": (kv_size, hidden),
        "self_attn.v_proj": (kv_size, hidden),
        "self_attn.o_proj": (hidden, query_size),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    shapes = {"embed_tokens": (_TINY_LLAMA["vocab_size"], hidden), "norm": (hidden,)}
    for number in range(_TINY_LLAMA["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer_shapes.items()}
    random = numpy.random.default_rng(0)
    # Norm weights are centred on 1, and all other weights on 0.
    return {
        f"model.{name}.weight": random.normal(float("norm" in name), 0.02, shape).astype("float32")
        for name, shape in shapes.items()
    }


def _json_safe(value: Any) -> str | int | None:
    return value if value is None or isinstance(value, str | int) else str(value)


def _smoke_test() -> dict[str, Any] | None:
    # Every exception from the engine is caught, so that it cannot break the rest of the report.
    try:
        cism = importlib.import_module("cism")
        native = importlib.import_module("cism._native")
    except Exception:
        return None
    section = {"version": _json_safe(getattr(cism, "__version__", None))}
    try:
        model_class = getattr(native, "Model", None) or cism.Model
        model = model_class(dict(_TINY_LLAMA), _random_weights(), "fp32")
        session = model.create_session(
            [1, 2, 3], max_new_tokens=2, temperature=0, top_p=1, top_k=0, seed=0, eos_token_ids=[]
        )
        outcome = "pass" if len(session.next_tokens(2)) == 2 else "no tokens"
        info = {key: _json_safe(model.info[key]) for key in ("kernel", "threads", "precision")}
    except Exception as error:
        return section | {"native_smoke_test": f"fail: {str(error) or type(error).__name__}"}
    return section | {"native_smoke_test": outcome} | info


def cism_probe() -> dict[str, Any] | None:
    """Returns the report's `cism` section: whether that inference engine can run a tiny Llama.

    Returns:
        None if cism cannot be imported. Otherwise a dict with version and native_smoke_test
        ("pass", "no tokens" or "fail: REASON"), plus kernel, threads and precision if the model
        ran.

    Example:
        >>> from hwcfg import report
        >>> engine = report.cism_probe()
        >>> engine is None or engine["native_smoke_test"] == "pass"
        True
    """
    if "cism" not in sys.modules and not importlib.util.find_spec("cism"):
        return None
    with contextlib.redirect_stdout(sys.stderr):  # The report's JSON may go to standard output.
        return _smoke_test()
