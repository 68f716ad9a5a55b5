"""Recognises a GPU as a known card, or as a share of one, and gives its rates."""

from hwcfg._gpu.card_table import PRODUCTS, Product

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hwcfg._gpu.records import Gpu

_TERA, _GIGA = 1e12, 1e9
_PARTITIONED_ARCHS = ("gfx942", "gfx950")
_MIG_MEMORY_PARTS = 8

_DTYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "tfloat32": "tf32",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8",
}
# The MI300 series has 8-bit floats of its own, and the other cards have the standard ones.
_FNUZ_FLOAT8 = ("float8", "float8_e4m3fnuz", "float8_e5m2fnuz")
_STANDARD_FLOAT8 = ("float8", "float8_e4m3fn", "float8_e5m2")
_RATED_DTYPES = ("float32", "tf32", "float16", "bfloat16", *_FNUZ_FLOAT8, *_STANDARD_FLOAT8)
_UNRATED_DTYPES = (
    *("float64", "double", "float8_e8m0fnu", "float4_e2m1fn_x2", "bool", "short", "int", "long"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("complex32", "complex64", "complex128"),
)


def product_of(gpu: "Gpu") -> Product | None:
    """The card that a GPU is, or is a slice or partition of: by its PCI id, else its whole name."""
    name = (gpu.name or "").partition(" MIG ")[0]
    if _is_virtual(name):
        return None
    cards = [c for c in PRODUCTS if gpu.device_id in c.device_ids and _agrees(c, gpu)] or [
        c for c in PRODUCTS if (name == c.name or name in c.driver_names) and _agrees(c, gpu)
    ]
    if len(cards) > 1:  # Some products are sold in two sizes, under one name or id.
        gib = (gpu.total_bytes or 0) / (1 << 30)
        cards = [card for card in cards if 0.85 < gib / card.advertised_gb <= 1]
    return cards[0] if len(cards) == 1 else None


def _is_virtual(name: str) -> bool:
    """Whether this is a vGPU, such as "NVIDIA A10-4Q", which has its card's id but not its time."""
    profile = name.rpartition("-")[2]
    return name.startswith("GRID ") or (profile[:-1].isdecimal() and profile[-1] in "ABCQ")


def _agrees(card: Product, gpu: "Gpu") -> bool:
    """Whether the GPU has this card's vendor and architecture and, if it is AMD's, its units.

    AMD sells products with different numbers of units under one id.
    """
    if gpu.vendor != card.vendor or gpu.arch not in (None, card.arch):
        return False
    units = gpu.reported_units
    if not units or card.vendor == "nvidia":
        return True
    if card.arch in _PARTITIONED_ARCHS:
        return card.compute_units % units == 0
    return units == card.compute_units


def _is_part(card: Product, gpu: "Gpu") -> bool:
    return gpu.mig or card.arch in _PARTITIONED_ARCHS


def _compute_share(card: Product, gpu: "Gpu") -> float | None:
    if not _is_part(card, gpu):
        return 1
    if gpu.reported_units:
        return min(gpu.reported_units / card.compute_units, 1)
    # Without a count, a partition's share is unknown. A MIG profile gives the nominal share:
    # 3 slices for "3g.40gb", and 1 for "1c.3g.40gb".
    slices = (gpu.name or "").partition(" MIG ")[2].partition(".")[0][:-1]
    return min(int(slices) / card.mig_slices, 1) if slices.isdecimal() and int(slices) else None


def _memory_share(card: Product, gpu: "Gpu") -> float | None:
    if not gpu.mig:
        return _compute_share(card, gpu)
    # MIG hands out the memory's channels in eighths, together with its capacity.
    whole = card.seen[0] << 20 if card.seen else card.advertised_gb << 30
    parts = round(_MIG_MEMORY_PARTS * (gpu.total_bytes or 0) / whole)
    return min(parts / _MIG_MEMORY_PARTS, 1) or None


def compute_units(gpu: "Gpu") -> int | None:
    """Implements Gpu.compute_units."""
    card = product_of(gpu)
    return card.compute_units if card and not _is_part(card, gpu) else gpu.reported_units


def memory_bandwidth(gpu: "Gpu") -> float | None:
    """Implements Gpu.memory_bandwidth."""
    card = product_of(gpu)
    share = _memory_share(card, gpu) if card else None
    return card.memory_gb_per_second * _GIGA * share if card and share else None


def peak_flops(gpu: "Gpu", dtype: object) -> float | None:
    """Implements Gpu.peak_flops."""
    name, card = _dtype_name(dtype), product_of(gpu)
    return share_of(_peak_tflops(card, name), card, gpu) if card else None


def share_of(tflops: float | None, card: Product, gpu: "Gpu") -> float | None:
    """Converts a whole card's TFLOP/s to the FLOP/s of this GPU, which may be a part of it."""
    share = _compute_share(card, gpu)
    return tflops * _TERA * share if tflops and share else None


def _peak_tflops(card: Product, dtype: str) -> float | None:
    """On every known card, tf32 runs at half the 16-bit rate, and 8-bit floats at twice it."""
    if dtype == "float32":
        return card.float32_tflops
    if dtype == "float16" or (dtype == "bfloat16" and "bf16" in card.formats):
        return card.half_tflops
    if dtype == "tf32" and "tf32" in card.formats:
        return card.half_tflops / 2
    float8 = _FNUZ_FLOAT8 if card.arch == "gfx942" else _STANDARD_FLOAT8
    return card.half_tflops * 2 if dtype in float8 and "fp8" in card.formats else None


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    is_torchs = (type(dtype).__module__, type(dtype).__name__) == ("torch", "dtype")
    if is_torchs or name in _RATED_DTYPES or name in _UNRATED_DTYPES:
        return name
    raise ValueError(
        "dtype must be a torch.dtype or a name such as float32, tf32, float16, bfloat16 or "
        f"float8_e4m3fn, not {dtype!r:.60}"
    )
