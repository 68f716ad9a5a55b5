"""The Gpu and Problem records, and their conversions to and from stored JSON."""

from hwcfg._core import Record, no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

# The ids of the problems which mean that this process was given no GPU, and not that one is broken.
WITHHELD = ("mask-hides-all", "gpu-forbidden", "gpu-not-offered", "device-files-absent")
# These fields identify an individual card, so reports and captures omit them.
_IDENTIFIERS = ("uuid",)


class Gpu(Record):
    """A GPU, an AMD partition or a MIG slice. A fact that is unknown is None.

    Attributes:
        index: The N of torch's `cuda:N` in this process, with masks and CUDA's order applied.
        vendor: "nvidia", "amd" or "apple".
        name: The product's name.
        uuid: Its UUID as CUDA_VISIBLE_DEVICES accepts it, with the prefix "GPU-" or "MIG-".
        pci_bus_id: Its PCI address as Linux spells it, such as "0000:19:00.0".
        numa_node: The NUMA node that it is attached to.
        total_bytes: Its memory as torch's `total_memory` gives it, below nvidia-smi's total.
        free_bytes: The part of that which no process has allocated, and at most `limit_bytes`.
        limit_bytes: The most that NVIDIA's Multi-Process Service lets one process allocate, or
            None where it sets no limit below the total.
        compute_capability: (9, 0) for an H100, and (9, 4) for an MI300.
        arch: The compiler's name for its architecture: "sm_90" or "gfx942".
        bf16: Whether it computes in bfloat16 natively, and not by emulation.
        tf32: Whether it supports TensorFloat-32 natively.
        fp8: Whether it supports 8-bit floats natively.
        unified_memory: Whether it shares the host's RAM.
        mig: Whether it is a MIG slice.
        device_id: Its card's PCI device id, such as 0x2330.
        reported_units: Its compute units, if the driver counts them. See `compute_units`.

    Example:
        >>> import hwcfg
        >>> gpu = hwcfg.gpus()[0]
        >>> gpu.name, gpu.compute_capability, gpu.bf16
        ('NVIDIA H100 80GB HBM3', (9, 0), True)
    """

    __module__ = "hwcfg"

    index: int
    vendor: str
    name: str | None = None
    uuid: str | None = None
    pci_bus_id: str | None = None
    numa_node: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    limit_bytes: int | None = None
    compute_capability: tuple[int, int] | None = None
    arch: str | None = None
    bf16: bool | None = None
    tf32: bool | None = None
    fp8: bool | None = None
    unified_memory: bool | None = None
    mig: bool = False
    device_id: int | None = None
    reported_units: int | None = None

    # The table of cards is imported on first use, so that listing the GPUs does not pay for it.
    @property
    def compute_units(self) -> int | None:
        """Its streaming multiprocessors (NVIDIA) or compute units (AMD); a slice has only its own.

        Example:
            >>> import hwcfg
            >>> hwcfg.gpus()[0].compute_units
            132
        """
        with no_fork:
            from hwcfg._gpu import rates
        return rates.compute_units(self)

    @property
    def memory_bandwidth(self) -> float | None:
        """Its memory's rated bandwidth in bytes a second, or None if the card is not a known one.

        A MIG slice or an AMD partition has its share of the card's.

        Example:
            >>> import hwcfg
            >>> hwcfg.gpus()[0].memory_bandwidth / 1e12
            3.35
        """
        with no_fork:
            from hwcfg._gpu import rates
        return rates.memory_bandwidth(self)

    def peak_flops(self, dtype: object) -> float | None:
        """Its rated speed in dense matrix products, which is the denominator of MFU.

        A MIG slice or an AMD partition has its share of the card's.

        Args:
            dtype: A `torch.dtype` or its name, such as "bfloat16". "float32" is full precision,
                and "tf32" is float32 with TensorFloat-32 allowed. Narrower types are summed in
                float32, as torch sums them, which halves a GeForce card's advertised rate.

        Returns:
            FLOP/s. None if the card is not a known one, if it does not run the type natively, or
            if the type is not a float of 8, 16 or 32 bits.

        Raises:
            ValueError: `dtype` is not a type or the name of one.

        Example:
            >>> import hwcfg
            >>> hwcfg.gpus()[0].peak_flops("bfloat16") / 1e12
            989.0
        """
        with no_fork:
            from hwcfg._gpu import rates
        return rates.peak_flops(self, dtype)


class Problem(Record):
    """A reason that GPUs are hidden or unusable. `str()` gives it as one sentence.

    Attributes:
        id: A stable name for its kind, such as "gpu-lost".
        message: What is wrong, with no full stop.
        remedy: What to do, starting in lower case and with no full stop.
        gpu: The `index` of the visible GPU concerned, if it is one.
        card: The card concerned as the vendor's own tool numbers it, if it is hidden.
    """

    id: str
    message: str
    remedy: str
    gpu: int | None = None
    card: int | None = None

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}."


def format_problems(problems: "Iterable[Problem]") -> tuple[str, ...]:
    """Returns one sentence per problem. Identical GPUs with the same problem share a sentence."""
    return tuple(dict.fromkeys(map(str, problems)))


def make_gpus(vendor: str, entries: "list[dict[str, Any]]") -> tuple[Gpu, ...]:
    """Converts a driver's entries to Gpu records, indexed in the given order."""
    gpus = []
    for index, entry in enumerate(entries):
        facts: dict[str, Any] = {name: entry.get(name) for name in Gpu._fields}
        facts.update(index=index, vendor=vendor)
        gpus.append(Gpu(**facts))
    return tuple(gpus)


def shareable(gpu: Gpu) -> "dict[str, Any]":
    """Returns the fields that are safe to publish, ready for JSON."""
    return {name: value for name, value in gpu.to_dict().items() if name not in _IDENTIFIERS}


def from_shareable(stored: "dict[str, Any]") -> "dict[str, Any]":
    """Validates stored output of shareable() and returns it as an entry. Raises ValueError."""
    entry = {}
    for name, annotation in Gpu.__annotations__.items():
        value = stored.get(name)
        if value is None or name in ("index", "vendor", *_IDENTIFIERS):
            continue
        entry[name] = tuple(value) if isinstance(value, list) else value
        if not _is_of_type(entry[name], annotation):
            raise ValueError(f'a GPU\'s "{name}" is malformed: {value!r:.40}')
    return entry


def _is_of_type(value: object, annotation: "Any") -> bool:
    if getattr(annotation, "__origin__", None) is tuple:
        parts = annotation.__args__
        right_length = isinstance(value, tuple) and len(value) == len(parts)
        return right_length and all(map(_is_of_type, value, parts))  # type: ignore[call-overload]
    if hasattr(annotation, "__args__"):
        return any(_is_of_type(value, option) for option in annotation.__args__)
    return type(value) is annotation and (not isinstance(value, int) or 0 <= value < 2**63)
