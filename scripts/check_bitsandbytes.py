"""Compares the estimates for NF4, 8-bit AdamW and Adafactor with real allocations on the CPU.

Prints one line of JSON for each comparison.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import hwcfg
from check_sharding import live_bytes_counter
from hwcfg._model.sources import describe
from trace_memory import estimate_of, train, training_batch

TARGETS = ["q_proj", "v_proj", "down_proj"]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 2000,
}


def _storage_bytes(tensors: Iterable[Any]) -> int:
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _estimated_breakdown(**settings: Any) -> dict[str, int]:
    return hwcfg.estimate_memory(
        CONFIG, seq_len=8, micro_batch=1, precision="bf16-true", **settings
    ).breakdown


def _qlora_model(folder: str, *, double: bool) -> Any:
    import peft
    import torch
    import transformers

    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=quantization, device_map="cpu"
    )
    adapters = peft.LoraConfig(r=8, target_modules=TARGETS, lora_dropout=0.1)
    return peft.get_peft_model(model, adapters).train()


def _weight_bytes(model: Any) -> int:
    """Counts weights, scales and adapters, but not each matrix's code book of 16 or 256 values."""
    states = [p.quant_state for p in model.parameters() if hasattr(p, "quant_state")]
    states += [state.state2 for state in states if state.nested]
    return _storage_bytes([*model.parameters(), *(state.absmax for state in states)])


def _qlora_step_peaks(model: Any) -> tuple[int, int]:
    """Returns the estimated and the measured peak of one step with the CPU's kernels."""
    case = {"seq_len": 64, "micro_batch": 2}
    settings = {
        "precision": "bf16-true",
        "quantization": "nf4-double",
        "lora_dropout": 0.1,
        "device": "cpu",
        "lora_rank": 8,
        "lora_targets": TARGETS,
    }
    batch = training_batch(case, padded=True)
    with live_bytes_counter() as counter:
        for parameter in model.parameters():
            counter.count(parameter.untyped_storage())
        train(model, batch)
    return estimate_of(describe(CONFIG), case | settings).peak_bytes, counter.peak


def _optimizer_state_bytes(model: Any, folder: str, name: str) -> int:
    """Returns the size of the state of Trainer's optimizer with this name, after one step."""
    import torch
    import transformers

    arguments = transformers.TrainingArguments(folder, optim=name, use_cpu=True, report_to=[])
    optimizer = transformers.Trainer(model, arguments).create_optimizer()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    values = [value for state in optimizer.state.values() for value in state.values()]
    return _storage_bytes(value for value in values if torch.is_tensor(value))


def comparisons() -> Iterator[tuple[str, int, int]]:
    """Yields the name of each comparison, its estimated bytes and its measured bytes."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**CONFIG)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for name in ("nf4", "nf4-double"):
            quantized = _qlora_model(folder, double=name == "nf4-double")
            estimate = _estimated_breakdown(lora_rank=8, lora_targets=TARGETS, quantization=name)[
                "weights"
            ]
            yield name, estimate, _weight_bytes(quantized)
        yield "a QLoRA step", *_qlora_step_peaks(quantized)
        for name, name_in_trainer in (("adamw-8bit", "adamw_bnb_8bit"), ("adafactor", "adafactor")):
            estimate = _estimated_breakdown(optimizer=name)["optimizer"]
            yield name, estimate, _optimizer_state_bytes(model, folder, name_in_trainer)


if __name__ == "__main__":
    for comparison in comparisons():
        print(json.dumps(dict(zip(("of", "estimated", "measured"), comparison, strict=True))))
