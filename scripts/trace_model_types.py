"""Traces every causal language model type of the installed transformers, with its default config.

A type counts as answered if it gets an estimate with the same parameter count as transformers' own
model. Each is also traced with every layer, to check the shortcut of skipping identical layers. The
script fails if that changes an estimate by over 1%, or if under 90% of the types are answered.
"""

import functools
import sys
import time
import warnings
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

import _forked
from trace_memory import estimate_of, traced_model

MIN_ANSWERED_SHARE = 0.9
SHORTCUT_TOLERANCE = 0.01
SEQ_LEN, MICRO_BATCH = 512, 2
# The seq_len to use if an assumption contains these words. An image needs a long sequence, and a
# loop over tokens is slow to trace in every layer.
OTHER_LENGTHS = {"of its seq_len tokens": 4096, "largest size": 4096, "recurrent layers": 128}
TASKS = (
    "causal-lm",
    "image-text-to-text",
    "masked-lm",
    "seq-to-seq-causal-lm",
    "sequence-classification",
    "image-classification",
    "speech-seq-2-seq",
    "ctc",
)
# These types' default configs are incomplete or inconsistent, and need COMPLETIONS in order to run.
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 256,
    "indexer_compress_ratio": 4,
}
COMPLETIONS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "gemma3": {"vision_config": {"image_size": 896, "patch_size": 14}},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_shape": [16, 32]},
    "xmod": {"default_language": "en_XX"},
}
UNBUILDABLE = "transformers cannot build its default config"


def pass_bytes(model: Any, **settings: Any) -> int:
    """Returns the peak without weights, gradients and optimizer states, which would hide errors."""
    text = " ".join(model.assumptions)
    length = next((length for words, length in OTHER_LENGTHS.items() if words in text), SEQ_LEN)
    length = min(length, model.max_positions or length)
    usual = "sdpa" if "sdpa" in model.attn_implementations else "eager"
    settings["attn_implementation"] = usual
    estimate = estimate_of(model, {"seq_len": length, "micro_batch": MICRO_BATCH, **settings})
    return sum(estimate.breakdown[part] for part in ("activations", "logits", "buffers"))


def heads_for(task: str) -> dict[str, str]:
    table = getattr(modeling_auto, f"MODEL_FOR_{task.upper().replace('-', '_')}_MAPPING_NAMES")
    return {name: head if isinstance(head, str) else head[0] for name, head in table.items()}


def check(task: str, model_type: str) -> _forked.Outcome:
    completion = COMPLETIONS.get(model_type, {})
    if model_type == "reformer" and task == "masked-lm":
        completion = completion | {"is_decoder": False}
    try:
        config = transformers.AutoConfig.for_model(model_type, **completion)
        config.architectures = [heads_for(task)[model_type]]
        fields, head = config.to_dict(), getattr(transformers, config.architectures[0])
        if head.config_class is not type(config):
            config = config.get_text_config(decoder=True)
        with torch.device("meta"):
            expected = head._from_config(config).num_parameters()
    except Exception as error:
        return {"passed": False, "error": f"{UNBUILDABLE} ({type(error).__name__}: {error})"}

    start = time.process_time()
    model = traced_model(fields)
    # The 8-bit optimizer's step makes no temporaries, so the peak is in the passes.
    cases: list[dict[str, Any]] = [
        {"precision": "bf16-true", "optimizer": "adamw-8bit"},
        {
            "precision": "bf16-mixed",
            "optimizer": "adamw-8bit",
            "checkpointing": model.can_checkpoint,
        },
    ]
    peaks = [pass_bytes(model, **case) for case in cases]
    seconds = time.process_time() - start
    unskipped = traced_model(fields, every_layer=True)
    errors = [
        peak / pass_bytes(unskipped, **case) - 1 for peak, case in zip(peaks, cases, strict=True)
    ]
    answered, shortcut = model.parameters == expected, max(errors, key=abs)
    return {
        "passed": answered and abs(shortcut) <= SHORTCUT_TOLERANCE,
        "answered": answered,
        "completed": bool(completion),
        "parameters": model.parameters,
        "shortcut": shortcut,
        "seconds": seconds,
        "assumptions": model.assumptions,
    }


def main() -> int:
    parser = _forked.parser_for(__doc__)
    parser.add_argument("--task", choices=TASKS, default=TASKS[0], help="another kind of head")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    check(TASKS[0], "gpt2")  # makes the lazy imports once for all forks
    print("| Type | Parameters | Error from skipping layers | CPU seconds |\n|---|---|---|---|")
    results = []
    for name, outcome in _forked.outcomes(
        functools.partial(check, args.task), heads_for(args.task), args
    ):
        results.append(outcome)
        if "error" in outcome:
            print(f"| {name} | {' '.join(outcome['error'].split())[:500]} | | |", flush=True)
        else:
            count = f"{outcome['parameters']:,}{'' if outcome['answered'] else ' (wrong)'}"
            cells = f"{count} | {outcome['shortcut']:+.2%} | {outcome['seconds']:.1f}"
            print(f"| {name} | {cells} |", flush=True)
    errors = [outcome["shortcut"] for outcome in results if outcome.get("answered")]
    print(
        f"\ntransformers {transformers.__version__}: {len(errors)} of {len(results)} types are "
        f"answered ({len(errors) / len(results):.1%}). The shortcut is off by "
        f"{min(errors, default=0):+.2%} to {max(errors, default=0):+.2%}."
    )
    unbuildable = sum(UNBUILDABLE in outcome.get("error", "") for outcome in results)
    completed = sum(bool(o.get("answered") and o["completed"]) for o in results)
    print(f"For {completed} of them, the default config is completed by this script.")
    print(f"For {unbuildable} of the others, {UNBUILDABLE}.")
    faulty = any("error" not in outcome and not outcome["passed"] for outcome in results)
    return int(faulty or len(errors) < MIN_ANSWERED_SHARE * len(results))


if __name__ == "__main__":
    sys.exit(main())
