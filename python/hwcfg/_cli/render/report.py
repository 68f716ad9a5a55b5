"""Prints the report for a person: the facts, then the measurements, then what they mean."""

import itertools
from typing import Any

from hwcfg._base.units import binary_size, counted, cpu_list, decimal_size, figure
from hwcfg._base.version import VERSION
from hwcfg._cli.render import charts, topology
from hwcfg._cli.render.sheet import Sheet

Report = dict[str, Any]

# The CPU features that decide which numeric kernels run. --json lists all features.
_NOTABLE_FEATURES = (
    *("sse4_2", "avx", "avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16"),
    *("avx512_fp16", "avx10_1", "avx10_2", "amx_int8", "amx_bf16", "amx_fp16"),
    *("neon", "asimd", "asimdhp", "asimddp", "i8mm", "bf16", "sve", "sve2", "sme", "sme2"),
)
_TIMES = "\N{MULTIPLICATION SIGN}"


def _draw_title(sheet: Sheet, data: Report) -> None:
    platform = data["platform"]
    parts = (
        " ".join(filter(None, (platform["os"], platform["os_release"]))),
        platform["machine"],
        platform["python"] and f"Python {platform['python']}",
        data.get("replay") and "replayed",
    )
    sheet.hanging(f"hwcfg {VERSION}  ", " · ".join(filter(None, parts)), "dim", "bold")


def _cache_size_text(cache: Report) -> str:
    size = binary_size(cache["size_bytes"])
    return f"{cache['instances']} {_TIMES} {size}" if (cache["instances"] or 1) > 1 else size


def _cache_parts(cpu: Report) -> list[str]:
    parts = []
    for kind, caches in itertools.groupby(cpu["caches"], lambda cache: cache["kind"]):
        if kind != "l1i":
            parts.append(f"{kind.capitalize()} {' + '.join(map(_cache_size_text, caches))}")
    return parts


def _core_parts(cpu: Report) -> list[str | None]:
    physical, performance = cpu["physical_cores"], cpu["performance_cores"]
    cores = physical and counted(physical, "core")
    if physical and performance and performance != physical:
        cores += f" ({performance} performance + {physical - performance} efficiency)"
    others = {"logical_processors": "thread", "packages": "socket", "numa_nodes": "NUMA node"}
    return [cores, *(cpu[key] and counted(cpu[key], noun) for key, noun in others.items())]


def _draw_machine(sheet: Sheet, data: Report) -> None:
    cpu, memory = data["cpu"], data["memory"]
    features = data["isa"]["features"]
    sheet.heading("This machine")
    sheet.field(
        "CPU",
        cpu["name"] or cpu["vendor"],
        cpu["family"]
        and cpu["model"] is not None
        and f"family {cpu['family']} model {cpu['model']}",
        cpu["max_clock_mhz"] and f"up to {cpu['max_clock_mhz'] / 1000:.2f} GHz",
    )
    sheet.field("Cores", *_core_parts(cpu))
    sheet.field("Caches", *_cache_parts(cpu))
    notable = " ".join(name for name in _NOTABLE_FEATURES if name in (features or ()))
    sheet.field("SIMD", notable or (features and "no major extensions"))
    sheet.field(
        "Memory",
        memory["total_gb"] and decimal_size(memory["total_gb"] * 1e9),
        memory["available_gb"] and f"{decimal_size(memory['available_gb'] * 1e9)} available",
    )
    if detected := data["virtualization"]["detected"]:
        sheet.field("Runs in", detected)
    if engine := data["cism"]:
        details = (f"{key} {engine[key]}" for key in ("kernel", "threads") if key in engine)
        sheet.field("cism", engine["version"], engine["native_smoke_test"], *details)


def _gpu_parts(gpu: Report) -> list[Any]:
    memory = gpu["total_bytes"] and decimal_size(gpu["total_bytes"])
    if memory and gpu["unified_memory"]:
        memory += " shared"
    return [
        gpu["name"] or gpu["vendor"],
        gpu["mig"] and "MIG slice",
        memory,
        gpu.get("limit_bytes") and f"{decimal_size(gpu['limit_bytes'])} per process under MPS",
        gpu["arch"],
        " ".join(name for name in ("bf16", "tf32", "fp8") if gpu[name]),
        *_gpu_rates(gpu),
        gpu["driver_version"] and f"driver {gpu['driver_version']}",
    ]


