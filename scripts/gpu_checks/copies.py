"""Times GPU copies against torch, loads against other libraries, and a cache hit."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench import _loaders, _model_loads, cache
from bench.harness import Row, alternate, at_least
from gpu_checks._runner import Checks, require
from gpu_checks._transfers import download, large_array, rate, upload, weights
from hwcfg.device import cuda_available
from support.disk import evict

ROUNDS = 5


def _row(measure: str, ours: float, peer_name: str, peer: float, target: float) -> Row:
    return at_least(
        measure, f"{ours:.1f} GB/s", f"{peer_name} {peer:.1f} GB/s", ours / peer, target
    )


def checkpoint_rows(shapes: list[tuple[int, ...]] = _loaders.TWO_GB) -> Iterator[Row]:
    """Runs the comparison of bench/checkpoints.py to a GPU. No GPU has run it to set a target."""
    require("torch", "safetensors")
    peers = _loaders.installed_peers()
    with _loaders.checkpoint(shapes) as path:
        for state, prepare in (("warm", _loaders.warm), ("cold", evict)):
            loaders = (_loaders.ours, *peers.values())
            contenders = (partial(_loaders.rate, load, path, "cuda:0", prepare) for load in loaders)
            ours, *others = alternate(*contenders, rounds=3)
            measure = f"Load a checkpoint to the GPU, page cache {state}"
            for name, peer in zip(peers, others, strict=True):
                yield Row(
                    measure,
                    f"{ours:.2f} GB/s",
                    f"{name} {peer:.2f} GB/s",
                    f"{ours / peer:.2f}x",
                    "",
                    None,
                )


def model_rows(
    fields: dict[str, Any] = _model_loads.LLAMA, device: str = "cuda:0"
) -> Iterator[Row]:
    """Loads a model onto the GPU with load_model, and compares it with from_pretrained's."""
    require("torch", "transformers", "accelerate")
    import torch

    with _model_loads.saved_model(fields) as folder:
        models, seconds = [], []
        torch.ones(1, device=device)  # so that neither load is timed with CUDA's start
        for load in _model_loads.LOADERS.values():
            _model_loads.import_everything(load, folder, device, "auto")
            evict(f"{folder}/model.safetensors")
            start = time.perf_counter()
            models.append(load(folder, device, dtype="auto"))
            seconds.append(time.perf_counter() - start)
    ours, tokens = models[0], torch.arange(8, device=device)[None]
    placed = {t.device for t in (*ours.parameters(), *ours.buffers())} == {torch.device(device)}
    with torch.no_grad():
        same = placed and torch.equal(*(model(tokens).logits for model in models))
    result, target = "the same" if same else "different", "the same logits, on the GPU"
    yield Row("load_model to the GPU", "", "from_pretrained", result, target, same)
    times = f"{seconds[0]:.2f} s", f"from_pretrained {seconds[1]:.2f} s"
    yield Row("Its time, page cache cold", *times, f"{seconds[1] / seconds[0]:.2f}x", "", None)


def _torch_upload(array: Any) -> Any:
    import torch

    return torch.from_numpy(array).to("cuda")


def large_upload() -> Iterator[Row]:
    require("torch")
    import torch

    one = [large_array()]
    on_gpu, pinned = _torch_upload(one[0]), torch.from_numpy(one[0]).pin_memory()
    ours, pageable, ceiling = alternate(
        partial(rate, upload, one, one),
        partial(rate, _torch_upload, one, one),
        partial(rate, on_gpu.copy_, [pinned], one),
        rounds=ROUNDS,
    )
    yield _row("Upload 1 GiB", ours, "torch", pageable, 2)
    yield _row("Upload 1 GiB", ours, "pinned cudaMemcpy", ceiling, 0.85)


def large_download() -> Iterator[Row]:
    require("torch")
    one = [large_array()]
    ours, peer = alternate(
        partial(rate, download, [upload(one[0])], one),
        partial(rate, lambda tensor: tensor.cpu(), [_torch_upload(one[0])], one),
        rounds=ROUNDS,
    )
    yield _row("Download 1 GiB", ours, "torch", peer, 2)


def many_uploads() -> Iterator[Row]:
    require("torch")
    many = weights()
    ours, peer = alternate(
        partial(rate, upload, many, many), partial(rate, _torch_upload, many, many), rounds=3
    )
    yield _row("Upload 1,000 weights of 4 kB to 64 MB", ours, "torch", peer, 2)


def cache_hit() -> Iterator[Row]:
    if not cuda_available():  # the benchmark would fall back to a simulated GPU
        raise RuntimeError("hwcfg cannot use CUDA here")
    yield from cache.rows()


def checks() -> Checks:
    rows = (large_upload, large_download, many_uploads, cache_hit)
    return {row.__name__: row for row in rows} | {
        "checkpoint": checkpoint_rows,
        "model": model_rows,
    }
