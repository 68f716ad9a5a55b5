"""Compares traces with torch's own MemTracker, which watches a real training step."""

import pytest

from support.models import script

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
mem_tracker = pytest.importorskip("torch.distributed._tools.mem_tracker")

real_steps = script("real_steps")

# AdamW counts its steps in one float32 for each parameter tensor, which hwcfg leaves out.
STEP_COUNTER_BYTES = 4
# What remains is a few scalars, and the rounding of each sample's share up to a whole byte. The
# peaks are from 8 to 44 MB, and even a layer norm's saved means take more than 1,000 bytes.
TOLERANCE_BYTES = 64


def tracked_peak(trial):
    """Returns the peak of a step that starts with gradients and optimizer states in place."""
    model, batch = trial.model().train(), trial.batch()
    if trial.sample["labels"] is trial.sample.get("input_ids"):
        batch["labels"] = batch["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()

    tracker = mem_tracker.MemTracker()
    tracker.track_external(model, optimizer, *batch.values())
    with tracker:
        with torch.autocast("cpu", torch.bfloat16, enabled=trial.autocast):
            loss = model(**batch).loss
        loss.backward()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    return peak - STEP_COUNTER_BYTES * len(optimizer.state)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("LlamaForCausalLM", "bf16-mixed"),
        ("OPTForCausalLM", "Checkpointed"),
        ("MixtralForCausalLM", "32-true"),
        ("ViTForImageClassification", "32-true"),
        ("ResNetForImageClassification", "32-true"),
    ],
)
def test_the_peak_is_the_one_that_mem_tracker_measures(name, setting, monkeypatch):
    # MemTracker sees only what operators return, and not the workspace inside a kernel.
    monkeypatch.setattr("hwcfg._model.tracing.recorder.workspace_bytes", lambda *_: 0)
    trial = real_steps.Trial(name, real_steps.SETTINGS[setting])
    assert trial.estimate().peak_bytes == pytest.approx(tracked_peak(trial), abs=TOLERANCE_BYTES)
