"""Reads the memory limits of NVIDIA's Multi-Process Service (MPS), which NVML does not report.

MPS lets several processes share a card, and enforces a memory limit on each. The limit comes from
the process's environment, as on GKE, or from the control daemon, as under NVIDIA's device plugin
for Kubernetes. If both set a limit, the lower one applies. torch's `total_memory` ignores both.
"""

import functools
import re
import subprocess

from hwcfg import _core
from hwcfg._base.child import run_command
from hwcfg._gpu.records import Gpu

# NVIDIA's manual uses the units "M" and "G", also spelled "MB" and "GB". They are powers of two.
_SIZE = re.compile(r"(\d{1,19}) ?([KMGT]?)(?:I?B)?", re.IGNORECASE | re.ASCII)


def _parse_size(text: str) -> int | None:
    """The bytes in a size such as "512MB". None for other text and for 0, which means no limit."""
    size = _SIZE.fullmatch(text.strip())
    if not size:
        return None
    return int(size[1]) * 1024 ** " KMGT".index(size[2].upper() or " ") or None


def _limits_from_variable(setting: str, gpu: Gpu) -> list[int | None]:
    """The limits that CUDA_MPS_PINNED_DEVICE_MEM_LIMIT sets for this GPU.

    `setting` is the variable's value, such as "0=1G,GPU-7ce23cd8=512MB". A UUID may be abbreviated.
    """
    limits = []
    for item in setting.strip("'\" ").split(","):
        device, _, size = (part.strip() for part in item.partition("="))
        by_uuid = device.startswith(("GPU-", "MIG-")) and (gpu.uuid or "").startswith(device)
        if by_uuid or device == str(gpu.index):
            limits.append(_parse_size(size))
    return limits


@functools.cache
def _ask_daemon(pipe: str, device: str) -> str | None:
    """Asks the MPS daemon for a device's default limit. Returns None if that fails or times out.

    `pipe` is only part of the cache key, to distinguish daemons. The reply is cached for the life
    of the process, because a client keeps the limit that applied when it started.
    """
    query = f"get_default_device_pinned_mem_limit {device}\n".encode()
    try:
        done = run_command(["nvidia-cuda-mps-control"], input=query, timeout=_core.gpu_timeout())
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace")


def daemon_answers(pipe: str, gpu: Gpu) -> bool:
    return _ask_daemon(pipe, gpu.uuid or str(gpu.index)) is not None


def _daemon_limit(pipe: str, gpu: Gpu) -> int | None:
    """The daemon's default limit for the GPU, which may have been set by UUID or by index."""
    if not daemon_answers(pipe, gpu):
        return None
    replies = (_ask_daemon(pipe, device) for device in (gpu.uuid, str(gpu.index)) if device)
    return next(filter(None, (_parse_size(reply or "") for reply in replies)), None)


def with_memory_limit(gpu: Gpu, setting: str, pipe: str | None) -> Gpu:
    """The GPU with its MPS limit applied. `pipe` is the daemon's control pipe, if it exists."""
    limits = [*_limits_from_variable(setting, gpu), _daemon_limit(pipe, gpu) if pipe else None]
    limit = min(filter(None, limits), default=None)
    if limit is None or (gpu.total_bytes and limit >= gpu.total_bytes):
        return gpu
    free = None if gpu.free_bytes is None else min(gpu.free_bytes, limit)
    return gpu._replace(limit_bytes=limit, free_bytes=free)
