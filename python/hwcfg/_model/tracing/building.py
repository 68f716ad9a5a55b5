"""Builds the model on the meta device, either from a config or by copying the user's module."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hwcfg._model.decoder_stack import MOST_LAYERS
from hwcfg._model.tracing import parameters, randomness, torch_private, user_patches
from hwcfg._model.tracing.errors import Untraceable
from hwcfg._model.tracing.shape_inference import traits_of
from hwcfg._model.tracing.tensor import map_tensors
from hwcfg._model.tracing.threads import stop_if_asked

# These would run a repository's code, fetch weights, or change every thread's default dtype.
_IGNORED_KEYS = re.compile(
    r"auto_map|custom_pipelines|(torch_)?dtype|_?attn_implementation.*|gradient_checkpointing"
    r"|use_pretrained_backbone|quantization_config"
)
_BUILT_IN_EXPERTS_IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
_LAYER_COUNT_KEYS = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")
# These limits stop a bad config from taking hours, or all memory, to build.
_MAX_LABELS = 1 << 20
_MAX_NESTING = 32
_MAX_BUILD_OPERATIONS = 500_000
# In a copy of a module, an integer tensor of up to this many elements keeps its values.
_MAX_KEPT_ELEMENTS = 1 << 20

# A config without `architectures` gets the first of these heads that its model type has.
_DEFAULT_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
    "VIDEO_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "MODEL",  # the base model, without a head
)
# In transformers 5.27, the config classes of these types overwrite tie_word_embeddings. Those in
# the first list lose the old value for good, even when saved, so their head is always counted.
_ALWAYS_COUNTED_UNTIED = ("mt5", "udop", "vilt")
_ALWAYS_BUILT_TIED = ("t5", "umt5", "longt5", "pop2piano", *_ALWAYS_COUNTED_UNTIED)
_WAS_COMPILED = "hwcfg_was_compiled"
_RENAMED_CLASSES = {"T5WithLMHeadModel": "T5ForConditionalGeneration"}


def from_config(fields: Mapping[str, Any], *, eager_attention: bool = False) -> nn.Module:
    import transformers

    fields = _sanitize(fields, depth=0)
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
    model_class = find_model_class(config)
    # A class may take only a sub-config, such as that of a multimodal model's decoder.
    config = configs_by_class(config).get(model_class.config_class, config)
    if eager_attention:
        config._attn_implementation = "eager"
    with torch.device("meta"), _SkipInitialization().active():
        model = model_class(config)
        model.tie_weights()  # On the meta device, transformers 5.0 leaves this to from_pretrained.
        if has_untied_head(fields, model):
            head = model.get_output_embeddings()
            head.weight = nn.Parameter(_empty_on_meta(head.weight))
        return model


def has_untied_head(fields: Mapping[str, Any], model: Any) -> bool:
    """Whether from_pretrained would untie a head that transformers builds tied.

    T5's family and ViLT are tied whatever their config says, until the checkpoint turns out to have
    a head of its own. A config object then keeps the published value in `scale_decoder_outputs`.
    """
    model_type = model.config.model_type
    if model_type not in _ALWAYS_BUILT_TIED or parameters.lm_head_of(model) is None:
        return False
    # Some releases, such as 5.3 and 5.10, lose UMT5's value too. Counting the head errs high.
    if model_type == "umt5" and not hasattr(model.config, "scale_decoder_outputs"):
        return True
    published = (fields.get("tie_word_embeddings"), fields.get("scale_decoder_outputs"))
    return False in published or model_type in _ALWAYS_COUNTED_UNTIED


def configs_by_class(config: Any) -> dict[type, Any]:
    """Returns the config and its sub-configs, keyed by their classes."""
    sub_configs = (getattr(config, name, None) for name in config.sub_configs)
    return {type(part): part for part in (*filter(None, sub_configs), config)}


def _sanitize(value: Any, depth: int) -> Any:
    """Returns a copy of a config without the keys that are unsafe to obey, and checks its sizes."""
    if depth > _MAX_NESTING:
        raise Untraceable(f"its config is nested more than {_MAX_NESTING} deep")
    if isinstance(value, list | tuple):
        return type(value)(_sanitize(item, depth + 1) for item in value)
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"}:  # This is how save_pretrained() writes an infinity.
        return float(value["__float__"])
    fields = {}
    for key, item in value.items():
        name = str(key)
        if name == "num_labels":
            _check_count(name, item, _MAX_LABELS)
        elif _LAYER_COUNT_KEYS.fullmatch(name):
            _check_count(name, item, MOST_LAYERS)
        # transformers would download the backbone's config, with no deadline.
        if name == "backbone" and "/" in str(item) and not value.get("backbone_config"):
            raise Untraceable(
                f"its 'backbone' is another repository, {str(item)[:80]!r}: "
                "give that one's config as 'backbone_config'"
            )
        is_external_kernel = (
            "experts_implementation" in name and item not in _BUILT_IN_EXPERTS_IMPLEMENTATIONS
        )
        if not is_external_kernel and not _IGNORED_KEYS.fullmatch(name):
            fields[key] = _sanitize(item, depth + 1)
    return fields


def _check_count(key: str, value: object, limit: int) -> None:
    for number in value if isinstance(value, list) else [value]:
        if isinstance(number, int | float) and not -1 <= number <= limit:
            raise Untraceable(f"{key!r} must be from 0 to {limit:,}, not {number}")


def find_model_class(config: Any) -> Any:
    """Returns the class that `architectures` names, or else this model type's usual one."""
    import transformers

    built_in, registered = _built_in_class_names(config), _registered_classes(config)
    names_by_task = {
        task: names if isinstance(names, str) else names[0] for task, names in built_in.items()
    }
    names_by_task |= {task: cls.__name__ for task, cls in registered.items()}
    known_names = list(names_by_task.values())
    registered_by_name = {cls.__name__: cls for cls in registered.values()}
    if not config.architectures:
        defaults = [names_by_task[task] for task in _DEFAULT_TASKS if task in names_by_task]
        if not defaults:
            raise Untraceable("the key 'architectures' is missing, and its type has no usual head")
        return registered_by_name.get(defaults[0]) or getattr(transformers, defaults[0])

    architectures = config.architectures
    name = str(architectures if isinstance(architectures, str) else architectures[0])
    name = _RENAMED_CLASSES.get(name, name)
    # A class that the user has registered replaces transformers' own for the same task.
    replacements = [cls.__name__ for task, cls in registered.items() if built_in.get(task) == name]
    # If the name is of a repository's own class or of a related type's, its ending gives the task.
    ending = "For" + name.rpartition("For")[2]
    same_task = [other for other in known_names if other.endswith(ending)]
    for candidate in (*replacements, name, *same_task):
        cls: Any = registered_by_name.get(candidate) or getattr(transformers, candidate, None)
        is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
        if is_model and (candidate in known_names or cls.config_class in configs_by_class(config)):
            return cls
    raise Untraceable(
        f"'architectures' names {name[:80]!r}, which is none of transformers' classes for "
        f"{config.model_type}: {', '.join(sorted(set(known_names)))}"
    )


