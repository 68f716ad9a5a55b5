"""Compares estimates with real CPU runs of bitsandbytes, and of Trainer under FSDP2."""

import pytest

from support.models import SHARDED, script

for package in ("torch", "transformers", "accelerate", "peft", "bitsandbytes"):
    pytest.importorskip(package)

pytestmark = pytest.mark.usefixtures("one_thread_and_no_lasting_state")


def test_estimates_agree_with_what_bitsandbytes_allocates():
    results = {name: sizes for name, *sizes in script("check_bitsandbytes").comparisons()}
    tolerances = {"nf4": 0, "nf4-double": 0, "adamw-8bit": 0.002, "adafactor": 0.002}
    tolerances["a QLoRA step"] = 0.03
    assert {name: estimate for name, (estimate, _) in results.items()} == {
        name: pytest.approx(results[name][1], rel=tolerance)
        for name, tolerance in tolerances.items()
    }


def test_a_sharded_plan_agrees_with_what_trainer_allocates():
    config, check = script("check_bitsandbytes").CONFIG, script("check_sharding")
    case = next(c for c in SHARDED if c["precision"] == "bf16-mixed" and c.get("lora_rank"))
    estimate = check.estimate_for(config, case).peak_bytes
    assert estimate == pytest.approx(check.measure(config, case), rel=0.03)
