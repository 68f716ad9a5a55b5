"""Makes the module that is traced, on the meta device: from a config, or by copying a user's."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hwcfg._model.tracing import chance, parameters, patches
from hwcfg._model.tracing.results import operation
from hwcfg._model.tracing.tape import ThreadMode
from hwcfg._model.tracing.threads import stop_if_asked
from hwcfg._model.tracing.weightless import Untraceable, mapped

# These would run a repository's code, fetch weights, or change every thread's default dtype.
_DROPPED_KEYS = re.compile(
    r"auto_map|custom_pipelines|(torch_)?dtype|_?attn_implementation.*|gradient_checkpointing"
    r"|use_pretrained_backbone|quantization_config"
)
_BUILT_IN_EXPERTS = ("eager", "grouped_mm", "batched_mm")
_COUNT_KEYS = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")
_MOST_LAYERS, _MOST_LABELS, _MOST_NESTING, _MOST_TENSORS = 4096, 1 << 20, 32, 500_000
_LARGEST_KEPT_BUFFER = 1 << 20

# The heads that a config without `architectures` is given, the likeliest first.
_USUAL_HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
    "VIDEO_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
)
# The types whose configs overwrite tie_word_embeddings, read in transformers 5.27. The second kind
# keeps no trace of the old value, even in a config that it saves, so its head is always counted.
_PUBLISHED_UNTIED = ("mt5", "udop", "vilt")
_ALWAYS_BUILT_TIED = ("t5", "umt5", "longt5", "pop2piano", *_PUBLISHED_UNTIED)
_WAS_COMPILED = "_hwcfg_was_compiled"
_OLD_NAMES = {"T5WithLMHeadModel": "T5ForConditionalGeneration"}


def from_config(fields: Mapping[str, Any], *, eager: bool = False) -> nn.Module:
    import transformers

    fields = _cleaned(fields, 0)
    model_type = fields.get("model_type")
    if model_type is None:
        raise Untraceable("the key 'model_type' is missing")
    model_type = fields["model_type"] = str(model_type).strip().lower()
    if model_type not in transformers.CONFIG_MAPPING:
        raise Untraceable(
            f"transformers {transformers.__version__} has no model_type {model_type[:60]!r}, "
            "and a repository's own code is never run. Build the model and give that, with example"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(fields)
    head = _head(config)
    config = _parts(config).get(head.config_class, config)
    if eager:
        config._attn_implementation = "eager"
    with torch.device("meta"), _Uninitialized().active():
        model = head(config)
        model.tie_weights()  # on meta, transformers 5.0 leaves that to from_pretrained
        if has_untied_head(fields, model):
            output = model.get_output_embeddings()
            output.weight = nn.Parameter(on_meta(output.weight))
        return model


def has_untied_head(fields: Mapping[str, Any], model: Any) -> bool:
    """Whether from_pretrained would untie a head that transformers builds tied.

    T5's family and ViLT are tied whatever their config says, until the checkpoint turns out to have
    a head of its own. A config object then keeps the published value in `scale_decoder_outputs`.
    """
    model_type = model.config.model_type
    if model_type not in _ALWAYS_BUILT_TIED or parameters.head_of(model) is None:
        return False
    said = (fields.get("tie_word_embeddings"), fields.get("scale_decoder_outputs"))
    return False in said or model_type in _PUBLISHED_UNTIED


def _parts(config: Any) -> dict[type, Any]:
    """The config and those inside it, by their classes. A head may take only its decoder's."""
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return {type(part): part for part in (*filter(None, parts), config)}


def _cleaned(value: Any, depth: int) -> Any:
    if depth > _MOST_NESTING:
        raise Untraceable(f"its config is nested more than {_MOST_NESTING} deep")
    if isinstance(value, list | tuple):
        return type(value)(_cleaned(item, depth + 1) for item in value)
    if not isinstance(value, Mapping):
        return value
    fields = {}
    for key, item in value.items():
        name = str(key)
        most = (
            _MOST_LABELS if name == "num_labels" else _COUNT_KEYS.fullmatch(name) and _MOST_LAYERS
        )
        for number in item if isinstance(item, list) else [item]:
            if most and isinstance(number, int | float) and not -1 <= number <= most:
                raise Untraceable(f"{key!r} must be from 0 to {most:,}, not {number}")
        # transformers would fetch it, with no deadline.
        if name == "backbone" and "/" in str(item) and not value.get("backbone_config"):
            raise Untraceable(
                f"its 'backbone' is another repository, {str(item)[:80]!r}: "
                "give that one's config as 'backbone_config'"
            )
        foreign = "experts_implementation" in name and item not in _BUILT_IN_EXPERTS
        if not foreign and not _DROPPED_KEYS.fullmatch(name):
            fields[key] = _cleaned(item, depth + 1)
    return fields