def _built_in_class_names(config: Any) -> dict[str, Any]:
    """Returns, for each task, the name or names of transformers' classes for this model type."""
    from transformers.models.auto import modeling_auto

    return {
        _task_of_auto_table(name): table[config.model_type]
        for name, table in vars(modeling_auto).items()
        if name.startswith("MODEL_") and name.endswith("_NAMES") and config.model_type in table
    }


def _registered_classes(config: Any) -> dict[str, Any]:
    """Returns, for each task, the class that the user has given to an AutoModel's register()."""
    from transformers.models.auto import modeling_auto

    return {
        _task_of_auto_table(name): table._extra_content[type(config)]
        for name, table in vars(modeling_auto).items()
        if name.endswith("_MAPPING") and type(config) in getattr(table, "_extra_content", ())
    }


def _task_of_auto_table(name: str) -> str:
    """For example, "CAUSAL_LM" for "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"."""
    return name.removeprefix("MODEL_FOR_").partition("_MAPPING")[0]


class _SkipInitialization(torch_private.ThreadLocalDispatchMode):
    """Skips weight initialization, and draws no random numbers even for a tensor on the CPU."""

    operation_count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stop_if_asked()
        self.operation_count += 1
        if self.operation_count > _MAX_BUILD_OPERATIONS:
            raise Untraceable(f"building it takes more than {_MAX_BUILD_OPERATIONS:,} operations")
        kwargs, traits = kwargs or {}, traits_of(op)
        if traits.written_arguments and args and torch.is_tensor(args[0]):
            if traits.is_random or args[0].is_meta:
                return args[0]
        elif traits.is_random:
            args = map_tensors(lambda tensor: tensor.to("meta"), args)
            kwargs = kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {})
        return op(*args, **kwargs)


