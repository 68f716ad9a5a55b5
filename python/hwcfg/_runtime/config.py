"""Training settings from the hardware. The policy is fixed, as resumed runs depend on it."""

import os

from hwcfg import _core
from hwcfg._base.arguments import finite_number, whole_number
from hwcfg._runtime.device_survey import detect_for_device, warn_of_cpu_fallback
from hwcfg._runtime.lazy_dataclass import dataclass, fields_for_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    import torch

_GB = 10**9
_TOKENS_PER_STEP = 2_000_000
_MAX_CPU_ACCUMULATION = 8
_SMALL_MODEL_B = 1.0
# Each pair is (minimum vram_gb, value), largest GPU first.
_MICRO_BATCHES = ((80, 8), (40, 4), (24, 2))
_SINGLE_GPU_ZERO = ((40, 0), (24, 1), (16, 2))
_SETTINGS = (
    *("device", "dtype_name", "n_gpus", "vram_gb", "ram_gb", "strategy", "micro_batch"),
    *("grad_accum", "use_amp", "use_flash_attn", "use_qlora"),
)


def _detect_device() -> tuple[str, int, float, bool]:
    """Returns the device, n_gpus, vram_gb, and whether GPU 0 has native bfloat16."""
    survey = detect_for_device(look_for_cards=False)
    if survey is None or survey.default_device == "cpu":
        warn_of_cpu_fallback(survey, 0)
        return "cpu", 0, 0.0, False
    first = survey.gpus[0]
    if survey.default_device != "cuda":
        return survey.default_device, 0, 0.0, bool(first.bf16)
    return "cuda", len(survey.gpus), (first.total_bytes or 0) / _GB, bool(first.bf16)


def _by_vram(steps: tuple[tuple[int, int], ...], vram_gb: float, otherwise: int) -> int:
    return next((value for minimum, value in steps if vram_gb >= minimum), otherwise)


def _world_size() -> int:
    """Reads WORLD_SIZE. A process without it skips importing launcher.py, to start faster."""
    if "WORLD_SIZE" not in os.environ:
        return 1
    with _core.no_fork:
        from hwcfg._machine.launcher import world_size_variable

    return world_size_variable()


def _strategy(size_b: float, device: str, n_gpus: int, vram_gb: float) -> "dict[str, Any]":
    nodes = _world_size() // max(n_gpus, 1)
    backend, tp, zero = None, 1, 0
    if device != "cuda":
        mode = "cpu" if device == "cpu" else "mps-single"
    elif nodes > 1 or n_gpus > 1:
        backend = "nccl"
        mode, tp, zero = ("ddp", 1, 1) if size_b <= _SMALL_MODEL_B else ("fsdp", 2, 2)
        if nodes > 1:
            zero += 1
    else:
        mode, zero = "single", _by_vram(_SINGLE_GPU_ZERO, vram_gb, otherwise=3)
    return {"mode": mode, "backend": backend, "tp": tp, "pp": 1, "zero": zero}


def get_training_strategy(model_size_b: float) -> "dict[str, Any]":
    """How to spread a model over this job's GPUs, by a fixed rule that ignores whether it fits.

    Args:
        model_size_b: The model's parameters, in billions.

    Returns:
        `mode` ("cpu", "mps-single", "single", "ddp" or "fsdp"), `backend` ("nccl" or None), the
        tensor and pipeline parallel sizes `tp` and `pp`, and the ZeRO stage `zero`.

    Raises:
        TypeError: `model_size_b` is not a number.
        ValueError: It is negative or not finite, or WORLD_SIZE or HWCFG_GPU_TIMEOUT is malformed.

    Example:
        >>> import hwcfg
        >>> hwcfg.get_training_strategy(7)
        {'mode': 'fsdp', 'backend': 'nccl', 'tp': 2, 'pp': 1, 'zero': 2}
    """
    size_b = finite_number("model_size_b", model_size_b, allow_zero=True)
    return _strategy(size_b, *_detect_device()[:3])