def _head(config: Any) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    tables = {
        _task(name): table[config.model_type]
        for name, table in vars(modeling_auto).items()
        if name.startswith("MODEL_") and name.endswith("_NAMES") and config.model_type in table
    }
    known = {task: name if isinstance(name, str) else name[0] for task, name in tables.items()}
    registered = _registered_heads(config)
    known |= {task: head.__name__ for task, head in registered.items()}
    own = {head.__name__: head for head in registered.values()}
    if not config.architectures:
        usual = [known[task] for task in (*_USUAL_HEADS, "MODEL") if task in known]
        if not usual:
            raise Untraceable("the key 'architectures' is missing, and its type has no usual head")
        return own.get(usual[0]) or getattr(transformers, usual[0])

    given = config.architectures
    name = str(given if isinstance(given, str) else given[0])
    name = _OLD_NAMES.get(name, name)
    # The repository's own class, or a related type's, leads to this type's class for that task.
    task = "For" + name.rpartition("For")[2]
    # A registered class takes the place of transformers' own for its task.
    first = [registered[t].__name__ for t in registered if tables.get(t) == name]
    for candidate in (*first, name, *(other for other in known.values() if other.endswith(task))):
        head = own.get(candidate) or getattr(transformers, candidate, None)
        is_model = isinstance(head, type) and issubclass(head, transformers.PreTrainedModel)
        if is_model and (candidate in known.values() or head.config_class in _parts(config)):  # type: ignore[union-attr]
            return head
    raise Untraceable(
        f"'architectures' names {name[:80]!r}, which is none of transformers' classes for "
        f"{config.model_type}: {', '.join(sorted(set(known.values())))}"
    )


def _task(table: str) -> str:
    return table.removeprefix("MODEL_FOR_").partition("_MAPPING")[0]


def _registered_heads(config: Any) -> dict[str, Any]:
    """By task, the classes that the program has given to AutoModel.register() and its kin."""
    from transformers.models.auto import modeling_auto

    return {
        _task(name): table._extra_content[type(config)]
        for name, table in vars(modeling_auto).items()
        if name.endswith("_MAPPING") and type(config) in getattr(table, "_extra_content", ())
    }


class _Uninitialized(ThreadMode):
    """Draws no random number, even for a tensor that a constructor puts on the CPU."""

    operations = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stop_if_asked()
        self.operations += 1
        if self.operations > _MOST_TENSORS:
            raise Untraceable(f"building it takes more than {_MOST_TENSORS:,} operations")
        kwargs, traits = kwargs or {}, operation(op)
        if traits.written and args and torch.is_tensor(args[0]):
            if traits.random or args[0].is_meta:
                return args[0]
        elif traits.random:
            args = mapped(lambda tensor: tensor.to("meta"), args)
            kwargs = kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {})
        return op(*args, **kwargs)


def copy_of(module: nn.Module) -> nn.Module:
    """Shares no module with the original, and has none of its weights."""
    was_compiled = any(map(is_compiled, module.modules()))
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or (
        "_orig_mod" in module._modules  # torch.compile's wrapper
    ):
        module = next(module.children())
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise Untraceable(
                f"{name or 'it'} is TorchScript. Give the model before it is scripted"
            )
    copies: dict[int, Any] = dict(chance.STAND_INS)
    for name, parameter in module.named_parameters():
        if type(parameter) is not nn.Parameter:
            raise Untraceable(
                f"its parameter {name} is a {type(parameter).__name__}. Give the model before it "
                "is sharded or quantized, and after any lazy module has run once"
            )
        if parameter.dtype in (torch.float64, torch.complex128):
            raise Untraceable(f"its parameter {name} is {parameter.dtype}, which no precision is")
        copies[id(parameter)] = nn.Parameter(on_meta(parameter), parameter.requires_grad)
    for part in module.modules():
        copies |= {id(value): value for value in vars(part).values() if _has_no_copy(value)}
        copies |= {id(v): own for v in vars(part).values() if (own := chance.reseeded(v))}
    with _WithoutValues():
        copied = copy.deepcopy(module, copies)
    patches.point_at_copies(copied, copies)
    vars(copied)[_WAS_COMPILED] = was_compiled
    _use_torch_kernels(copied)
    return copied


def _use_torch_kernels(module: nn.Module) -> None:
    """from_pretrained swaps in kernels from the Hub, and train() would look for others."""
    for part in module.modules():
        if vars(part).get("_use_kernels"):
            part._kernels_device = torch.device("cpu")  # it has none for the meta device
            part.use_kernels = False


def is_compiled(module: nn.Module) -> bool:
    fields = vars(module)
    marks = (fields.get(_WAS_COMPILED), fields.get("_compiled_call_impl"))
    is_decorated = hasattr(module.forward, "_torchdynamo_orig_callable")
    return any(marks) or is_decorated or "_orig_mod" in module._modules


def _has_no_copy(value: Any) -> bool:
    """As a lock, a file or a process group has not. The copy shares such a thing."""
    if isinstance(value, type | torch.Tensor | dict) or id(value) in chance.STAND_INS:
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class _WithoutValues(TorchFunctionMode):  # type: ignore[misc]
    """Only small tables of whole numbers keep their values, as they may decide shapes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        small = tensor.numel() <= _LARGEST_KEPT_BUFFER and not tensor.is_floating_point()
        return tensor.clone() if small and tensor.is_cpu else on_meta(tensor)