def _gpu_rates(gpu: Report) -> list[Any]:
    """Returns the rated figures, which a report from an earlier release does not have."""
    units, bandwidth = gpu.get("compute_units"), gpu.get("memory_bandwidth")
    peaks = gpu.get("peak_flops", {})
    dtype, label = ("bfloat16", "bf16") if peaks.get("bfloat16") else ("float16", "fp16")
    return [
        units and f"{units} {'SMs' if gpu['vendor'] == 'nvidia' else 'CUs'}",
        peaks.get(dtype) and f"{figure(peaks[dtype] / 1e12)} TFLOP/s in {label}",
        bandwidth and f"{figure(bandwidth / 1e9)} GB/s",
    ]


def _draw_gpus(sheet: Sheet, data: Report) -> None:
    for parts, group in itertools.groupby(data["gpus"], _gpu_parts):
        indices = [gpu["index"] for gpu in group]
        if len(indices) > 1:
            parts = [f"{len(indices)} {_TIMES} {parts[0]}", *parts[1:]]
        sheet.field(f"GPU {cpu_list(indices)}", *parts)
    if not data["gpus"] and not data.get("replay"):
        sheet.field("GPUs", "none usable" if data["gpu_problems"] else "none")
    for problem in data["gpu_problems"]:
        sheet.field("Problem", problem, style="red")


def _name_of_memory_limit(limits: Report) -> str | None:
    """Names the limit that determines the usable memory, or returns None if no limit does."""
    usable = limits["usable_memory_bytes"]
    if usable and limits["memory_limit_bytes"] == usable:
        return "memory limit"
    if usable and limits.get("process_memory_limit_bytes") == usable:
        return "ulimit"
    return None


def _draw_usable_resources(sheet: Sheet, data: Report) -> None:
    limits, logical = data["limits"], data["cpu"]["logical_processors"]
    usable, affinity, quota = limits["usable_cpus"], limits["affinity"], limits["cpu_quota"]
    has_health = any(data.get("health", {}).get(key) for key in ("gpus", "rdma_ports"))
    has_devices = data["gpus"] or data["gpu_problems"] or has_health
    if not (affinity or limits["usable_memory_bytes"] or has_devices):
        return
    sheet.heading("This process may use")
    sheet.field(
        "CPUs",
        usable and (f"{usable} of {logical}" if logical else usable),
        affinity and f"affinity {cpu_list(affinity)}",
        f"quota {round(quota, 2):g}" if quota else "no quota",
        style="yellow" if usable and logical and usable < logical else "",
    )
    memory, left = limits["usable_memory_bytes"], limits["usable_available_bytes"]
    limit_name = _name_of_memory_limit(limits)
    huge_pages, gpu_memory = limits.get("huge_page_bytes"), limits.get("gpu_node_bytes")
    sheet.field(
        "Memory",
        memory and f"{decimal_size(memory)} ({limit_name or 'no limit'})",
        limit_name and left is not None and f"{decimal_size(left)} left",
        huge_pages and f"{decimal_size(huge_pages)} reserved as huge pages",
        gpu_memory and f"{decimal_size(gpu_memory)} more is GPU memory",
        limits["shm_bytes"] and f"/dev/shm {decimal_size(limits['shm_bytes'])}",
        style="yellow" if limit_name else "",
    )
    _draw_gpus(sheet, data)
    if has_health:
        # This import is slow, and most machines have neither GPUs nor RDMA ports.
        from hwcfg._cli.render.preflight import draw_health

        draw_health(sheet, data)


def show(data: Report) -> None:
    sheet = Sheet()
    _draw_title(sheet, data)
    _draw_machine(sheet, data)
    _draw_usable_resources(sheet, data)
    if "topology" in data:
        topology.draw(sheet, data["topology"])
    charts.draw(sheet, data)
    if data["interpretation"]:
        sheet.heading("What it means")
        for sentence in data["interpretation"]:
            sheet.bullet(sentence)
    sheet.show()
