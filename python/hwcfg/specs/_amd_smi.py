"""Reads amd-smi's JSON, whose shape has changed with nearly every ROCm release."""

import json
import re
from collections.abc import Iterator
from typing import Any

_DOCUMENT_START = re.compile(r"^[ \t]*(?=[\[{])", re.MULTILINE)
_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*([a-z]*)")
# amd-smi writes MB and means MiB.
_UNIT_BYTES = {"": 2**20, "b": 1, "mb": 2**20, "mib": 2**20, "gb": 2**30, "gib": 2**30}


def _json_documents(output: bytes) -> Iterator[Any]:
    """Yields each JSON document in the output, skipping the warnings printed around them."""
    text, position = output.decode("utf-8-sig", errors="replace"), 0
    while start := _DOCUMENT_START.search(text, position):
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.end())
            yield document
        except ValueError:
            position = start.end() + 1
        except RecursionError:
            return


def _gpu_section(output: bytes, number: int) -> dict[str, Any]:
    """Merges everything that the output's documents say about GPU `number`."""
    found: dict[str, Any] = {}
    for document in _json_documents(output):
        entries = document.get("gpu_data", document) if isinstance(document, dict) else document
        for entry in entries if isinstance(entries, list) else [entries]:
            if isinstance(entry, dict) and str(entry.get("gpu")) == str(number):
                found |= entry
    return found


def _value_at(value: Any, *keys: str) -> Any:
    """The value under nested `keys`, or None if it or a whole section is missing or "N/A"."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, str) and value.strip().upper() in ("", "N/A"):
        return None
    return value


def _text_at(value: Any, *keys: str) -> str | None:
    value = _value_at(value, *keys)
    return value if isinstance(value, str) else None


def _parse_size(size: Any) -> int | None:
    if isinstance(size, dict):
        size = f"{_value_at(size, 'value')} {_value_at(size, 'unit') or ''}"
    match = _QUANTITY.fullmatch(str(size).strip().lower())
    if not match or match[2] not in _UNIT_BYTES:
        return None
    return int(float(match[1]) * _UNIT_BYTES[match[2]])


def _format_clock(clock: Any) -> str | None:
    if isinstance(clock, str):
        return clock
    value = _value_at(clock, "value") if isinstance(clock, dict) else clock
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    return f"{match[1].removesuffix('.0')}Mhz" if match else None


def decode(static_output: bytes, metric_output: bytes, number: int) -> dict[str, Any]:
    """The result of get_amdsmi_specs, from the output of `amd-smi static` and `amd-smi metric`."""
    static, metric = _gpu_section(static_output, number), _gpu_section(metric_output, number)
    level = _text_at(metric, "perf_level")
    vbios = _text_at(static, "ifwi", "part_number") or _text_at(static, "vbios", "part_number")
    return {
        "gpuid": _text_at(static, "asic", "device_id"),
        "market_name": _text_at(static, "asic", "market_name"),
        "vbios_version": vbios,
        "vram": _parse_size(_value_at(metric, "mem_usage", "total_vram")),
        "performance_level": level.rpartition("_")[2].lower() if level else None,
        "system_clk": _format_clock(_value_at(metric, "clock", "gfx_0", "clk")),
        "memory_clk": _format_clock(_value_at(metric, "clock", "mem_0", "clk")),
    }