@dataclass()
class HardwareConfig:
    """Device, precision, batch and strategy for this machine. Every attribute may be assigned.

    The batch counts one node's GPUs and ignores the model's size; hwcfg.plan() accounts for both.
    This is a dataclass whose fields are its two arguments. Where it falls back to the CPU although
    torch was installed for an accelerator of this machine, a RuntimeWarning says why.

    Args:
        model_size_b: The model's parameters, in billions.
        context_length: The tokens in one sequence.

    Attributes:
        device: "cuda" or "mps" if the installed torch can use GPU 0, else "cpu".
        dtype_name: "bfloat16" where GPU 0 has it natively, else "float16"; "float32" on the CPU.
        n_gpus: The visible GPUs; 0 unless `device` is "cuda".
        vram_gb: GPU 0's memory in GB; 0.0 unless `device` is "cuda".
        ram_gb: The RAM that this process may use in GB, or None if that is unknown.
        strategy: What `get_training_strategy(model_size_b)` returns.
        micro_batch: Sequences in one forward pass: 8, 4 or 2 from 80, 40 or 24 GB upward, else 1.
        grad_accum: Micro-batches in a step of about two million tokens; at most 8 on the CPU.
        use_amp: Whether to use autocast; True on any GPU.
        use_flash_attn: Whether GPU 0 is new enough for FlashAttention, installed or not.
        use_qlora: False.

    Raises:
        TypeError: An argument is not a number, or `context_length` is not whole.
        ValueError: An argument is negative, or WORLD_SIZE or HWCFG_GPU_TIMEOUT is malformed.

    Example:
        >>> import hwcfg
        >>> config = hwcfg.HardwareConfig(model_size_b=1.0, context_length=4096)
        >>> config.device, config.dtype_name, config.micro_batch, config.grad_accum
        ('cuda', 'bfloat16', 8, 30)
    """

    __module__ = "hwcfg"

    model_size_b: float
    context_length: int

    def __init__(self, model_size_b: float, context_length: int) -> None:
        self.model_size_b = model_size_b
        self.context_length = context_length
        self.__post_init__()

    def __post_init__(self) -> None:
        size_b = finite_number("model_size_b", self.model_size_b, allow_zero=True)
        length: object = self.context_length
        if isinstance(length, float) and length.is_integer():  # as in 8e3
            length = int(length)
        self.context_length = whole_number("context_length", length, minimum=0)

        self.device, self.n_gpus, self.vram_gb, bf16 = _detect_device()
        on_cpu = self.device == "cpu"
        self.dtype_name = "float32" if on_cpu else "bfloat16" if bf16 else "float16"
        ram_bytes = _core.memory(None).usable_bytes
        self.ram_gb = None if ram_bytes is None else ram_bytes / _GB
        self.strategy = _strategy(size_b, self.device, self.n_gpus, self.vram_gb)
        self.micro_batch = _by_vram(_MICRO_BATCHES, self.vram_gb, otherwise=1)
        self.grad_accum = max(_TOKENS_PER_STEP // (self._tokens_per_pass() or 1), 1)
        if on_cpu:
            self.grad_accum = min(self.grad_accum, _MAX_CPU_ACCUMULATION)
        self.use_amp = not on_cpu
        self.use_flash_attn = self.device == "cuda" and bf16
        self.use_qlora = False

    def _tokens_per_pass(self) -> int:
        return int(self.micro_batch) * int(self.context_length) * max(int(self.n_gpus), 1)

    @property
    def dtype(self) -> "torch.dtype":
        """The torch.dtype called `dtype_name`. Reading this imports torch."""
        try:
            import torch
        except ImportError as error:
            raise ImportError(
                f"HardwareConfig.dtype needs torch, which cannot be imported ({error}); "
                f"dtype_name gives the same as text: {self.dtype_name!r}",
                name="torch",
            ) from error
        return getattr(torch, self.dtype_name)

    @dtype.setter
    def dtype(self, value: "torch.dtype") -> None:
        if not str(value).startswith("torch."):
            raise TypeError(f"dtype must be a torch.dtype, not {value!r}; text goes in dtype_name")
        self.dtype_name = str(value).removeprefix("torch.")

    def summary(self) -> "dict[str, Any]":
        """The main settings as they are now, rounded and ready for JSON.

        Returns:
            `device`, `dtype`, `n_gpus`, `vram_gb`, `ram_gb`, `strategy`, `micro_batch`,
            `grad_accum`, `effective_batch_tokens` (per step and node) and `use_flash_attn`.
        """
        return {
            "device": str(self.device),
            "dtype": f"torch.{self.dtype_name}",
            "n_gpus": int(self.n_gpus),
            "vram_gb": round(float(self.vram_gb), 2),
            "ram_gb": None if self.ram_gb is None else round(float(self.ram_gb), 2),
            "strategy": self.strategy.copy() if isinstance(self.strategy, dict) else self.strategy,
            "micro_batch": int(self.micro_batch),
            "grad_accum": int(self.grad_accum),
            "effective_batch_tokens": self._tokens_per_pass() * int(self.grad_accum),
            "use_flash_attn": bool(self.use_flash_attn),
        }

    def to_dict(self) -> "dict[str, Any]":
        """Both arguments and every setting by name, unrounded."""
        return fields_for_json(self, *_SETTINGS)
