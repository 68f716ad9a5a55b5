"""`load_model` reads a checkpoint with hwcfg's loader, and lets transformers build the model."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

from hwcfg._base.errors import OutOfMemoryError
from hwcfg._base.units import short_list
from hwcfg._base.user_files import StrPath
from hwcfg._gpu.software import version_numbers
from hwcfg.device import (
    _checkpoint,
    _folders,
    _host_memory,
    _model_target,
    _progress,
    _read_ahead,
    _reading,
    _settings,
    _state_dict,
)
from hwcfg.device._checkpoint import StoredTensor
from hwcfg.device._model_files import ModelFiles, read_model_files
from hwcfg.device._placement import Target
from hwcfg.device._safetensors import quoted

if TYPE_CHECKING:
    import torch
    import transformers

    from hwcfg._plan.inference.result import InferencePlan

_OLDEST_TRANSFORMERS = (5, 1)
_NEARLY_ALL = 0.99  # Many 16-bit checkpoints have a few small tensors in float32.


def _check_libraries() -> None:
    remedy = "which hwcfg's 'model' extra installs"
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise ImportError(f"load_model needs torch and transformers, {remedy}: {error}") from None
    if version_numbers(transformers.__version__) < _OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, _OLDEST_TRANSFORMERS))
        raise ImportError(
            f"load_model needs transformers {oldest} or later, {remedy}, "
            f"not {transformers.__version__}"
        )
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    if is_deepspeed_zero3_enabled():
        raise ValueError("DeepSpeed ZeRO-3 shards a model as it is built, so use from_pretrained")


def _bytes_once_loaded(tensor: StoredTensor, dtype: Any) -> int:
    stored = _state_dict.torch_dtype(tensor)
    is_converted = dtype is not None and stored.is_floating_point  # The CPU expands FP8 too.
    return math.prod(tensor.shape) * dtype.itemsize if is_converted else tensor.nbytes


def _choose_pace(
    tensors: Collection[StoredTensor], config: Any, keywords: dict[str, Any], name: str
) -> _read_ahead.Pace:
    """Also raises MemoryError if the model is for the host, and cannot fit there."""
    if keywords["device_map"] is not None:
        return _read_ahead.FRUGAL
    dtype = config.dtype if keywords["dtype"] == "auto" else keywords["dtype"]
    dtype = dtype and _model_target.torch_dtype(dtype)
    size = sum(_bytes_once_loaded(tensor, dtype) for tensor in tensors)
    remedy = "or choose a smaller dtype; plan_inference() says what fits"
    _host_memory.MemoryDemand(name, size, remedy).check()
    shrinks = size < _NEARLY_ALL * sum(tensor.nbytes for tensor in tensors)
    is_quantized = getattr(config, "quantization_config", None)
    return _read_ahead.FRUGAL if shrinks or is_quantized else _read_ahead.EAGER


@contextlib.contextmanager
def _without_transformers_bar() -> Iterator[None]:
    """transformers would draw a bar of its own on every rank, and into log files too."""
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    with contextlib.ExitStack() as undo:
        if hasattr(logging, "set_tqdm_hook"):
            hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
            undo.callback(logging.set_tqdm_hook, hook)
        elif logging.is_progress_bar_enabled():  # This older switch also sets huggingface_hub's.
            if hub.are_progress_bars_disabled():
                undo.callback(hub.disable_progress_bars)
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _build(
    files: ModelFiles, state_dict: dict[str, Any], keywords: dict[str, Any], name: str
) -> tuple[Any, list[str]]:
    """Returns the model, and the names of its weights that the checkpoint lacks."""
    import torch
    import transformers

    try:
        with _without_transformers_bar():
            model, outcome = files.model_class.from_pretrained(
                None,
                config=files.config,
                generation_config=files.generation_config,
                state_dict=state_dict,
                output_loading_info=True,
                **keywords,
            )
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"{name}: {error}") from None
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.name_or_path == "None":
            module.name_or_path = name
    model.name_or_path = model.config.name_or_path = name
    return model, sorted(outcome["missing_keys"])


def load_model(
    name_or_path: StrPath,
    target: "Target | InferencePlan",
    *,
    dtype: "torch.dtype | str | None" = None,
    revision: str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> "transformers.PreTrainedModel":
    """Returns the transformers model that `from_pretrained` would, with every weight in memory.

    hwcfg reads the checkpoint as `load_weights` does. transformers builds the class that the config
    names, and renames, ties, stacks, converts and places the weights as they arrive. Only the
    configs and one safetensors checkpoint are downloaded, and a repository's code never runs.

    Args:
        name_or_path: A name on the Hugging Face Hub, a folder that `save_pretrained` wrote, or one
            .safetensors file or index in such a folder.
        target: A device, as for `ensure_on`, or the result of `plan_inference`, which also gives
            the dtype and the attention kernel.
        dtype: The weights' dtype or its name. By default it is the checkpoint's.
        revision: The repository's branch, tag or commit.
        progress: Called with the bytes read and the total bytes, up to 20 times a second from a
            reading thread, and at the end. An exception from it stops the load. Without it, a
            long load shows a progress bar on a terminal.

    Returns:
        The model in evaluation mode, with the checkpoint's generation config. Weights that the
        checkpoint lacks are newly initialized, with a warning that names them.

    Raises:
        ValueError: There is no safetensors checkpoint, a file is malformed, the model needs its
            repository's code or is an adapter, or the plan does not fit, or is for vLLM or for
            another model.
        OSError: There is no such path or repository, or a file cannot be downloaded or read.
        TypeError: An argument has the wrong type.
        ImportError: torch or transformers is missing or too old.
        MemoryError: There is not enough host memory.
        OutOfMemoryError: A GPU is full.
        DeviceError: A device is malformed, or torch cannot use it.

    Example:
        >>> from hwcfg.device import load_model
        >>> model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu")  # doctest: +SKIP
        >>> type(model).__name__, model.dtype, model.training  # doctest: +SKIP
        ('LlamaForCausalLM', torch.bfloat16, False)
    """
    _progress.check_callback(progress)
    _check_libraries()
    keywords = _model_target.keywords_for(target, dtype)
    files = read_model_files(_folders.locate(name_or_path, revision))
    name, plan = os.fsdecode(name_or_path), _model_target.as_plan(target)
    if plan:
        _model_target.require_planned_model(plan, files.fields, name)
        _model_target.generate_as_planned(plan, files.generation_config, name)
    shards = _checkpoint.find_shards(files.checkpoint)
    stored = _checkpoint.open_shards(shards, direct=_settings.direct_io(preferred_when_alone=True))
    pace = _choose_pace(stored.values(), files.config, keywords, name)
    with (
        _reading.releasing_on_error(),
        _progress.callback_or_bar(progress, name) as report,
        _state_dict.lazy_state_dict(stored.values(), name, report, pace) as state_dict,
    ):
        model, missing = _build(files, state_dict, keywords, name)
    if missing:
        warnings.warn(
            f"{name}: the checkpoint lacks {len(missing)} of {type(model).__name__}'s weights, "
            f"which are newly initialized: {short_list([*map(quoted, missing)], 3)}",
            stacklevel=2,
        )
    return model
