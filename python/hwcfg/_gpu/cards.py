"""The known cards as the planner sees them, found by a typed name or from a detected GPU."""

from functools import cache

from hwcfg._base import no_fork
from hwcfg._base.keyword_error import KeywordError
from hwcfg._gpu.card_table import PRODUCTS, Product
from hwcfg._gpu.rates import product_of, share_of
from hwcfg._gpu.records import Gpu

_MIB = 1 << 20
# A card with no total in the table is given this share of its advertised size. Every card whose
# total is known has more: the least is the T4, with 91%.
_SAFE_SHARE = 0.9

_LONGEST_NAME = 100
# These words of a product's full name do not distinguish any two cards in the table.
_BRANDS = ("nvidia", "geforce", "tesla", "amd", "instinct", "radeon", "rtx", "rx")
_DETAILS = ("generation", "blackwell", "workstation", "edition", "hbm3e", "hbm3")
_SOCKET_WORDS = ("pcie", "sxm", "sxm2", "sxm4", "sxm5", "sxm6")


class Card(Product):
    """A row of the table that can stand in for a GPU that is not in this machine."""

    __slots__ = ()

    @property
    def total_mib(self) -> int:
        return self.seen[0] if self.seen else int(_SAFE_SHARE * (self.advertised_gb << 10))

    @property
    def total_is_guessed(self) -> bool:
        return self.seen is None

    @property
    def pcie_bandwidth(self) -> float | None:
        """None for a GPU that is joined to its CPU by another kind of link."""
        return self.board.pcie_bandwidth

    @property
    def nvlink_bandwidth(self) -> float | None:
        """None unless NVLink joins all the GPUs of a node."""
        return self.board.nvlink_bandwidth

    @property
    def nvlink_gpus(self) -> int:
        """How many GPUs one NVLink domain joins."""
        return self.board.nvlink_gpus

    @property
    def node_gpus(self) -> int:
        """The most GPUs that a rented node usually has."""
        return self.board.node_gpus

    def as_gpu(self) -> Gpu:
        formats, is_nvidia = self.formats, self.vendor == "nvidia"
        return Gpu(
            index=0,
            vendor=self.vendor,
            compute_capability=divmod(int(self.arch[3:]), 10) if is_nvidia else None,
            name=self.name,
            total_bytes=self.total_mib * _MIB,
            arch=self.arch,
            bf16="bf16" in formats,
            tf32="tf32" in formats,
            fp8="fp8" in formats,
            unified_memory=self.board.socket == "chip",
            mig=False,
            reported_units=self.compute_units,
        )


_BY_NAME = {product.name: Card(*product) for product in PRODUCTS}
# The cards that a plan can be made for, in order of memory. The rest have none of their own.
CARDS = tuple(
    sorted(
        (card for card in _BY_NAME.values() if card.board.socket != "chip"),
        key=lambda card: card.total_mib,
    )
)


def card_of(gpu: Gpu) -> Card | None:
    """The card that a GPU is, or is a slice or partition of."""
    product = product_of(gpu)
    return _BY_NAME[product.name] if product else None


def best_flops(gpu: Gpu, dtype: str) -> float | None:
    """The best dense matrix product that such a GPU is known to reach, in FLOP/s.

    None if none was published for this card and this type, such as "bfloat16".
    """
    card = product_of(gpu)
    if card is None:
        return None
    best = dict(zip(("float32", "float16", "bfloat16"), card.best_tflops, strict=True))
    return share_of(best.get(dtype), card, gpu)


def _normalized(name: str) -> str:
    text = "".join(filter(str.isalnum, name.lower()))
    for word in (*_BRANDS, *_DETAILS):
        text = text.replace(word, "")
    return text


def _spellings(card: Card) -> list[str]:
    """A card's name without its socket, alone and with its size."""
    size = card.advertised_gb
    product = card.name.removesuffix(f"-{size}GB").removesuffix(" PCIe").removesuffix(" SXM")
    product = _normalized(product)
    return [product, f"{product}{size}gb", f"{product}{size}g", f"{product}{size}"]


@cache
def _by_spelling() -> dict[str, list[Card]]:
    """Each spelling's cards, first the one that a name with no size or socket refers to."""

    def preference(card: Card) -> tuple[bool, bool, int]:
        return card.name.endswith("GB"), " PCIe" in card.name, card.advertised_gb

    found: dict[str, list[Card]] = {}
    for card in sorted(_BY_NAME.values(), key=preference):
        for text in (*_spellings(card), *map(_normalized, card.driver_names)):
            found.setdefault(text, []).append(card)
    return found


def _find(name: str) -> Card | None:
    text, known = _normalized(name), _by_spelling()
    if text in known:
        return known[text][0]
    for word in _SOCKET_WORDS:
        for card in known.get(text.replace(word, ""), ()):
            if word.startswith(card.board.socket):
                return card
    return None


def card_named(name: object) -> Card:
    """Looks a card up by its name, ignoring case, separators and brands."""
    if not isinstance(name, str):
        raise TypeError(f"gpu must be a card's name, such as 'H100', not {type(name).__name__}")
    name = name[:_LONGEST_NAME]
    card = _BY_NAME.get(name) or _find(name)
    if card is None:
        raise _unknown_card(name)
    if card.board.socket == "chip":
        raise KeywordError(
            "{gpu} {name!r} shares its memory with the host, so give {gpu_memory_gib} instead",
            name=name,
        )
    return card


def _unknown_card(name: str) -> KeywordError:
    with no_fork:
        import difflib

    text, known = _normalized(name), _by_spelling()
    close = difflib.get_close_matches(text, known, n=len(known), cutoff=0.5)
    close.sort(key=lambda spelling: spelling[:4] != text[:4])  # the same product's sizes first
    nearest = list(dict.fromkeys(card.name for spelling in close for card in known[spelling]))[:4]
    return KeywordError(
        "{gpu} {name!r} is not a known card; {which} are {names}. "
        "For any other, give {gpu_memory_gib}",
        name=name,
        which="the nearest" if nearest else "the known cards",
        names=", ".join(nearest or (card.name for card in CARDS)),
    )
