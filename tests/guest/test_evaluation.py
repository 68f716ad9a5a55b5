"""A plan that fits survives Trainer's evaluation under a real memory limit."""

import importlib.util
import json

import pytest

from support.guest import run_limited
from support.models import GIB

pytestmark = [
    pytest.mark.guest,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
]

# One sequence's logits take 125 MiB, so a step of one fits and an evaluation of eight does not.
PROGRAM = """
import json, tempfile
import hwcfg
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
config = LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=128_256)
plan = hwcfg.plan(config, seq_len=256, global_batch=1)
assert plan.fits, plan
keywords = plan.hf_args() | CHANGES
arguments = TrainingArguments(tempfile.mkdtemp(), **keywords, max_steps=1, disable_tqdm=True)
samples = [{"input_ids": [1] * plan.seq_len, "labels": [1] * plan.seq_len}] * 8
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples)
trainer.train()
print("trained", flush=True)
print(json.dumps(trainer.evaluate(samples)["eval_loss"]))
"""


def test_trainers_default_evaluation_batch_is_killed():
    changes = {"per_device_eval_batch_size": 8}
    outcome = run_limited(PROGRAM.replace("CHANGES", repr(changes)), 2 * GIB)
    assert "trained" in outcome.output and (outcome.status, outcome.oom_kills) == (-9, 1)


def test_the_plans_evaluation_batch_is_not_killed():
    outcome = run_limited(PROGRAM.replace("CHANGES", "{}"), 2 * GIB)
    assert (outcome.status, outcome.oom_kills) == (0, 0), outcome.output
    # A new model is as unsure as a uniform guess among 128,256 tokens.
    assert json.loads(outcome.output.splitlines()[-1]) == pytest.approx(11.76, abs=0.3)
