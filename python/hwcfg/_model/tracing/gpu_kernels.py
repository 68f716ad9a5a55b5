"""Imitates the functions whose GPU kernels save other tensors for backward than the CPU's do."""

import functools
import types
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hwcfg._model import kernel_rules
from hwcfg._model.description import PassSettings
from hwcfg._model.kernel_rules import SDPA_ALIGNMENT
from hwcfg._model.tracing import torch_private, work_log
from hwcfg._model.tracing.autocast import Autocast
from hwcfg._model.tracing.operator_work import attention_work
from hwcfg._model.tracing.tensor import map_tensors
from hwcfg._model.work import Work, computed_share

# CUDA's autocast runs these in float32, and the CPU's does not. They are the lists in torch 2.13's
# autocast_mode.h, plus the functions that call those. The first kind has its inputs cast, and the
# second is given dtype=torch.float32.
_FLOAT32_INPUT_FUNCTIONS = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__
    __rpow__ __rtruediv__ __rdiv__ softplus layer_norm group_norm cosine_similarity dist pdist
    renorm logsumexp norm normalize interpolate square arccos arcsin native_layer_norm
    special_expm1 special_log1p special_erfinv special_logsumexp""".split()  # noqa: SIM905
)
_FLOAT32_OUTPUT_FUNCTIONS = frozenset(
    """softmax log_softmax softmin cumprod cumsum prod sum linalg_norm linalg_vector_norm
    linalg_matrix_norm special_softmax special_log_softmax""".split()  # noqa: SIM905
)

# torch turns a function mode off while the mode handles a call, so the mode would miss the SDPA and
# dropout inside this function. This copy does not hand itself to the mode, and runs with it on.
_multi_head_attention = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional) | {"has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


class GpuKernelMode(TorchFunctionMode):  # type: ignore[misc]
    """Swaps in the imitations, and redirects every device to the CPU so that CUDA never starts."""

    def __init__(self, settings: PassSettings, autocast: Autocast) -> None:
        super().__init__()
        self._settings, self._autocast = settings, autocast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._autocast.is_disabled_for_cuda:
            with torch.autocast("cpu", enabled=False):
                return self.__torch_function__(func, types, args, kwargs)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": "cpu"}
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = (args[0], "cpu", *args[2:])
        if name in ("to", "type", "type_as", "bfloat16"):
            with self._autocast.without_cache():
                return func(*args, **kwargs)
        if name in ("tensor", "as_tensor") and args and type(args[0]) in (list, tuple):
            # torch would read the memory of any tensor in the list.
            args = (map_tensors(lambda tensor: tensor.tolist(), args[0]), *args[1:])
        if func is functional.multi_head_attention_forward:
            with self:
                return _multi_head_attention(*args, **kwargs)
        if self._settings.device == "cpu":
            return func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return self._sdpa(*args, **kwargs)
        if self._settings.device == "cuda":
            if func is functional.dropout or func is torch.dropout:
                return _cuda_dropout(*args, **kwargs)
            if name == "rms_norm":
                return _cuda_rms_norm(*args, **kwargs)
            if name in _FLOAT32_INPUT_FUNCTIONS and torch.is_autocast_enabled("cpu"):
                args = [_cast(value, torch.float32) for value in args]
            elif name in _FLOAT32_OUTPUT_FUNCTIONS and torch.is_autocast_enabled("cpu"):
                has_dtype = kwargs.get("dtype") or torch.dtype in map(type, args)
                if not has_dtype and args and args[0].dtype == torch.bfloat16:
                    kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs)

    def _sdpa(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if torch.is_autocast_enabled("cpu"):
            query, key, value, attn_mask = (
                _cast(tensor, torch.bfloat16) for tensor in (query, key, value, attn_mask)
            )
        is_fused = self._has_fused_kernel(query, key, value, attn_mask)
        if attn_mask is not None and attn_mask.dtype == torch.bool:  # SDPA makes it additive.
            attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_zeros(()))
        if is_fused:
            share = computed_share(key.shape[-2], is_causal=is_causal)
            return _fused_sdpa(query, key, value, attn_mask, share)
        math_backend = functools.partial(
            torch_private.sdpa_math,
            attn_mask=attn_mask,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
        )
        with torch.autocast("cpu", enabled=False):
            if not dropout_p or self._settings.device != "cuda":
                return math_backend(query, key, value, dropout_p=dropout_p)[0]
            # This mode cannot see the backend's own dropout, which would act as it does on the CPU.
            # So the backend gives only the weights, with values that have no width.
            values = value.float()
            weights = math_backend(query.float(), key.float(), values[..., :0])[1]
            if enable_gqa:
                values = values.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
            return (_cuda_dropout(weights, dropout_p) @ values).to(query.dtype)

    def _has_fused_kernel(self, query: Any, key: Any, value: Any, mask: Any) -> bool:
        """Adds the conditions that torch's sdp_utils.cpp puts on tensors to the general rule."""
        if query.dim() != 4 or query.shape[0] != key.shape[0]:
            return False
        if any(t is not None and t.stride(-1) != 1 for t in (query, key, value, mask)):
            return False
        device, itemsize = self._settings.device, query.element_size()
        head_dims = {query.shape[-1], value.shape[-1]}
        has_flash = (
            mask is None
            and kernel_rules.sdpa_flash_kernel_takes(head_dims)
            and kernel_rules.sdpa_has_flash_kernel(
                device, ampere_or_later=self._settings.ampere_or_later, itemsize=itemsize
            )
        )
        kernel = kernel_rules.attention_kernel(
            "sdpa",
            device,
            sdpa_has_flash=has_flash,
            grouped_keys=query.shape[1] != key.shape[1],
            dropout=False,  # It matters only on the CPU, whose kernels are not imitated.
        )
        if kernel == "sdpa_math":
            return False
        return has_flash or kernel_rules.sdpa_efficient_kernel_takes(head_dims, itemsize)


