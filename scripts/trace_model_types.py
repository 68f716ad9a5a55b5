"""Traces every causal language model type of the installed transformers, with its default config.

A type is answered if it gets an estimate whose parameter count is that of transformers' own model.
Each is also traced with every layer, to check the shortcut over like layers. Fails below 90%.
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
from hwcfg._training.planning.memory.step import Step
from hwcfg._training.planning.settings import read_settings
from trace_memory import traced_model

LEAST_SHARE = 0.9
SHORTCUT_TOLERANCE = 0.01
SEQ_LEN, WITH_IMAGE_SEQ_LEN, MICRO_BATCH = 512, 4096, 2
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
UNBUILDABLE = "transformers cannot build its default config"


def moving_bytes(model: Any, **settings: Any) -> int:
    """The peak without the model's states, which would hide an error in the rest."""
    length = WITH_IMAGE_SEQ_LEN if "of its seq_len" in str(model.assumptions) else SEQ_LEN
    length = min(length, model.positions or length)
    usual = "sdpa" if "sdpa" in model.attn_implementations else "eager"
    settings["attn_implementation"] = usual
    estimate = Step(model, read_settings(seq_len=length, **settings)).estimate(MICRO_BATCH)
    return sum(estimate.breakdown[part] for part in ("activations", "logits", "buffers"))


def heads_for(task: str) -> dict[str, str]:
    table = getattr(modeling_auto, f"MODEL_FOR_{task.upper().replace('-', '_')}_MAPPING_NAMES")
    return {name: head if isinstance(head, str) else head[0] for name, head in table.items()}


def check(task: str, model_type: str) -> _forked.Outcome:
    try:
        config = transformers.AutoConfig.for_model(model_type)
        config.architectures = [heads_for(task)[model_type]]
        fields, head = config.to_dict(), getattr(transformers, config.architectures[0])
        if head.config_class is type(config.get_text_config()):
            config = config.get_text_config()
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
    peaks = [moving_bytes(model, **case) for case in cases]
    seconds = time.process_time() - start
    whole = traced_model(fields, whole=True)
    errors = [
        peak / moving_bytes(whole, **case) - 1 for peak, case in zip(peaks, cases, strict=True)
    ]
    answered, shortcut = model.parameters == expected, max(errors, key=abs)
    return {
        "passed": answered and abs(shortcut) <= SHORTCUT_TOLERANCE,
        "answered": answered,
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
    print("| Type | Parameters | Shortcut against whole | CPU seconds |\n|---|---|---|---|")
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
    print(f"For {unbuildable} of the others, {UNBUILDABLE}.")
    faulty = any("error" not in outcome and not outcome["passed"] for outcome in results)
    return int(faulty or len(errors) < LEAST_SHARE * len(results))


if __name__ == "__main__":
    sys.exit(main())
