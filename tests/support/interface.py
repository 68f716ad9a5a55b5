"""Collects the installed hwcfg's public interface: names, flags, JSON keys and pickles.

`python -m support.interface FILE` saves the interface. Run it once for each release.
"""

import base64
import contextlib
import functools
import inspect
import io
import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

import hwcfg
from hwcfg._cli import main
from support import DATA

MODULES = (hwcfg, hwcfg.device, hwcfg.report, hwcfg.specs)
_COMMANDS = ("report", "check", "compare", "plan", "specs", "capture")
_REPORT = str(DATA / "report-v1.json")
_JSON_COMMANDS = {
    "report": ["report", "--fast"],
    "replay": ["report", "--sysroot", str(DATA / "capture-v1.json")],
    "check": ["check"],
    "compare": ["compare", _REPORT, _REPORT],
    "plan": ["plan", "1B", "--seq-len=64", "--global-batch-tokens=64", "--gpu-memory-gib=80"],
}
# The JSON keys below these paths depend on the machine, so they are left out.
_MACHINE_DEPENDENT = re.compile(
    r"\.(per_level_kb|line_sizes|setup|caches|findings|gpus|cism)\.|\.gpu\d"
)


def _parameters(function):
    """Returns each parameter as [name, kind, the default's repr or None]."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # written in C
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in parameters
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]


def names():
    """Maps every public name and class member to its parameters. An attribute has none."""
    found = {}
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            is_own_class = inspect.isclass(value) and not issubclass(value, Exception)
            for member in dir(value) if is_own_class else ():
                if not member.startswith("_"):
                    item = getattr(value, member)
                    signature = _parameters(item) if inspect.isroutine(item) else []
                    found[f"{module.__name__}.{name}.{member}"] = signature
    return found


def _output(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(arguments)
    return output.getvalue()


@functools.cache
def flags():
    pattern = re.compile(r"(?<![\w-])--[a-z-]*[a-z]\b(?!-)")
    return {name: sorted(set(pattern.findall(_output([name, "--help"])))) for name in _COMMANDS}


def _paths(value, path=""):
    if isinstance(value, list):
        return {inner for item in value for inner in _paths(item, path)}
    if not isinstance(value, dict):
        return set()
    return {
        p for key, item in value.items() for p in (f"{path}.{key}", *_paths(item, f"{path}.{key}"))
    }


@functools.cache
def json_keys():
    documents = {name: json.loads(_output([*c, "--json"])) for name, c in _JSON_COMMANDS.items()}
    with tempfile.TemporaryDirectory() as folder:
        main(["capture", f"{folder}/capture.json"])
        documents["capture"] = dict.fromkeys(json.loads(Path(folder, "capture.json").read_bytes()))
    return {
        name: sorted(path for path in _paths(document) if not _MACHINE_DEPENDENT.search(path))
        for name, document in documents.items()
    }


def plain(value):
    """Converts an object and its attributes, recursively, to the types that JSON has."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list | frozenset):
        return [plain(item) for item in (sorted(value) if type(value) is frozenset else value)]
    if isinstance(value, Exception):
        return str(value)
    if type(value).__module__.startswith("hwcfg"):
        return {name: plain(getattr(value, name)) for name in vars(value) if name[0] != "_"}
    return value


def _pickles():
    capture = DATA / "capture-v1.json"
    card = {"name": "NVIDIA L4", "compute_capability": (8, 9), "total_bytes": 1 << 34, "bf16": True}
    job = {"seq_len": 512, "global_batch_tokens": 1 << 16, "gpu_count": 8, "gpu_memory_gib": 40}
    objects = (
        *(hwcfg.cpu(sysroot=capture), hwcfg.memory(sysroot=capture), hwcfg.launch()),
        *(hwcfg.Gpu(index=0, vendor="nvidia", **card), hwcfg.detect_hardware()),
        *(hwcfg.HardwareConfig(1.3, 4096), hwcfg.plan(7, **job)),
        hwcfg.estimate_memory(1, seq_len=512, micro_batch=2),
        *(hwcfg.DeviceError("no such device"), hwcfg.OutOfMemoryError("full")),
        hwcfg.device.DevicePlacement("cuda", 1),
        hwcfg.specs.load_machine_specs(DATA / "specs-v1.yaml"),
    )
    return {
        type(o).__name__: {"pickle": base64.b64encode(pickle.dumps(o)).decode(), "holds": plain(o)}
        for o in objects
    }


if __name__ == "__main__":
    parts = {"names": names(), "flags": flags(), "json_keys": json_keys(), "pickles": _pickles()}
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in part.items())
        + "\n}"
        for title, part in parts.items()
    )
    Path(sys.argv[1]).write_text("{" + ",\n".join(sections) + "}\n", encoding="utf-8")
