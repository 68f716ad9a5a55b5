"""Patches this process to see other hardware, for cases that have no simulated library."""

import os
import sys
import types

from hwcfg import _core
from support import sim
from support.roots import write_files

_NO_NVML = {"fault": "no-library", "gpus": [], "driver_version": None, "cuda_version": None}


def no_nvidia(monkeypatch, *vendors):
    """Hides NVIDIA's driver and all PCI devices, and reports only the drivers of `vendors`."""
    monkeypatch.setattr(_core, "gpu_vendors", lambda: list(vendors))
    monkeypatch.setattr(_core, "nvml_gpus", lambda library: _NO_NVML)
    monkeypatch.setattr(_core, "pci_devices", lambda root, vendor: [])


def torch_build(monkeypatch, folder, **build):
    sim.torch_build(folder, **build)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(folder)


def amd(monkeypatch, folder, files, archs=None):
    """Makes detection read `files` instead of /sys, and installs a fake ROCm build of torch."""
    root = os.fsencode(write_files(folder, files))
    decode, state = _core.amd_gpus, _core.gpu_state
    no_nvidia(monkeypatch, "amd")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(_core, "amd_gpus", lambda _: decode(root))
    monkeypatch.setattr(_core, "gpu_state", lambda _, *which: state(root, *which))
    for name in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name in ("HSA_OVERRIDE_GFX_VERSION", "FLASH_ATTENTION_TRITON_AMD_ENABLE"):
        monkeypatch.delenv(name, raising=False)
    torch_build(monkeypatch, folder, cuda=None, hip="6.4.1", archs=archs)


def mac(monkeypatch, machine, darwin):
    no_nvidia(monkeypatch, "apple")
    names = types.SimpleNamespace(sysname="Darwin", machine=machine, release=darwin)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(os, "uname", lambda: names, raising=False)
