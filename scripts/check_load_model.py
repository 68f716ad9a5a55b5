"""Checks that load_model gives from_pretrained's model, bit for bit, on published checkpoints.

    python scripts/check_load_model.py [DEVICE]

It downloads 2 GB from the Hugging Face Hub, and builds a small mixture of experts with random
weights. The exit status is 1 if any model differs.
"""

import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from hwcfg.device import load_model

PUBLISHED = {
    "HuggingFaceTB/SmolLM2-135M": "AutoModelForCausalLM",
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "google/flan-t5-small": "AutoModelForSeq2SeqLM",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
}


def save_mixture_of_experts(folder: str) -> None:
    """save_pretrained writes each expert's matrices separately, and loading stacks them."""
    config = transformers.MixtralConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_local_experts=12,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="10MB")


def sample(model: Any) -> dict[str, Any]:
    shapes = {"pixel_values": (2, 3, 224, 224), "input_features": (2, 80, 3000)}
    tokens, name = torch.randint(100, 4000, (2, 12)), model.main_input_name
    inputs = {name: torch.randn(shapes[name], dtype=model.dtype) if name in shapes else tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def same_tensors(ours: Any, theirs: Any) -> bool:
    """Also compares what is tied, since named_parameters() lists a tied weight once."""
    mine, other = (dict([*m.named_parameters(), *m.named_buffers()]) for m in (ours, theirs))
    return mine.keys() == other.keys() and all(
        (tensor.dtype, tensor.device) == (other[name].dtype, other[name].device)
        and torch.equal(tensor, other[name])
        for name, tensor in mine.items()
    )


def comparisons(name: str, auto_class: str, device: str) -> Iterator[tuple[str, bool]]:
    ours = load_model(name, device)
    theirs = getattr(transformers, auto_class).from_pretrained(name, device_map=device)
    inputs = sample(theirs)
    yield "class", type(ours) is type(theirs) and not ours.training
    yield "config", ours.config.to_dict() == theirs.config.to_dict()
    yield "weights", same_tensors(ours, theirs)
    yield "logits", torch.equal(ours(**inputs).logits, theirs(**inputs).logits)
    if theirs.can_generate():
        prompt = inputs[theirs.main_input_name]
        yield "generation config", ours.generation_config == theirs.generation_config
        texts = [model.generate(prompt, max_new_tokens=8) for model in (ours, theirs)]
        yield "generated tokens", torch.equal(*texts)
    with tempfile.TemporaryDirectory() as folder:
        ours.save_pretrained(folder)
        yield "saved copy", same_tensors(load_model(folder, device), theirs)


def main(device: str = "cpu") -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    failed = False
    with tempfile.TemporaryDirectory(prefix="mixtral-") as experts:
        save_mixture_of_experts(experts)
        for name, auto_class in {**PUBLISHED, experts: "AutoModelForCausalLM"}.items():
            results = dict(comparisons(name, auto_class, device))
            wrong = [what for what, same in results.items() if not same]
            verdict = f"DIFFERENT {', '.join(wrong)}" if wrong else f"same {', '.join(results)}"
            print(f"{name}: {verdict}", flush=True)
            failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
