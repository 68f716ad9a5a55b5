"""Inference plans against others' published figures, which published_inference.json credits.

Traces are slow, so only the smallest model of each traced kind is planned here.
scripts/check_published_inference.py plans them all.
"""

import pytest

from support.models import script

CHECK = script("check_published_inference")
TRACED = ("gemma-3", "gpt-oss", "deepseek")
KEPT_TRACES = ("gemma-3-4b", "gpt-oss-20b", "deepseek-v2-lite")


@pytest.mark.parametrize(
    "log",
    [log for log in CHECK.LOGS if not log.model.startswith(TRACED) or log.model in KEPT_TRACES],
    ids=lambda log: f"{log.model}-{log.quantization or log.dtype}-{log.gpu_count}",
)
def test_weights_and_max_tokens_are_those_that_vllm_logged(log):
    if log.model.startswith(TRACED):
        pytest.importorskip("torch")
        pytest.importorskip("transformers", "5.17")
    assert CHECK.is_close(*log.errors())


def test_no_published_rate_passes_its_ceiling_and_the_best_come_near():
    shares = [run.share_of_ceiling() for run in CHECK.RUNS if not run.model.startswith(TRACED)]
    assert len(shares) > 50 and 0.85 < max(shares) <= 1
