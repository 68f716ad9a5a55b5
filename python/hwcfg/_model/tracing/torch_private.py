"""Every use that hwcfg makes of torch's private API, each with the reason that it is needed.

Look here first when a new release of torch breaks the tracer. A test keeps these uses out of all
other files, and scripts/oldest_check.sh tries them on the oldest torch that is supported.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _mode_utils, _python_dispatch

# Dispatch


class ThreadLocalDispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode sees every ATen operator, also in backward. No public hook does."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """By default, torch wraps the mode in a way that imports dynamo, which patches torch."""
        return False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Enters the mode. `with mode:` would also set global flags, which other threads see."""
        _python_dispatch._push_mode(self)
        try:
            yield
        finally:
            _python_dispatch._pop_mode()


# Turns off dispatch modes, so that real values can be computed in the middle of a trace.
no_dispatch = _mode_utils.no_dispatch
# Turns off function modes, so that the tracer's own calls are not taken for the model's.
no_torch_function = torch._C.DisableTorchFunction


def schema_of(op: Any) -> Any:
    """Only an operator's schema says which arguments it writes to, and if it takes a device."""
    return op._schema


# Tensors

# The only way to make a tensor that has a shape, strides and a device, but no data.
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
# As a subclass's __torch_function__, this stops torch from converting each result to the subclass.
DISABLED_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def set_tensor_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Does `tensor.data = data` for a subclass that overrides `data`, to change its shape."""
    torch._C.TensorBase.data.__set__(tensor, data)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes isinstance(tensor, nn.Parameter) true, as nn.Parameter() does for a subclass."""
    tensor._is_param = True


def is_view(tensor: torch.Tensor) -> bool:
    """Autocast does not cache the cast of a view, and the tracer has to apply the same test."""
    return bool(tensor._is_view())


def storage_id(storage: torch.UntypedStorage) -> int:
    """Shows which meta tensors share a storage. Their data_ptr() cannot, as it is always 0."""
    return int(storage._cdata)


# Autograd

# Returns the node that backward is running, or None in forward. Hooks on every node are too slow.
current_autograd_node = torch._C._current_autograd_node


def next_sequence_number() -> int:
    """Autograd numbers its nodes in order of creation, which shows the layer that made each."""
    return int(torch._C._autograd._get_sequence_nr())


def sequence_number(node: Any) -> int | None:
    """Returns a node's place in that order, or None for AccumulateGrad, which has no real place."""
    number: int = node._sequence_nr()
    return number if number < 1 << 62 else None


def in_custom_function_forward() -> bool:
    """An autograd.Function's forward runs without gradients, just as a backward pass does.

    Unlike a backward pass, it also turns off forward-mode differentiation.
    """
    return not torch._C._is_fwd_grad_enabled()


def run_backward(loss: torch.Tensor) -> None:
    """loss.backward() would turn off the function mode, which recomputed layers still need."""
    retain_graph, create_graph, inputs = False, False, ()
    torch.autograd.graph._engine_run_backward(
        (loss,),
        (torch.ones_like(loss),),
        retain_graph,
        create_graph,
        inputs,
        allow_unreachable=True,
        accumulate_grad=True,
    )


# Modules

# The keys of vars(module) for its own tensors and hooks. The tracer swaps these on a module's copy.
PARAMETERS_KEY, BUFFERS_KEY = "_parameters", "_buffers"
HOOK_KEYS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The common base class of all convolutions, including transposed ones.
ConvolutionBase = nn.modules.conv._ConvNd


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own dict of parameters. Writing to it avoids setattr()'s hooks."""
    parameters: dict[str, Any] = module._parameters
    return parameters


def replace_own_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    """Lets a forward read a computed weight, which setattr() would refuse as no Parameter."""
    module._parameters = parameters


# torch.compile


def is_dynamo_imported() -> bool:
    """Nothing can be compiled unless it is, and importing it to find out would patch torch."""
    return "torch._dynamo" in sys.modules


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether torch.compile(module) returned this. No public test avoids importing dynamo."""
    return "_orig_mod" in module._modules


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether module.compile() was called or forward is decorated. There is no public test."""
    is_decorated = hasattr(module.forward, "_torchdynamo_orig_callable")
    return bool(vars(module).get("_compiled_call_impl")) or is_decorated


# Backends

# SDPA's math backend. The public way to select it, sdpa_kernel(), sets flags for all threads.
sdpa_math = torch._scaled_dot_product_attention_math


def onednn_supports_bfloat16() -> bool:
    """This decides which kernel runs a bfloat16 convolution on the CPU, and so its workspace."""
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def is_fork_of_cuda_process() -> bool:
    """Whether the parent had started CUDA's driver, as even torch.cuda.is_available() does.

    torch.cuda.is_initialized() does not report that.
    """
    return bool(torch.cuda._is_in_bad_fork())


# ATen operators with private names. A dispatch mode sees these in place of the public functions.

_aten = torch.ops.aten
# Tensor.to() and autocast's casts, which the tracer caches as autocast does.
TO_COPY = _aten._to_copy.default
# Tensor.item(), which needs a real value.
ITEM = _aten._local_scalar_dense.default
# The shapes of its outputs depend on values, but it lacks the tag that says so.
PACK_PADDED_SEQUENCE = _aten._pack_padded_sequence.default
# These allocate a workspace, which workspace.py counts.
SOFTMAX, SOFTMAX_BACKWARD = _aten._softmax.default, _aten._softmax_backward_data.default
LOG_SOFTMAX = _aten._log_softmax.default
LOG_SOFTMAX_BACKWARD = _aten._log_softmax_backward_data.default
SAFE_SOFTMAX = _aten._safe_softmax.default
# SDPA's fused kernel for the CPU, and its backward pass. Their FLOPs are counted.
CPU_ATTENTION = (
    _aten._scaled_dot_product_flash_attention_for_cpu,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
# The meta kernels of these are missing or too strict, so shape_inference.py has its own.
CTC_LOSS = _aten._ctc_loss.default, _aten._ctc_loss.Tensor
CTC_LOSS_BACKWARD = _aten._ctc_loss_backward.default, _aten._ctc_loss_backward.Tensor
WEIGHT_NORM_BACKWARD = _aten._weight_norm_interface_backward.default
GROUPED_MM = _aten._grouped_mm.default if hasattr(_aten, "_grouped_mm") else None  # from torch 2.8
