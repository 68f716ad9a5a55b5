"""Checks the results of the examples in docs/gpus.md against torch and the kernel."""

import ast
import importlib.util
import os
import sys


def _cards():
    """The name and memory of each GPU, or None if only hwcfg could find that out."""
    if sys.platform == "linux" and not any(
        map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))
    ):
        return []
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(card.name, card.total_memory) for card in cards] or None


def list_them(recipe):
    listed = [line for line in recipe.output.splitlines() if line.startswith("cuda:")]
    if (cards := _cards()) is not None:
        expected = [f"cuda:{n} {name} {size}" for n, (name, size) in enumerate(cards)]
        assert [line.rpartition(" ")[0] for line in listed] == expected


def how_fast_is_a_gpu(recipe):
    if (cards := _cards()) is not None:
        lines = zip(recipe.output.splitlines(), cards, strict=True)
        assert all(line.startswith(name) for line, (name, _) in lines)


def what_torch_was_built_for(recipe):
    if importlib.util.find_spec("torch"):
        import torch

        built_with = torch.__version__, torch.version.cuda, torch.version.hip
        assert (recipe.build.version, recipe.build.cuda, recipe.build.hip) == built_with
    else:
        assert recipe.build is None


def when_a_gpu_is_unusable(recipe):
    if cards := _cards():
        assert recipe.output == f"training on {cards[0][0]}\n"
    elif cards is not None:
        assert recipe.output.startswith("cannot train: ") and "GPU" in recipe.output


def hardwareconfig(recipe):
    import torch

    cfg, summary = recipe.cfg, ast.literal_eval(recipe.output)
    assert (summary["device"] == "cuda") == torch.cuda.is_available()
    assert summary["n_gpus"] == torch.cuda.device_count()
    ones = torch.ones(2, 2, device=cfg.device)
    with torch.autocast(cfg.device, cfg.dtype, enabled=cfg.use_amp):
        assert str((ones @ ones).dtype) == summary["dtype"]


def attention_kernels(recipe):
    package = {"flash_attn3": "flash_attn_interface", "flash_attn2": "flash_attn"}
    assert recipe.kernel == "sdpa" or importlib.util.find_spec(package[recipe.kernel])
    if (cards := _cards()) is not None:
        assert recipe.capabilities.device_name == (cards[0][0] if cards else "CPU")
        assert cards or recipe.kernel == "sdpa"
