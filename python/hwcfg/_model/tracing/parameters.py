"""Inspects a module: the role of each parameter, its layers, its task and its position limit."""

import itertools
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from hwcfg._model.description import Block, Parameter, Role
from hwcfg._model.tracing import torch_private

# For each ending of a class's name: peft's task type, and the modules that peft trains in full.
_PEFT_TASKS = {
    "SequenceClassification": ("SEQ_CLS", ("classifier", "score")),
    "TokenClassification": ("TOKEN_CLS", ("classifier", "score")),
    "QuestionAnswering": ("QUESTION_ANS", ("qa_outputs",)),
    "QuestionAnsweringSimple": ("QUESTION_ANS", ("qa_outputs",)),
}
# The names that transformers 4 gave to an expert's gate, up and down projections.
_OLD_EXPERT_NAMES = {
    "mixtral": ("w1", "w3", "w2"),
    "qwen2_moe": ("gate_proj", "up_proj", "down_proj"),
}
_POSITION_TABLE = re.compile(r"(^|\.)(wpe|embed_positions|position_embeddings?|positions_embed)$")
_NON_TEXT_TOWER = re.compile(r"vision|visual|audio|image|multi_modal|connector")


class OwnedParameter(NamedTuple):
    """The description of a parameter, with the module that owns it and its name in that module."""

    owner: nn.Module
    name: str
    description: Parameter


def is_in_tower(name: str) -> bool:
    """Whether a module's name puts it in a vision or audio tower, or in the projector after one."""
    return bool(_NON_TEXT_TOWER.search(name))


def hf_model_of(module: nn.Module) -> Any:
    """Returns the transformers model that this module is, or that peft wraps in it, or None."""
    library = sys.modules.get("transformers.modeling_utils")
    if type(module).__module__.startswith("peft.") and hasattr(module, "get_base_model"):
        module = module.get_base_model()
    return module if library and isinstance(module, library.PreTrainedModel) else None


def lm_head_of(module: nn.Module) -> Any:
    """Returns the linear layer that produces vocabulary logits, or None."""
    hf_model = hf_model_of(module)
    head = hf_model.get_output_embeddings() if hf_model is not None else None
    if copies := getattr(head, "modules_to_save", None):  # peft's wrapper runs one of its copies.
        head = next(iter(copies.values()))
    return head if isinstance(head, nn.Linear) else None


def predicts_tokens(hf_model: Any) -> bool:
    name = type(hf_model).__name__
    return bool(hf_model.can_generate() or name.endswith(("CausalLM", "LMHeadModel", "MaskedLM")))


def peft_task_of(hf_model: Any) -> tuple[str | None, tuple[str, ...]]:
    """Returns peft's task type for the model, and the modules that peft then trains in full."""
    if hf_model is None:
        return None, ()
    name = type(hf_model).__name__
    if task := _PEFT_TASKS.get(name.rpartition("For")[2]):
        return task
    if name.endswith("MaskedLM") or not predicts_tokens(hf_model):
        return None, ()
    if not hf_model.config.is_encoder_decoder:
        return "CAUSAL_LM", ()
    # peft's wrapper for this task passes input_ids, which a model of speech or images rejects.
    return "SEQ_2_SEQ_LM" if hf_model.main_input_name == "input_ids" else None, ()


def _bare_parameter_lora_names(hf_model: Any) -> dict[str, tuple[str, ...]]:
    """Returns peft's target names for the tensors that were linear layers in transformers 4."""
    if hf_model is None:
        return {}
    conversions = sys.modules.get("transformers.conversion_mapping")
    families = getattr(conversions, "_MODEL_TO_CONVERSION_PATTERN", {})
    model_type = hf_model.config.model_type
    names = _OLD_EXPERT_NAMES.get(families.get(model_type, model_type))
    if not names:
        return {}
    return {
        "gate.weight": ("gate",),
        "experts.gate_up_proj": names[:2],
        "experts.down_proj": names[2:],
    }


