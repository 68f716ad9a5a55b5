"""What CUDA's kernels keep, by torch's sources. No GPU checks these."""

import pytest

from hwcfg._model.sources import describe
from support.models import script

torch = pytest.importorskip("torch")
functional = torch.nn.functional

HEADS, LENGTH, WIDTH = 4, 1024, 16
ELEMENTS, SCORES = HEADS * LENGTH * WIDTH, HEADS * LENGTH * LENGTH


class Repeated(torch.nn.Module):
    def __init__(self, operation, repeats):
        super().__init__()
        self.linear, self.operation, self.repeats = (
            torch.nn.Linear(WIDTH, WIDTH),
            operation,
            repeats,
        )

    def forward(self, x):
        heads = self.linear(x)
        return sum(self.operation(heads).mean() for _ in range(self.repeats))


def kept(operation, **case):
    """The bytes that one more call adds to the peak."""
    case = {"seq_len": None, "micro_batch": 1, "precision": "bf16-true"} | case
    example = {"x": torch.empty(HEADS, LENGTH, WIDTH)}
    few, more = (
        script("trace_memory").estimate_of(describe(Repeated(operation, n), example=example), case)
        for n in (2, 3)
    )
    return pytest.approx(more.peak_bytes - few.peak_bytes, abs=64)


def attend(heads, mask=None, **keywords):
    return functional.scaled_dot_product_attention(heads, heads, heads, mask, **keywords)


def test_fused_attention_keeps_its_result_and_a_sum_for_each_query():
    assert kept(lambda h: attend(h, dropout_p=0.1)) == 2 * ELEMENTS + 4 * HEADS * LENGTH


@pytest.mark.parametrize(
    "operation",
    [
        lambda h: attend(h.mT.contiguous().mT),
        lambda h: attend(h, h.new_zeros(LENGTH, LENGTH).mT),
        lambda h: attend(h[0]),
    ],
    ids=["strided heads", "strided mask", "no batch"],
)
def test_attention_without_a_fused_kernel_keeps_its_scores(operation):
    assert kept(operation).expected > 4 * SCORES


def test_a_mask_of_odd_length_is_copied_by_each_call():
    mask = torch.zeros(1001, 1001, dtype=torch.bfloat16)
    fused = HEADS * 1001 * (2 * WIDTH + 4)
    assert kept(lambda h: attend(h[:, :, :1001], mask)) == fused + 2 * 1001 * 1008


def test_dropout_keeps_bytes_on_a_gpu_and_noise_on_the_cpu():
    assert kept(functional.dropout) == ELEMENTS
    assert kept(functional.dropout, kernels="cpu") == 2 * ELEMENTS


def test_dropout_inside_unfused_attention_keeps_bytes_too():
    plain, dropped = (kept(lambda h, p=p: attend(h[0], dropout_p=p)).expected for p in (0, 0.1))
    assert dropped - plain == pytest.approx((4 + 1) * SCORES, rel=0.01)


def test_code_that_turns_cudas_autocast_off_runs_in_float32():
    def scores(heads):
        heads = heads.float()
        return torch.relu(heads @ heads.mT)

    def in_float32(heads):
        with torch.autocast("cuda", enabled=False):
            return scores(heads)

    assert kept(in_float32, precision="bf16-mixed").expected >= 4 * SCORES
    assert kept(scores, precision="bf16-mixed").expected < 3 * SCORES


@pytest.mark.parametrize("operation", [torch.exp, torch.square, lambda h: h.softmax(-1)])
def test_autocast_widens_more_on_a_gpu(operation):
    assert kept(operation, precision="bf16-mixed") == 4 * ELEMENTS
    assert kept(operation, precision="bf16-mixed", kernels="cpu").expected <= 2 * ELEMENTS + 64
