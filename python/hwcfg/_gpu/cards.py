"""The table of known GPUs, for planning on cards that are not in this machine."""

from typing import NamedTuple

from hwcfg._base import no_fork
from hwcfg._base.keyword_error import KeywordError
from hwcfg._gpu.records import Gpu

_MIB = 1 << 20
_LONGEST_NAME = 100


class Card(NamedTuple):
    name: str
    advertised_gb: int
    total_mib: int
    arch: str
    formats: tuple[str, ...]  # which of bf16, tf32 and fp8 it runs natively
    source: str  # where total_mib comes from

    def as_gpu(self) -> Gpu:
        number = self.arch.removeprefix("sm_")
        is_nvidia = number.isdecimal()
        return Gpu(
            index=0,
            vendor="nvidia" if is_nvidia else "amd" if self.arch else "",
            compute_capability=divmod(int(number), 10) if is_nvidia else None,
            name=self.name,
            total_bytes=self.total_mib * _MIB,
            arch=self.arch,
            bf16="bf16" in self.formats,
            tf32="tf32" in self.formats,
            fp8="fp8" in self.formats,
            unified_memory=False,
            mig=False,
        )


# Read in December 2026. A total is torch's total_memory, which is less than nvidia-smi's. It moves
# by up to 2% with the driver, and by 6% with ECC on GDDR cards. These are the least that were seen.
# The formats follow from the architecture: NVIDIA's from what ptxas 13.0 accepts for it, and AMD's
# from docs/reference/precision-support.rst in ROCm/ROCm.
_PROPERTIES = "torch.cuda.get_device_properties(), as printed in public repositories"
_OUT_OF_MEMORY = "torch's out-of-memory message, as quoted in public repositories"
_GPUD = "nvidia-smi's total less reserved, in the test data of leptonai/gpud"
_TELEGRAF = "nvidia-smi's total less reserved, in the test data of influxdata/telegraf"
_EXPORTER = "nvidia-smi's total less reserved, in the captures of utkuozdemir/nvidia_gpu_exporter"
_BF16, _AMPERE, _ALL = ("bf16",), ("bf16", "tf32"), ("bf16", "tf32", "fp8")

CARDS = (
    Card("RTX 2080 Ti", 11, 11019, "sm_75", (), _PROPERTIES),
    Card("RTX 3060", 12, 11931, "sm_86", _AMPERE, _PROPERTIES),
    Card("T4", 16, 14912, "sm_75", (), "the measured runs of Anassbzdd/fitcheck"),
    Card("RTX 4080", 16, 16049, "sm_89", _ALL, _PROPERTIES),
    Card("V100-16GB", 16, 16130, "sm_70", (), _PROPERTIES),
    Card("P100", 16, 16280, "sm_60", (), _PROPERTIES),
    Card("A10", 24, 22516, "sm_86", _AMPERE, _GPUD),
    Card("L4", 24, 22563, "sm_89", _ALL, _PROPERTIES),
    Card("A10G", 24, 22587, "sm_86", _AMPERE, _PROPERTIES),
    Card("RTX 4090", 24, 24080, "sm_89", _ALL, _PROPERTIES),
    Card("RTX A5000", 24, 24114, "sm_86", _AMPERE, _PROPERTIES),
    Card("RTX 3090", 24, 24260, "sm_86", _AMPERE, _TELEGRAF),
    Card("RX 7900 XTX", 24, 24560, "gfx1100", _BF16, _PROPERTIES),
    Card("RTX 5090", 32, 32199, "sm_120", _ALL, _PROPERTIES),
    Card("V100-32GB", 32, 32510, "sm_70", (), _PROPERTIES),
    Card("A100-40GB", 40, 40326, "sm_80", _AMPERE, _PROPERTIES),
    Card("A40", 48, 45416, "sm_86", _AMPERE, _PROPERTIES),
    Card("L40S", 48, 45459, "sm_89", _ALL, _EXPORTER),
    Card("RTX 6000 Ada", 48, 45496, "sm_89", _ALL, "torch's message in DINGYANB/MTVCrafter#21"),
    Card("RTX A6000", 48, 48676, "sm_86", _AMPERE, _PROPERTIES),
    Card("MI250X", 64, 65520, "gfx90a", _BF16, _PROPERTIES),  # each of its two dies is a GPU
    Card("H100", 80, 81008, "sm_90", _ALL, _GPUD),
    Card("A100-80GB", 80, 81152, "sm_80", _AMPERE, _PROPERTIES),
    Card("H100 NVL", 94, 95324, "sm_90", _ALL, _OUT_OF_MEMORY),
    Card("RTX PRO 6000", 96, 97247, "sm_120", _ALL, "CUDA's total, in public llama.cpp logs"),
    Card("H20", 96, 97285, "sm_90", _ALL, _PROPERTIES),
    Card("H200", 141, 143155, "sm_90", _ALL, _OUT_OF_MEMORY),
    Card("B200", 180, 182631, "sm_100", _ALL, _PROPERTIES),
    Card("MI300X", 192, 196592, "gfx942", _ALL, "torch's properties in ROCm/ROCm#4203"),
    Card("MI355X", 288, 294891, "gfx950", ("bf16", "fp8"), _OUT_OF_MEMORY),
)

# These words of a product's full name do not distinguish any two cards in the table.
_BRANDS = ("nvidia", "geforce", "tesla", "amd", "instinct", "radeon", "rtx", "rx")
_DETAILS = ("generation", "blackwell", "workstation", "server", "edition", "pcie", "hbm3e", "hbm3")
_SOCKETS = ("sxm", "sxm2", "sxm4", "sxm5")


def _normalized(name: str) -> str:
    text = "".join(filter(str.isalnum, name.lower()))
    for word in (*_BRANDS, *_DETAILS):
        text = text.replace(word, "")
    return text


def _spellings(card: Card) -> list[str]:
    size = card.advertised_gb
    product = _normalized(card.name.removesuffix(f"-{size}GB"))
    return [product, f"{product}{size}gb", f"{product}{size}g", f"{product}{size}"]


# The smallest card is added last, so it is the one that a name without a size refers to.
_BY_SPELLING = {text: card for card in reversed(CARDS) for text in _spellings(card)}


def card_named(name: object) -> Card:
    """Looks a card up by its name, ignoring case, separators and brands."""
    if not isinstance(name, str):
        raise TypeError(f"gpu must be a card's name, such as 'H100', not {type(name).__name__}")
    name = name[:_LONGEST_NAME]
    text = _normalized(name)
    for socket in _SOCKETS:
        if card := _BY_SPELLING.get(text.replace(socket, "")):
            return card

    with no_fork:
        import difflib

    close = difflib.get_close_matches(text, _BY_SPELLING, n=len(_BY_SPELLING), cutoff=0.5)
    close.sort(key=lambda spelling: spelling[:4] != text[:4])  # the same product's sizes first
    nearest = list(dict.fromkeys(_BY_SPELLING[spelling].name for spelling in close))[:4]
    raise KeywordError(
        "{gpu} {name!r} is not a known card; {which} are {names}. "
        "For any other, give {gpu_memory_gib}",
        name=name,
        which="the nearest" if nearest else "the known cards",
        names=", ".join(nearest or (card.name for card in CARDS)),
    )
