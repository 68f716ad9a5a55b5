"""Detects accelerators that the installed packages support but hwcfg does not.

hwcfg only needs to know that one is present, so that it never reports "no GPU" on such a machine.
"""

import sys

from hwcfg import _core
from hwcfg._base import Record
from hwcfg._gpu.records import Problem

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

_DISPLAY_CLASSES = range(0x0300, 0x0400)


class _AcceleratorFamily(Record):
    """How to recognise one manufacturer's accelerators.

    Attributes:
        name: What messages call one of these accelerators.
        pci_vendor: The manufacturer's PCI vendor id, or None if hwcfg cannot find them on the bus.
        pci_devices, pci_classes: The PCI device ids and classes that count as accelerators, for a
            manufacturer that also sells other hardware. If both are empty, all its devices count.
        on_windows: Whether torch also supports them on Windows and under WSL2.
    """

    name: str
    pci_vendor: int | None = None
    pci_devices: "Collection[int]" = ()
    pci_classes: "Collection[int]" = ()
    on_windows: bool = False


# The keys are the backend names from software.gpu_backends(). The PCI ids are from pci.ids (April
# 2023), except for the TPUs' (JAX's hardware_utils.py) and those of Ascend and Cambricon (their
# drivers' scripts).
_FAMILIES = {
    "xpu": _AcceleratorFamily(
        name="Intel GPU", pci_vendor=0x8086, pci_classes=_DISPLAY_CLASSES, on_windows=True
    ),
    "tpu": _AcceleratorFamily(
        name="TPU", pci_vendor=0x1AE0, pci_devices=(0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76)
    ),
    "npu": _AcceleratorFamily(
        name="Ascend NPU",
        pci_vendor=0x19E5,
        pci_devices=(0xD500, 0xD801, 0xD802, 0xD803),
        pci_classes=(0x1200,),
    ),
    "hpu": _AcceleratorFamily(name="Gaudi accelerator", pci_vendor=0x1DA3),
    "neuron": _AcceleratorFamily(
        name="AWS Neuron accelerator", pci_vendor=0x1D0F, pci_devices=range(0x7000, 0x8000)
    ),
    "mlu": _AcceleratorFamily(name="Cambricon MLU", pci_vendor=0xCABC),
    "musa": _AcceleratorFamily(name="Moore Threads GPU", pci_vendor=0x1ED5),
    "sdaa": _AcceleratorFamily(name="Tecorigin accelerator"),
    "supa": _AcceleratorFamily(name="Biren GPU"),
    "directml": _AcceleratorFamily(name="DirectX GPU", on_windows=True),
    # This entry only matters on Windows and WSL2. On native Linux, hwcfg supports AMD's GPUs.
    "hip": _AcceleratorFamily(name="AMD GPU", on_windows=True),
}
_REMEDY = "pick the device with torch itself, as hwcfg can neither choose it nor plan for it"


def _is_on_pci_bus(family: _AcceleratorFamily, root: object) -> bool:
    if family.pci_vendor is None:
        return False
    devices = _core.pci_devices(root, family.pci_vendor) or []
    if not (family.pci_devices or family.pci_classes):
        return bool(devices)
    return any(
        device in family.pci_devices or pci_class in family.pci_classes
        for device, pci_class in devices
    )


def _where_undetectable(family: _AcceleratorFamily) -> str | None:
    """The end of the sentence "hwcfg cannot see one ...", or None if hwcfg can detect them."""
    if not family.on_windows:
        return None if family.pci_vendor else "from this machine's files"
    if sys.platform == "win32":
        return "on Windows"
    return "under WSL2" if _core.has_dxg(None) else None


def found_on_bus(backends: dict[str, str]) -> list[Problem]:
    """A problem for each family that is on the PCI bus and has a package in `backends`.

    `backends` is the result of gpu_backends().
    """
    return [
        Problem(
            id="accelerator-unsupported",
            message=f"This machine has {_with_article(family.name)}, which {backends[backend]} "
            "drives and hwcfg does not support",
            remedy=_REMEDY,
        )
        for backend, family in _FAMILIES.items()
        if backend in backends and _is_on_pci_bus(family, None)
    ]


def possibly_present(backends: dict[str, str]) -> list[Problem]:
    """A problem for each family that has a package in `backends` but that hwcfg cannot detect."""
    return [
        Problem(
            id="accelerator-unsupported",
            message=f"This machine may have {_with_article(family.name)}, as {backends[backend]} "
            f"drives those, but hwcfg cannot see one {where}",
            remedy=_REMEDY,
        )
        for backend, family in _FAMILIES.items()
        if backend in backends and (where := _where_undetectable(family))
    ]


def _with_article(name: str) -> str:
    return f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"


def read_files_for_capture(root: object) -> None:
    """Reads every file that this module may need, so that a capture records them."""
    _core.has_dxg(root)
    for family in _FAMILIES.values():
        _is_on_pci_bus(family, root)
