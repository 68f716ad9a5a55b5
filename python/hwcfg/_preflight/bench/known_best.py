"""Says how fast the matmul of `--bench` is known to run on a GPU like each of this rank's."""

from hwcfg._gpu import cards
from hwcfg._gpu.records import Gpu, from_shareable, make_gpus
from hwcfg._preflight.bench import matmul
from hwcfg._preflight.node.snapshot import Snapshot

# MPS and HAMi give a process this percentage of a card's compute units. 0 means no limit. HAMi's
# variable can end with a GPU's index.
_SHARE_PREFIXES = ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_DEVICE_SM_LIMIT")
# A whole card's total varies by less than this with the driver and with ECC.
_LEAST_OF_WHOLE_MEMORY = 0.9
# The T4's best was measured in short bursts, and its limit of 70 W can halve a sustained rate.
_NOT_SUSTAINED = ("T4",)


def best_tflops(snapshot: Snapshot) -> dict[int, float]:
    """Maps each measured GPU to the best published rate, unless it is unknown or shared."""
    environment = snapshot.surroundings.environment
    shares = (value for name, value in environment.items() if name.startswith(_SHARE_PREFIXES))
    if any(share not in ("", "0", "100") for share in shares):
        return {}
    in_use = [card.index for card in snapshot.first.cards if card.processes]
    rates = {}
    for index in snapshot.gpus.own:
        if matmul.probe_name(index) in snapshot.report.get("probes", {}) and index not in in_use:
            stored = snapshot.report["gpus"][index]
            (gpu,) = make_gpus(stored.get("vendor"), [from_shareable(stored)])
            if flops := _best_flops(gpu):
                rates[index] = flops / 1e12
    return rates


def _best_flops(gpu: Gpu) -> float | None:
    card = cards.card_of(gpu)
    if card is None or card.name in _NOT_SUSTAINED:
        return None
    # The published rates are those of whole cards, with no other user to take their time or power.
    has_all_memory = (gpu.total_bytes or 0) >= _LEAST_OF_WHOLE_MEMORY * (card.total_mib << 20)
    has_all_units = not gpu.mig and gpu.compute_units == card.compute_units
    if gpu.limit_bytes or not (has_all_memory and has_all_units):
        return None
    # The matmul is in float16, which runs at bfloat16's rate on the cards that have both.
    return cards.best_flops(gpu, "float16") or cards.best_flops(gpu, "bfloat16")
