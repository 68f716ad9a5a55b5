"""Sets the health of simulated GPUs, and builds the sysfs files of RDMA ports."""

from support import sim

# A healthy, idle H100 on an HGX board. The keys are those that tests/sim/nvml/health.c reads.
HEALTHY = {
    **dict.fromkeys(("volatile_corrected", "volatile_uncorrected", "rows_uncorrectable"), 0),
    **dict.fromkeys(
        ("unrepairable", "recovery", "inforom_corrupt", "processes", "compute_mode"), 0
    ),
    **dict.fromkeys(("link_replays", "link_recoveries", "link_crc_errors"), 0),
    "ecc": 1,
    "reasons": 1,
    "margin": 46,
    "persistence": 1,
    "replays": 9,
    "power_limit_mw": 700_000,
    "default_power_limit_mw": 700_000,
    "width": 16,
    "max_width": 16,
    "generation": 5,
    "max_generation": 5,
    "links": 18,
    "switch_links": 18,
    "peer_path": 1,
    "fabric_state": 3,
}


def of_cards(*facts):
    """Returns variables to add to sim.environment, which give each card in order its values.

    A value is a number; "!N" to fail with code N; "hang" or "crash"; "A>B" for A until a card has
    been used and B after, which needs SIM_USED to name a file; or None for not supported.
    """
    cards = (
        [sim.uuid_of(position), *(f"{k}={v}" for k, v in own.items() if v is not None), ";"]
        for position, own in enumerate(facts)
    )
    return {"SIM_HEALTH": "".join(map(" ".join, cards))}


def port_files(adapter, *, state="4: ACTIVE", gbps=400, layer="InfiniBand", model="MT4129", **more):
    """Returns the sysfs files of an adapter with one port. `more` adds files to the port."""
    physical = "3: Disabled" if "DOWN" in state else "5: LinkUp"
    port = {"state": state, "phys_state": physical, "link_layer": layer, **more}
    port["rate"] = f"{gbps} Gb/sec (4X NDR)"
    files = {f"ports/1/{name}": text for name, text in port.items()} | {"hca_type": model}
    return {f"sys/class/infiniband/{adapter}/{name}": text for name, text in files.items()}
