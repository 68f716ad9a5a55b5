"""Converts recorded output of nvidia-smi to simulated cards, and that of ibstat to sysfs files."""

import json
import re
from xml.etree import ElementTree

from support import health, sim
from support.roots import unpack, write_files

_CAPABILITIES = {"K80": (3, 7), "T4": (7, 5), "2080": (7, 5), "A100": (8, 0), "A10": (8, 6)}
_CAPABILITIES |= {"3090": (8, 6), "4090": (8, 9), "L40S": (8, 9), "H100": (9, 0)}
_WORDS = {"No": 0, "Disabled": 0, "Not Active": 0, "None": 0, "Default": 0, "Success": 0}
_WORDS |= {"Yes": 1, "Enabled": 1, "Active": 1, "Completed": 3}

# Maps each key of tests/sim/nvml/health.c to a pattern for the end of its path, in nvidia-smi's
# text and in its XML. If several values match, they are added up.
_FACTS = {
    "persistence": "persistence_mode",
    "compute_mode": "compute_mode",
    "recovery": "gpu_recovery_action",
    "ecc": "ecc_mode/current(_ecc)?",
    "volatile_corrected": "volatile/(.ram_correctable|single_bit/total)",
    "volatile_uncorrected": "volatile/(.ram_uncorrectable.*|double_bit/total)",
    "lifetime_corrected": "aggregate/(.ram_correctable|single_bit/total)",
    "lifetime_uncorrected": "aggregate/(.ram_uncorrectable.*|double_bit/total)",
    "unrepairable": "unrepairable_memory",
    "rows_correctable": "remapped_rows/(correctable_error|remapped_row_corr)",
    "rows_uncorrectable": "remapped_rows/(uncorrectable_error|remapped_row_unc)",
    "remap_pending": "remapped_rows/(remapped_row_)?pending",
    "remap_failed": "remapped_rows/(remapping_failure_occurred|remapped_row_failure)",
    "retired_single_bit": "(single_bit_ecc|single_bit_retirement/retired_count)",
    "retired_double_bit": "(double_bit_ecc|double_bit_retirement/retired_count)",
    "retirement_pending": "retired_pages/pending_(page_)?blacklist",
    "margin": "(gpu_t_limit_temp|gpu_temp_tlimit)",
    "generation": "(pcie_generation/current|/current_link_gen)",
    "max_generation": "(pcie_generation/max|/max_link_gen)",
    "width": "(link_width/current|current_link_width)",
    "max_width": "(link_width/max|max_link_width)",
    "replays": "(replays_since_reset|replay_counter)",
    "fabric_state": "fabric/state",
    "fabric_status": "fabric/status",
}
_POWER = {"power_limit_mw": "(current|enforced)", "default_power_limit_mw": "default"}
# The bits of nvmlClocksEventReasons.
_REASONS = {"idle": 0x1, "sw_power_cap": 0x4, "hw_slowdown": 0x8, "sw_thermal_slowdown": 0x20}
_REASONS |= {"hw_thermal_slowdown": 0x40, "hw_power_brake_slowdown": 0x80}


def _xml_leaves(element, path=""):
    for child in element:
        yield from _xml_leaves(child, f"{path}/{child.tag}")
    if not len(element):
        yield path, (element.text or "").strip()


def _parse_indented_text(text):
    names = []
    for line in filter(str.strip, text.splitlines()):
        name, colon, value = line.partition(" : ")
        names[(len(line) - len(line.lstrip())) // 4 - 1 :] = [
            re.sub(r"\W+", "_", name.strip().lower())
        ]
        if colon:
            yield "/" + "/".join(names), value.strip()


def _values(card, pattern):
    return [value for path, value in card if re.search(f"{pattern}$", path)]


def _number(card, pattern):
    """Returns the sum of the matching values, or None if there are only words such as "N/A"."""
    numbers = (_WORDS.get(v, re.match(r"\d*", v)[0]) for v in _values(card, pattern))
    known = [int(number) for number in numbers if number != ""]
    return sum(known) if known else None


def _facts(card):
    facts = {name: _number(card, pattern) for name, pattern in _FACTS.items()}
    for name, kind in _POWER.items():
        watts = _number(card, f"^/(gpu_)?power_readings/.*{kind}_power_limit")
        facts[name] = watts and 1000 * watts
    reasons = {bit: _number(card, f"_reasons/.*{name}") for name, bit in _REASONS.items()}
    if reasons[0x8] is not None:
        facts["reasons"] = sum(bit for bit, active in reasons.items() if active)
    facts["processes"] = sum("C" in kind for kind in _values(card, "^/processes/.*type"))
    facts["vbios"] = next(iter(_values(card, "vbios_version")), None)
    return facts


def _simulated(card):
    (name,) = _values(card, "product_name")
    capability = next(value for model, value in _CAPABILITIES.items() if model in name)
    total, reserved, used = (
        _number(card, f"^/fb_memory_usage/{part}") for part in ("total", "reserved", "used")
    )
    sizes = _values(card, "^/mig_device.*fb_memory_usage/total")
    slices = tuple(("1g", int(size.split()[0])) for size in sizes) or None
    return sim.Card(name, capability, total or 81920, reserved or 0, used or 0, slices=slices)


def section(text, title):
    """Returns one command's output from a capture of nvidia_gpu_exporter, or else all the text."""
    found = re.search(rf"^# {re.escape(title)}\n(#.*\n)+((?:[^#].*\n|\n)*)", text, re.MULTILINE)
    return found[2] if found else text


def active_links(text):
    """Counts each card's active links in the output of `nvidia-smi nvlink -s`."""
    return [len(re.findall(r"Link \d+: \d", card)) for card in re.split(r"(?m)^GPU \d+:", text)[1:]]


def cards(path, state="idle"):
    """Parses `nvidia-smi -q`, with or without -x. Returns the cards and each one's health."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".xml":
        read = [[*_xml_leaves(gpu)] for gpu in ElementTree.fromstring(text).iter("gpu")]
    else:
        query = section(text, f"{state} :: query (-q)")
        read = [
            [*_parse_indented_text(gpu)] for gpu in re.split(r"(?m)^GPU [0-9A-F:.]+$", query)[1:]
        ]
    facts = [*map(_facts, read)]
    for own, links in zip(
        facts, active_links(section(text, "capabilities :: nvlink -s")), strict=False
    ):
        own["links"] = links or None
    return [*map(_simulated, read)], facts


def _files_from_ibstat(text):
    files = {}
    states = {"Active": "4: ACTIVE", "Down": "1: DOWN"}
    for adapter, block in re.findall(r"CA '(\w+)'\n((?:\t.*\n?)+)", text):
        fields = dict(re.findall(r"\t([\w ]+): (.*)", block))
        files |= health.port_files(
            adapter,
            state=states[fields["State"]],
            gbps=fields["Rate"],
            layer=fields["Link layer"],
            model=fields["CA type"],
        )
    return files


def rdma_root(path, folder):
    """Writes a sysroot with the ports from ibstat's output, a JSON map of sysfs or an archive."""
    if path.suffix == ".gz":
        unpack(path, folder / "sys/class/infiniband")
    elif path.suffix == ".json":
        stored = json.loads(path.read_text(encoding="utf-8"))
        files = {name.partition("/infiniband/")[2]: text.strip() for name, text in stored.items()}
        write_files(folder / "sys/class/infiniband", {n: t for n, t in files.items() if "/" in n})
    else:
        write_files(folder, _files_from_ibstat(path.read_text(encoding="utf-8")))
    return folder
