"""What CUDA's kernels save for backward or allocate briefly, according to torch's sources.

None of these figures has been measured on a GPU.
"""

import pytest

import hwcfg
from hwcfg._model.sources import describe
from support.models import script

torch = pytest.importorskip("torch")
functional = torch.nn.functional

HEADS, LENGTH, WIDTH = 4, 1024, 16
ELEMENTS, SCORES = HEADS * LENGTH * WIDTH, HEADS * LENGTH * LENGTH


class Repeated(torch.nn.Module):
    def __init__(self, operation, repeats):
        super().__init__()
        self.linear = torch.nn.Linear(WIDTH, WIDTH)
        self.operation, self.repeats = operation, repeats

    def forward(self, x):
        heads = self.linear(x)
        return sum(self.operation(heads).mean() for _ in range(self.repeats))


def saved_bytes(operation, **case):
    """Returns the bytes that one more call of the operation adds to the peak."""
    case = {"seq_len": None, "micro_batch": 1, "precision": "bf16-true"} | case
    example = {"x": torch.empty(HEADS, LENGTH, WIDTH)}
    few, more = (
        script("trace_memory").estimate_of(describe(Repeated(operation, n), example=example), case)
        for n in (2, 3)
    )
    return pytest.approx(more.peak_bytes - few.peak_bytes, abs=64)


def attend(heads, mask=None, **keywords):
    return functional.scaled_dot_product_attention(heads, heads, heads, mask, **keywords)


def test_fused_attention_saves_its_output_and_a_log_sum_exp_for_each_query():
    assert saved_bytes(lambda h: attend(h, dropout_p=0.1)) == 2 * ELEMENTS + 4 * HEADS * LENGTH


@pytest.mark.parametrize(
    "operation",
    [
        lambda h: attend(h.mT.contiguous().mT),
        lambda h: attend(h, h.new_zeros(LENGTH, LENGTH).mT),
        lambda h: attend(h[0]),
    ],
    ids=["strided heads", "strided mask", "no batch"],
)
def test_attention_without_a_fused_kernel_saves_its_scores(operation):
    assert saved_bytes(operation).expected > 4 * SCORES


def test_a_mask_of_odd_length_is_copied_by_each_call():
    mask = torch.zeros(1001, 1001, dtype=torch.bfloat16)
    fused = HEADS * 1001 * (2 * WIDTH + 4)
    assert saved_bytes(lambda h: attend(h[:, :, :1001], mask)) == fused + 2 * 1001 * 1008


def test_dropout_saves_a_byte_mask_on_a_gpu_and_scaled_noise_on_the_cpu():
    assert saved_bytes(functional.dropout) == ELEMENTS
    assert saved_bytes(functional.dropout, kernels="cpu") == 2 * ELEMENTS


def test_dropout_inside_unfused_attention_saves_a_byte_mask_too():
    plain, dropped = (
        saved_bytes(lambda h, p=p: attend(h[0], dropout_p=p)).expected for p in (0, 0.1)
    )
    assert dropped - plain == pytest.approx((4 + 1) * SCORES, rel=0.01)


def test_code_that_turns_cudas_autocast_off_runs_in_float32():
    def scores(heads):
        heads = heads.float()
        return torch.relu(heads @ heads.mT)

    def in_float32(heads):
        with torch.autocast("cuda", enabled=False):
            return scores(heads)

    assert saved_bytes(in_float32, precision="bf16-mixed").expected >= 4 * SCORES
    assert saved_bytes(scores, precision="bf16-mixed").expected < 3 * SCORES


@pytest.mark.parametrize("operation", [torch.exp, torch.square, lambda h: h.softmax(-1)])
def test_autocast_runs_more_operations_in_float32_on_a_gpu(operation):
    assert saved_bytes(operation, precision="bf16-mixed") == 4 * ELEMENTS
    assert (
        saved_bytes(operation, precision="bf16-mixed", kernels="cpu").expected <= 2 * ELEMENTS + 64
    )


def test_the_flash_kernel_saves_padded_copies_of_heads_of_odd_width():
    """attention.cpp pads the queries, keys and values from 12 to 16, and so the output too."""
    assert saved_bytes(lambda h: attend(h[..., :12])) == 4 * 2 * ELEMENTS + 4 * HEADS * LENGTH


class Once(torch.nn.Module):
    def __init__(self, layer, operation):
        super().__init__()
        self.layer, self.operation = layer, operation

    def forward(self, x):
        return self.operation(self.layer(x)).mean()


def peak_activations(layer, operation, *shape):
    """Returns the activations' bytes at the peak of a bfloat16 step on a GPU."""
    example = {"x": torch.empty(shape)}
    memory = hwcfg.estimate_memory(
        Once(layer, operation), example=example, micro_batch=1, precision="bf16-true"
    )
    return pytest.approx(memory.breakdown["activations"], rel=0.001)


def test_a_convolutions_workspace_is_a_copy_of_its_input_and_output():
    convolution = torch.nn.Conv2d(4, 12, 1)
    input_and_output = 2 * (4 + 12) * 256 * 256
    assert peak_activations(convolution, lambda y: y, 4, 256, 256) == 2 * input_and_output


def test_softmaxs_backward_has_four_tensors_alive():
    """They are the output, its gradient, the product of those two, and the input's gradient."""
    peak = peak_activations(torch.nn.Linear(1, 4096), lambda y: y.softmax(-1), LENGTH, 1)
    assert peak == 4 * 2 * LENGTH * 4096


def test_cublas_gets_a_copy_of_a_matrix_whose_rows_and_columns_are_both_strided():
    """The peak has the input, and the copy of its every other column."""

    class EveryOtherColumn(torch.nn.Linear):
        def forward(self, x):
            return x[0, :, ::2] @ self.weight.T

    matrix = 2 * LENGTH * 8192
    peak = peak_activations(EveryOtherColumn(4096, 1), lambda y: y, LENGTH, 8192)
    assert peak == matrix + matrix // 2


def test_flash_attentions_backward_makes_key_and_value_gradients_for_each_query_head():
    """FlashAttention's mha_bwd allocates dk_expanded and dv_expanded if the keys are grouped."""

    def peak(key_heads):
        def grouped_attention(heads):
            keys = heads[:, :key_heads]
            return functional.scaled_dot_product_attention(heads, keys, keys, enable_gqa=True)

        return peak_activations(torch.nn.Linear(1, 64), grouped_attention, HEADS, LENGTH, 1)

    head = 2 * LENGTH * 64
    # Ungrouped, there are two gradients of HEADS heads. Grouped, the two sums come on top of those.
    assert peak(1) == peak(HEADS).expected + 2 * head