def copy_to_meta(module: nn.Module) -> nn.Module:
    """Returns a deep copy without the weights' data, and without DDP's or compile's wrappers."""
    was_compiled = any(map(is_compiled, module.modules()))
    data_parallel = nn.DataParallel | nn.parallel.DistributedDataParallel
    while isinstance(module, data_parallel) or torch_private.is_compile_wrapper(module):
        module = next(module.children())
    for name, submodule in module.named_modules():
        if isinstance(submodule, torch.jit.ScriptModule):
            raise Untraceable(
                f"{name or 'it'} is TorchScript. Give the model before it is scripted"
            )
    # deepcopy uses what it finds in the memo, under an object's id, as the copy of that object.
    memo: dict[int, Any] = dict(randomness.PROXIES)
    for name, parameter in module.named_parameters():
        if type(parameter) is not nn.Parameter:
            raise Untraceable(
                f"its parameter {name} is a {type(parameter).__name__}. Give the model before it "
                "is sharded or quantized, and after any lazy module has run once"
            )
        if parameter.dtype in (torch.float64, torch.complex128):
            raise Untraceable(
                f"its parameter {name} is {parameter.dtype}, and no plan has a 64-bit precision"
            )
        memo[id(parameter)] = nn.Parameter(_empty_on_meta(parameter), parameter.requires_grad)
    for submodule in module.modules():
        for value in vars(submodule).values():
            if generator := randomness.reseeded_generator(value):
                memo[id(value)] = generator
            elif _cannot_be_copied(value):
                memo[id(value)] = value
    with _DeepcopyToMeta():
        copied = copy.deepcopy(module, memo)
    user_patches.rebind_to_copy(copied, memo)
    vars(copied)[_WAS_COMPILED] = was_compiled
    _disable_hub_kernels(copied)
    return copied


def _disable_hub_kernels(module: nn.Module) -> None:
    """from_pretrained may swap in kernels from the Hub, and train() would then look for others."""
    for submodule in module.modules():
        if vars(submodule).get("_use_kernels"):
            submodule._kernels_device = torch.device("cpu")  # The meta device has no kernels.
            submodule.use_kernels = False


def is_compiled(module: nn.Module) -> bool:
    """Whether the module uses torch.compile, or is a copy of a model that did."""
    return (
        bool(vars(module).get(_WAS_COMPILED))
        or torch_private.is_compiled_in_place(module)
        or torch_private.is_compile_wrapper(module)
    )


def _cannot_be_copied(value: Any) -> bool:
    """Whether deepcopy would fail on the value, as it does on a lock, a file or a process group."""
    if isinstance(value, type | torch.Tensor | dict) or id(value) in randomness.PROXIES:
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


def _empty_on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class _DeepcopyToMeta(TorchFunctionMode):  # type: ignore[misc]
    """Makes deepcopy drop tensors' data. Small integer tensors keep it, as it may decide shapes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        is_small_integer = tensor.numel() <= _MAX_KEPT_ELEMENTS and not tensor.is_floating_point()
        return tensor.clone() if is_small_integer and tensor.is_cpu else _empty_on_meta(tensor)
