"""Makes the operations for which a GPU keeps other tensors than the CPU keep the GPU's."""

import functools
import types
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hwcfg._model.description import PassSettings
from hwcfg._model.kernel_rules import LARGEST_FLASH_HEAD_DIM, sdpa_has_flash_kernel
from hwcfg._model.tracing.autocast import Autocast
from hwcfg._model.tracing.weightless import mapped

# What CUDA's autocast runs in float32 and the CPU's does not: the lists in torch 2.13's
# autocast_mode.h, and the functions that lead to them.
_IN_FLOAT32 = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__
    __rpow__ __rtruediv__ __rdiv__ softplus layer_norm group_norm cosine_similarity dist pdist
    renorm logsumexp norm normalize interpolate square arccos arcsin native_layer_norm
    special_expm1 special_log1p special_erfinv special_logsumexp""".split()  # noqa: SIM905
)
_INTO_FLOAT32 = frozenset(
    """softmax log_softmax softmin cumprod cumsum prod sum linalg_norm linalg_vector_norm
    linalg_matrix_norm special_softmax special_log_softmax""".split()  # noqa: SIM905
)
_ALIGNMENT = 8  # elements, in a head for the flash kernel and in a mask's row for the other

# A mode does not see the calls that a function of torch's makes once it has handed that function
# on. This copy of the one that matters never asks to be handed on.
_multi_head_attention = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional) | {"has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


class Kernels(TorchFunctionMode):  # type: ignore[misc]
    """Also keeps code that names a GPU from starting it."""

    def __init__(self, run: PassSettings, autocast: Autocast) -> None:
        super().__init__()
        self._run, self._autocast = run, autocast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._autocast.is_turned_off_by_name:
            with torch.autocast("cpu", enabled=False):
                return self.__torch_function__(func, types, args, kwargs)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": "cpu"}
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = (args[0], "cpu", *args[2:])
        if name in ("to", "type", "type_as", "bfloat16"):
            with self._autocast.uncached():
                return func(*args, **kwargs)
        if name in ("tensor", "as_tensor") and args and type(args[0]) in (list, tuple):
            args = (mapped(lambda tensor: tensor.tolist(), args[0]), *args[1:])  # it reads memory
        if func is functional.multi_head_attention_forward:
            with self:
                return _multi_head_attention(*args, **kwargs)
        if self._run.device == "cpu":
            return func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if self._run.device == "cuda":
            if func is functional.dropout or func is torch.dropout:
                return _dropout(*args, **kwargs)
            if name == "rms_norm":
                return _rms_norm(*args, **kwargs)
            if name in _IN_FLOAT32 and torch.is_autocast_enabled("cpu"):
                args = [_as(value, torch.float32) for value in args]
            elif name in _INTO_FLOAT32 and torch.is_autocast_enabled("cpu"):
                given = kwargs.get("dtype") or torch.dtype in map(type, args)
                if not given and args and args[0].dtype == torch.bfloat16:
                    kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs)

    def _attention(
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
                _as(tensor, torch.bfloat16) for tensor in (query, key, value, attn_mask)
            )
        fused = self._has_fused_kernel(query, key, value, attn_mask)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_zeros(()))
        if fused:
            return _fused_attention(query, key, value, attn_mask)
        math = functools.partial(
            torch._scaled_dot_product_attention_math,
            attn_mask=attn_mask,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
        )
        with torch.autocast("cpu", enabled=False):
            if not dropout_p or self._run.device != "cuda":
                return math(query, key, value, dropout_p=dropout_p)[0]
            # The kernel's own dropout lies below this mode, and would keep the CPU's float32 noise.
            values = value.float()
            weights = math(query.float(), key.float(), values)[1]
            if enable_gqa:
                values = values.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
            return (_dropout(weights, dropout_p) @ values).to(query.dtype)

    def _has_fused_kernel(self, query: Any, key: Any, value: Any, mask: Any) -> bool:
        """The conditions of torch's sdp_utils.cpp. Apple's GPUs have none for backward."""
        if self._run.device != "cuda" or query.dim() != 4 or query.shape[0] != key.shape[0]:
            return False
        if any(t is not None and t.stride(-1) != 1 for t in (query, key, value, mask)):
            return False
        widths, element = {query.shape[-1], value.shape[-1]}, query.element_size()
        flash = mask is None and sdpa_has_flash_kernel(
            "cuda", ampere_or_later=self._run.ampere_or_later, itemsize=element
        )
        if flash and len(widths) == 1 and max(widths) <= LARGEST_FLASH_HEAD_DIM:
            return True
        aligned = all(width * element % 16 == 0 for width in widths)
        return bool(aligned and element <= 4 and query.shape[1] == key.shape[1])


def _fused_attention(query: Any, key: Any, value: Any, mask: Any) -> Any:
    """With the padded copies that torch's attention.cpp makes, and the kernels then keep."""
    if mask is not None and any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
        mask = functional.pad(mask, (0, _ALIGNMENT - mask.shape[-1] % _ALIGNMENT))[
            ..., : mask.shape[-1]
        ]
    width = value.shape[-1]
    if value.element_size() == 2 and width % _ALIGNMENT:
        heads = (functional.pad(t, (0, -width % _ALIGNMENT)) for t in (query, key, value))
        return FusedAttention.apply(*heads, mask)[..., :width]
    return FusedAttention.apply(query, key, value, mask)


class FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """Keeps its inputs, its result and a log-sum-exp for each query.

    The result is laid out as the queries are, as by the flash and cuDNN kernels. The
    memory-efficient one always puts tokens first, which can save the model a copy.
    """

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        order = (0, 1, 2, 3) if query.stride(1) > query.stride(2) else (0, 2, 1, 3)
        output = torch.empty_permuted((*query.shape[:3], value.shape[3]), order, dtype=query.dtype)
        sums = query.new_empty(query.shape[:-1], dtype=torch.float32)
        context.save_for_backward(query, key, value, mask, output, sums)
        return output

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        # Checkpointing hands these over, so only this name keeps them alive as the kernel would.
        saved = context.saved_tensors
        query, key, value, mask = saved[:4]
        gradients = [
            torch.empty_permuted(tensor.shape, (0, 2, 1, 3), dtype=tensor.dtype)
            for tensor in (query, key, value)
        ]
        # The kernels sum the queries' gradient in float32, and give each head its own keys'.
        workspace = [query.new_empty(query.shape, dtype=torch.float32)]
        if key.shape[1] != query.shape[1]:
            workspace += [t.new_empty(*query.shape[:2], *t.shape[2:]) for t in (key, value)]
        if context.needs_input_grad[3]:  # a learned bias, as T5's
            return *gradients, mask.new_empty(*query.shape[:-1], key.shape[2])
        return *gradients, None


class FusedNorm(torch.autograd.Function):  # type: ignore[misc]
    """Keeps its input and one float32 for each row."""

    @staticmethod
    def forward(context: Any, rows: Any, weight: Any, in_place: bool) -> Any:
        context.in_place = in_place
        context.save_for_backward(
            rows, weight, rows.new_empty(rows.shape[:-1], dtype=torch.float32)
        )
        return rows.new_empty(rows.shape)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        rows, weight, _ = context.saved_tensors
        of_weight = torch.empty_like(weight) if context.needs_input_grad[1] else None
        return (
            gradient.contiguous() if context.in_place else torch.empty_like(rows),
            of_weight,
            None,
        )


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if torch.is_autocast_enabled("cpu"):
        input = _as(input, torch.float32)
    return FusedNorm.apply(input, weight, False)


def _dropout(input: Any, p: float = 0.5, *flags: bool, **named: bool) -> Any:
    """CUDA's keeps a mask of bytes, where the CPU's keeps scaled noise."""
    training, inplace = (*flags, None, None)[:2]
    training = named.get("training", named.get("train", training is None or training))
    if named.get("inplace", inplace) or not training or p in (0, 1):
        return functional.dropout(input, p, training, bool(named.get("inplace", inplace)))
    return torch.native_dropout(input, p, True)[0]


def _as(value: Any, dtype: torch.dtype) -> Any:
    castable = torch.is_tensor(value) and value.dtype in (torch.bfloat16, torch.float32)
    return value.to(dtype) if castable else value