def describe_parameters(module: nn.Module) -> list[OwnedParameter]:
    head, hf_model = lm_head_of(module), hf_model_of(module)
    _, classifiers = peft_task_of(hf_model)
    lora_names = _bare_parameter_lora_names(hf_model)
    found, seen = [], set()
    # The head comes last, so that it is marked as tied rather than the embedding.
    for path, owner in sorted(module.named_modules(), key=lambda item: item[1] is head):
        for name, tensor in torch_private.own_parameters(owner).items():
            if tensor is None:
                continue
            role: Role = "other"
            shape = tuple(tensor.shape)
            is_conv1d = type(owner).__name__ == "Conv1D"  # GPT-2's transposed linear layer
            if path.partition(".")[0] in classifiers:
                role = "classifier"
            elif name == "weight" and (isinstance(owner, nn.Linear) or is_conv1d):
                role = "head" if owner is head else "linear"
                shape = shape if isinstance(owner, nn.Linear) else shape[::-1]
            elif name == "weight" and isinstance(owner, nn.Embedding):
                role = "embedding"
            elif len(shape) == 3 and "expert" in type(owner).__name__.lower():
                role = "experts"
            short_name = f"{path.rpartition('.')[2]}.{name}"
            targets = lora_names.get(short_name, ()) if role in ("experts", "other") else ()
            tied, frozen = id(tensor) in seen, not tensor.requires_grad
            seen.add(id(tensor))
            description = Parameter(path, role, shape, tied, frozen, targets)
            found.append(OwnedParameter(owner, name, description))
    return found


def split_by_layer(
    parameters: list[Parameter], layer_names: list[str]
) -> tuple[list[list[Parameter]], tuple[Parameter, ...]]:
    """Returns the parameters of each layer, and those that are in no layer."""
    by_layer: dict[str, list[Parameter]] = {name: [] for name in layer_names}
    outer: list[Parameter] = []
    for parameter in parameters:
        ancestors = itertools.accumulate(parameter.module.split("."), lambda a, b: f"{a}.{b}")
        next((by_layer[path] for path in ancestors if path in by_layer), outer).append(parameter)
    return list(by_layer.values()), tuple(outer)


def group_into_blocks(layer_names: list[str], layers: list[list[Parameter]]) -> tuple[Block, ...]:
    """Makes a Block of each run of layers that are in one list and have the same parameters."""

    def signature(layer: tuple[str, list[Parameter]]) -> object:
        name, parameters = layer
        relative = [p._replace(module=p.module.removeprefix(name)) for p in parameters]
        return name.rpartition(".")[0], relative

    named_layers = zip(layer_names, layers, strict=True)
    runs = [[layer for _, layer in run] for _, run in itertools.groupby(named_layers, signature)]
    return tuple(Block(len(run), tuple(run[0])) for run in runs)


def position_limits(hf_model: Any) -> tuple[int | None, int | None]:
    """Returns Model's `max_positions` and `trained_positions`."""
    config = hf_model.config.get_text_config(decoder=True)
    length = getattr(config, "max_target_positions", None)
    length = length or getattr(config, "max_position_embeddings", None)
    if not isinstance(length, int) or length < 1:
        return None, None
    for path, module in hf_model.named_modules():
        is_table = isinstance(module, nn.Embedding) and _POSITION_TABLE.search(path)
        if is_table and not is_in_tower(path):
            # Models like RoBERTa number their positions from the row after the padding's.
            unused = 0 if module.padding_idx is None else module.padding_idx + 1
            limit = length - unused if module.num_embeddings == length else length
            return limit, limit
    return None, length


def experts_per_token(configs: Iterable[Any]) -> int | None:
    """Returns the most experts that any of a model's routers chooses, if its configs say."""
    counts = (getattr(config, "num_experts_per_tok", None) for config in configs)
    return max((count for count in counts if isinstance(count, int)), default=None)
