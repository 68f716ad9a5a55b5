"""A program written against a release, and what it pickled, keep working."""

import base64
import json
import pickle

import pytest

import hwcfg
from support import DATA, interface

RELEASES = {
    path.stem: json.loads(path.read_bytes()) for path in sorted(DATA.glob("interface-*.json"))
}
pytestmark = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
# CHANGELOG.md has the upgrade step: these now default to a saved adapter's own.
CHANGED = {
    "lora_targets no longer defaults to 'all-linear'",
    "lora_dropout no longer defaults to 0.0",
    "loss no longer defaults to 'plain'",  # None still means that, unless the trainer is TRL's.
}
# These fields of the result records are required, although a release gave them defaults.
REQUIRED_FIELDS = {
    "hwcfg.Cache": ("kind", "size_bytes"),
    "hwcfg.Gpu": ("index", "vendor"),
    "hwcfg.Launch": ("launcher", "rank", "local_rank", "world_size", "local_world_size", "device"),
    "hwcfg.Binding": ("cpus", "numa_node", "threads", "applied", "reason"),
    "hwcfg.MemoryEstimate": (
        *("model", "parameters", "trainable_parameters"),
        *("peak_bytes", "peak_moment", "breakdown", "method", "assumptions"),
    ),
    "hwcfg.Plan": (
        *("fits", "device", "precision", "micro_batch", "grad_accum", "world_size"),
        *("checkpointing", "zero", "attn_implementation", "num_threads", "dataloader_workers"),
        *("capacity_bytes", "budget_bytes", "memory", "reasons", "seq_len", "optimizer", "loss"),
        *("keep_logits", "attention_mask", "lora_rank", "lora_targets", "lora_dropout"),
        *("quantization", "task_type", "host_bytes", "prequantized", "dequantize", "eval_batch"),
        *("eval_loss_only", "described", "ddp", "assumptions", "lora_modules_to_save", "trainer"),
        *("beta", "precompute_ref_log_probs", "completion_len", "num_generations"),
        *("generation_batch_size", "step_flops", "peak_flops", "step_seconds"),
        *("step_seconds_range", "tokens", "run_seconds_range"),
    ),
}
# These defaulted to None, which their types do not allow, and default to empty or False instead.
RETYPED_DEFAULTS = {"hwcfg.Cpu": ("features", "caches"), "hwcfg.Gpu": ("mig",)}


def broken_calls(before, now):
    """Yields each way in which a call that was valid `before` could fail or change `now`."""
    before, now = ([entry for entry in side if entry[0] != "self"] for side in (before, now))
    positional = [name for name, kind, _ in before if kind != "KEYWORD_ONLY"]
    if [name for name, kind, _ in now if kind != "KEYWORD_ONLY"][: len(positional)] != positional:
        yield "the positional parameters moved"
    current = {name: (kind, default) for name, kind, default in now}
    for name, kind, default in before:
        new_kind, new_default = current.pop(name, (None, None))
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is no longer {kind}"
        if default is not None and new_default is None:
            yield f"{name} is no longer optional"
        elif default not in (None, new_default):
            yield f"{name} no longer defaults to {default}"
    yield from (f"{name} is new and required" for name, (_, d) in current.items() if d is None)


def intended_changes(name):
    required = REQUIRED_FIELDS.get(name, ())
    return {
        *CHANGED,
        *(f"{field} is no longer optional" for field in required),
        *(f"{field} no longer defaults to None" for field in RETYPED_DEFAULTS.get(name, ())),
        *(f"{field} is new and required" for field in required),
    }


def test_names_and_parameters(release):
    now = interface.names()
    # A required field is an attribute of every instance, but not of the class.
    for name in REQUIRED_FIELDS:
        now |= {f"{name}.{field}": [] for field, _, _ in now[name]}
    assert release["names"].keys() - now.keys() == set()
    faults = {
        name: set(broken_calls(old, now[name])) - intended_changes(name)
        for name, old in release["names"].items()
    }
    assert {name: found for name, found in faults.items() if found} == {}


@pytest.mark.linux
@pytest.mark.parametrize("part", ["flags", "json_keys"])
def test_commands(release, part):
    now = getattr(interface, part)()
    lost = {name: set(items) - set(now[name]) for name, items in release[part].items()}
    assert {name: items for name, items in lost.items() if items} == {}


def attributes_as_released(loaded, stored):
    """Returns an object's attributes, without the fields that a migration of its pickle added."""
    attributes = interface.plain(loaded)
    if isinstance(loaded, hwcfg.Plan):
        attributes["memory"] = attributes_as_released(loaded.memory, stored["memory"])
    if isinstance(loaded, hwcfg.Plan | hwcfg.MemoryEstimate):
        return {name: attributes[name] for name in stored}
    return attributes


def test_pickles(release):
    for name, stored in release["pickles"].items():
        loaded = pickle.loads(base64.b64decode(stored["pickle"]))
        assert type(loaded).__name__ == name
        assert attributes_as_released(loaded, stored["holds"]) == stored["holds"]
        assert interface.plain(pickle.loads(pickle.dumps(loaded))) == interface.plain(loaded)
        assert repr(loaded) and str(loaded)
        for method in ("to_dict", "summary", "hf_args"):
            assert not hasattr(loaded, method) or json.dumps(getattr(loaded, method)())
