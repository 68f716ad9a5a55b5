"""Estimates against bitsandbytes, and against Trainer under FSDP2, both really run on the CPU."""

import importlib.util
import json
import subprocess
import sys

import pytest

from support import REPOSITORY
from support.models import SHARDED

PACKAGES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes")
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, PACKAGES)), reason=f"needs {', '.join(PACKAGES)}"
)

# One process, as importing them takes longer than all the rest.
CODE = """
import json, sys, check_bitsandbytes, check_sharding

results = {name: sizes for name, *sizes in check_bitsandbytes.comparisons()}
config, case = check_bitsandbytes.CONFIG, json.loads(sys.argv[1])
estimate = check_sharding.plan_for(config, case).memory.peak_bytes
results["FSDP2"] = estimate, check_sharding.measure(config, case)
print(json.dumps(results))
"""


def test_estimates_agree_with_what_the_libraries_allocate():
    case = next(c for c in SHARDED if c["precision"] == "bf16-mixed" and c.get("lora_rank"))
    output = subprocess.check_output(
        [sys.executable, "-c", CODE, json.dumps(case)], cwd=REPOSITORY / "scripts", text=True
    )
    results = json.loads(output.splitlines()[-1])
    tolerances = {"nf4": 0, "nf4-double": 0, "adamw-8bit": 0.002, "adafactor": 0.002}
    tolerances |= {"a QLoRA step": 0.03, "FSDP2": 0.03}
    assert {name: estimate for name, (estimate, _) in results.items()} == {
        name: pytest.approx(results[name][1], rel=most) for name, most in tolerances.items()
    }