def _fused_sdpa(query: Any, key: Any, value: Any, mask: Any, share: float) -> Any:
    """Makes the padded copies that torch's attention.cpp does, which the kernel then saves."""
    if mask is not None and any(stride % SDPA_ALIGNMENT for stride in mask.stride()[:-1]):
        length = mask.shape[-1]
        mask = functional.pad(mask, (0, SDPA_ALIGNMENT - length % SDPA_ALIGNMENT))[..., :length]
    head_dim = value.shape[-1]
    if value.element_size() == 2 and head_dim % SDPA_ALIGNMENT:
        padded = (functional.pad(t, (0, -head_dim % SDPA_ALIGNMENT)) for t in (query, key, value))
        return FusedAttention.apply(*padded, mask, share)[..., :head_dim]
    return FusedAttention.apply(query, key, value, mask, share)


class FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """A fused attention kernel, which saves its inputs, its output and each query's log-sum-exp.

    The output has the queries' memory layout, as with the flash and cuDNN kernels. The
    memory-efficient kernel always puts tokens before heads, which can save the model a copy.
    """

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any, share: float) -> Any:
        """`share` is the share of the scores that it computes."""
        context.work = attention_work(query, key, value, share)
        work_log.record(context.work.forward)
        order = (0, 1, 2, 3) if query.stride(1) > query.stride(2) else (0, 2, 1, 3)
        output = torch.empty_permuted((*query.shape[:3], value.shape[3]), order, dtype=query.dtype)
        log_sum_exp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        context.save_for_backward(query, key, value, mask, output, log_sum_exp)
        return output

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        # Under checkpointing, only this variable keeps them all alive while the kernel runs.
        saved = context.saved_tensors
        query, key, value, mask = saved[:4]
        work_log.record(context.work.backward)
        gradients = [
            torch.empty_permuted(tensor.shape, (0, 2, 1, 3), dtype=tensor.dtype)
            for tensor in (query, key, value)
        ]
        # The kernels sum the queries' gradient in float32. With grouped keys, they also make the
        # keys' and the values' gradients for each query head before summing them.
        workspace = [query.new_empty(query.shape, dtype=torch.float32)]
        if key.shape[1] != query.shape[1]:
            workspace += [t.new_empty(*query.shape[:2], *t.shape[2:]) for t in (key, value)]
        if context.needs_input_grad[3]:  # The mask is a learned bias, as in T5.
            return *gradients, mask.new_empty(*query.shape[:-1], key.shape[2]), None
        return *gradients, None, None


class FusedNorm(torch.autograd.Function):  # type: ignore[misc]
    """A fused RMSNorm, which saves its input and one float32 for each row."""

    @staticmethod
    def forward(context: Any, rows: Any, weight: Any, backward_in_place: bool) -> Any:
        context.backward_in_place = backward_in_place
        work_log.record(Work(1, 2 * rows.nbytes))
        context.save_for_backward(
            rows, weight, rows.new_empty(rows.shape[:-1], dtype=torch.float32)
        )
        return rows.new_empty(rows.shape)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        rows, weight, _ = context.saved_tensors
        work_log.record(Work(2, 3 * rows.nbytes))
        weight_gradient = torch.empty_like(weight) if context.needs_input_grad[1] else None
        if context.backward_in_place:
            return gradient.contiguous(), weight_gradient, None
        return torch.empty_like(rows), weight_gradient, None


def _cuda_rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if torch.is_autocast_enabled("cpu"):
        input = _cast(input, torch.float32)
    return FusedNorm.apply(input, weight, False)


def _cuda_dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, **kwargs: bool
) -> Any:
    """On CUDA, dropout saves a one-byte mask. On the CPU, it saves noise of the input's dtype."""
    training = kwargs.get("train", training)  # torch.dropout()'s name for it
    if inplace or not training or p in (0, 1):
        return functional.dropout(input, p, training, inplace)
    return torch.native_dropout(input, p, True)[0]


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts a value as autocast would, which leaves all but floating-point tensors alone."""
    is_castable = torch.is_tensor(value) and value.dtype in (torch.bfloat16, torch.float32)
    return value.to(dtype) if is_castable else value
