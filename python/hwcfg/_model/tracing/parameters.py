"""Describes a module: its parameters by role, and what it can be trained with."""

import itertools
import re
import sys
from typing import Any

from torch import nn

from hwcfg._model.description import Block, Parameter, Role

# peft's task for each ending of a class's name, and the modules that it then trains whole.
_TASKS = {
    "SequenceClassification": ("SEQ_CLS", ("classifier", "score")),
    "TokenClassification": ("TOKEN_CLS", ("classifier", "score")),
    "QuestionAnswering": ("QUESTION_ANS", ("qa_outputs",)),
    "QuestionAnsweringSimple": ("QUESTION_ANS", ("qa_outputs",)),
}
_PATTERNS = "_MODEL_TO_CONVERSION_PATTERN"
_FORMER_NAMES = {"mixtral": ("w1", "w3", "w2"), "qwen2_moe": ("gate_proj", "up_proj", "down_proj")}
_POSITION_TABLE = re.compile(r"(^|\.)(wpe|embed_positions|position_embeddings?|positions_embed)$")
_OTHER_SENSES = re.compile(r"vision|visual|audio|image")


def pretrained(module: nn.Module) -> Any:
    """The transformers model that this is, or that peft has wrapped; else None."""
    library = sys.modules.get("transformers.modeling_utils")
    if type(module).__module__.startswith("peft.") and hasattr(module, "get_base_model"):
        module = module.get_base_model()
    return module if library and isinstance(module, library.PreTrainedModel) else None


def head_of(module: nn.Module) -> Any:
    """The linear layer that gives vocabulary logits, if there is one."""
    model = pretrained(module)
    head = model.get_output_embeddings() if model is not None else None
    return head if isinstance(head, nn.Linear) else None


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def predicts_tokens(model: Any) -> bool:
    name = type(model).__name__
    return bool(model.can_generate() or name.endswith(("CausalLM", "LMHeadModel", "MaskedLM")))


def task_of(model: Any) -> tuple[str | None, tuple[str, ...]]:
    if model is None:
        return None, ()
    name = type(model).__name__
    if task := _TASKS.get(name.rpartition("For")[2]):
        return task
    if name.endswith("MaskedLM") or not predicts_tokens(model):
        return None, ()
    if not model.config.is_encoder_decoder:
        return "CAUSAL_LM", ()
    # peft's wrapper for this task passes input_ids, which a model of speech or images refuses.
    return "SEQ_2_SEQ_LM" if model.main_input_name == "input_ids" else None, ()


def _lora_names(model: Any) -> dict[str, tuple[str, ...]]:
    """The names under which peft adapts tensors that were linear layers in transformers 4."""
    if model is None:
        return {}
    patterns = getattr(sys.modules.get("transformers.conversion_mapping"), _PATTERNS, {})
    names = _FORMER_NAMES.get(patterns.get(model.config.model_type, model.config.model_type))
    if not names:
        return {}
    return {
        "gate.weight": ("gate",),
        "experts.gate_up_proj": names[:2],
        "experts.down_proj": names[2:],
    }


def by_role(module: nn.Module) -> list[tuple[nn.Module, str, Parameter]]:
    """Each parameter, after the module that holds it and its name there."""
    head, (_, classifiers) = head_of(module), task_of(pretrained(module))
    lora_names = _lora_names(pretrained(module))
    found, seen = [], set()
    # The head comes last, so that it is the one called tied.
    for path, part in sorted(module.named_modules(), key=lambda item: item[1] is head):
        for name, tensor in part._parameters.items():
            if tensor is None:
                continue
            role: Role = "other"
            shape = tuple(tensor.shape)
            if path.partition(".")[0] in classifiers:
                role = "classifier"
            elif name == "weight" and is_linear(part):
                role = "head" if part is head else "linear"
                shape = shape if isinstance(part, nn.Linear) else shape[::-1]
            elif name == "weight" and isinstance(part, nn.Embedding):
                role = "embedding"
            elif len(shape) == 3 and "expert" in type(part).__name__.lower():
                role = "experts"
            bare = f"{path.rpartition('.')[2]}.{name}"
            names = lora_names.get(bare, ()) if role in ("experts", "other") else ()
            tied, frozen = id(tensor) in seen, not tensor.requires_grad
            parameter = Parameter(path, role, shape, tied, frozen, names)
            seen.add(id(tensor))
            found.append((part, name, parameter))
    return found


def in_layers(
    parameters: list[Parameter], layers: list[str]
) -> tuple[list[list[Parameter]], tuple[Parameter, ...]]:
    """Each layer's parameters, and the rest."""
    own: dict[str, list[Parameter]] = {name: [] for name in layers}
    outer: list[Parameter] = []
    for parameter in parameters:
        paths = itertools.accumulate(parameter.module.split("."), lambda a, b: f"{a}.{b}")
        next((own[path] for path in paths if path in own), outer).append(parameter)
    return list(own.values()), tuple(outer)


def blocks_of(names: list[str], layers: list[list[Parameter]]) -> tuple[Block, ...]:
    def form(layer: tuple[str, list[Parameter]]) -> object:
        name, parameters = layer
        own = [p._replace(module=p.module.removeprefix(name)) for p in parameters]
        return name.rpartition(".")[0], own

    runs = [list(run) for _, run in itertools.groupby(zip(names, layers, strict=True), form)]
    return tuple(Block(len(run), tuple(run[0][1])) for run in runs)


def positions_of(model: Any) -> tuple[int | None, int | None]:
    """The longest text that its table of positions allows, and the length that its config gives."""
    config = model.config.get_text_config(decoder=True)
    length = getattr(config, "max_target_positions", None)
    length = length or getattr(config, "max_position_embeddings", None)
    if not isinstance(length, int) or length < 1:
        return None, None
    for path, part in model.named_modules():
        is_table = isinstance(part, nn.Embedding) and _POSITION_TABLE.search(path)
        if is_table and not _OTHER_SENSES.search(path):
            # RoBERTa and its kin count from after the padding's row.
            unused = 0 if part.padding_idx is None else part.padding_idx + 1
            limit = length - unused if part.num_embeddings == length else length
            return limit, limit
    return None, length
