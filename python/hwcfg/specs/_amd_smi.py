"""Reads amd-smi's JSON, whose shape has changed with nearly every ROCm release."""

import json
import re
from collections.abc import Iterator
from typing import Any

_DOCUMENT_START = re.compile(r"^[ \t]*(?=[\[{])", re.MULTILINE)
_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*([a-z]*)")
# amd-smi writes MB and means MiB.
_UNIT_BYTES = {"": 2**20, "b": 1, "mb": 2**20, "mib": 2**20, "gb": 2**30, "gib": 2**30}


def _documents(output: bytes) -> Iterator[Any]:
    """Warnings may come before, between and after them."""
    text, position = output.decode("utf-8-sig", errors="replace"), 0
    while start := _DOCUMENT_START.search(text, position):
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.end())
            yield document
        except ValueError:
            position = start.end() + 1
        except RecursionError:
            return


def _entry(output: bytes, number: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for document in _documents(output):
        entries = document.get("gpu_data", document) if isinstance(document, dict) else document
        for entry in entries if isinstance(entries, list) else [entries]:
            if isinstance(entry, dict) and str(entry.get("gpu")) == str(number):
                found |= entry
    return found


def _at(value: Any, *keys: str) -> Any:
    """Any field, or a whole section, may be "N/A"."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, str) and value.strip().upper() in ("", "N/A"):
        return None
    return value


def _text(value: Any, *keys: str) -> str | None:
    value = _at(value, *keys)
    return value if isinstance(value, str) else None


def _bytes(size: Any) -> int | None:
    if isinstance(size, dict):
        size = f"{_at(size, 'value')} {_at(size, 'unit') or ''}"
    match = _QUANTITY.fullmatch(str(size).strip().lower())
    if not match or match[2] not in _UNIT_BYTES:
        return None
    return int(float(match[1]) * _UNIT_BYTES[match[2]])


def _clock(clock: Any) -> str | None:
    if isinstance(clock, str):
        return clock
    value = _at(clock, "value") if isinstance(clock, dict) else clock
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    return f"{match[1].removesuffix('.0')}Mhz" if match else None


def decode(static_output: bytes, metric_output: bytes, number: int) -> dict[str, Any]:
    static, metric = _entry(static_output, number), _entry(metric_output, number)
    level = _text(metric, "perf_level")
    vbios = _text(static, "ifwi", "part_number") or _text(static, "vbios", "part_number")
    return {
        "gpuid": _text(static, "asic", "device_id"),
        "market_name": _text(static, "asic", "market_name"),
        "vbios_version": vbios,
        "vram": _bytes(_at(metric, "mem_usage", "total_vram")),
        "performance_level": level.rpartition("_")[2].lower() if level else None,
        "system_clk": _clock(_at(metric, "clock", "gfx_0", "clk")),
        "memory_clk": _clock(_at(metric, "clock", "mem_0", "clk")),
    }
