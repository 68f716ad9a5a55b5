"""Traces of users' own modules."""

import copy
import random
import threading

import pytest

import hwcfg
from hwcfg._model.sources import describe
from support.models import script, tiny

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
trace_memory = script("trace_memory")

BATCH = 4
TOKENS = torch.arange(3, 131)
TEXT = {"input_ids": TOKENS, "labels": TOKENS}


class Net(nn.Module):
    """A module whose loss is the mean of `run(self, **inputs)`."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, **inputs):
        return {"loss": self.run(self, **inputs).float().mean()}


def after_linear(then, width=512, **parts):
    return Net(lambda net, x: then(net.linear(x)), linear=nn.Linear(8, width), **parts)


def llama(dtype=torch.float32, attention="sdpa", use_cache=False, layers=2):
    transformers = pytest.importorskip("transformers")
    fields = tiny("llama", num_attention_heads=8, num_key_value_heads=2, num_hidden_layers=layers)
    fields["use_cache"] = use_cache
    config = transformers.AutoConfig.for_model(**fields)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=attention
    )


def wrapped(module):
    """Patches the module's linear layer to save a tensor 16 times as large as its output."""
    linear = getattr(module, "linear", module)
    old = linear.forward
    linear.forward = lambda x: old(x)[None].expand(16, -1, -1, -1).exp().mean(0)
    return module


def llama_with_a_patched_layer():
    model = llama(layers=5)
    wrapped(model.model.layers[2].mlp.up_proj)
    return model


def adapted_llama():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(torch.bfloat16), peft.LoraConfig(target_modules="all-linear"))


def estimate(module, example, **keywords):
    keywords = {"micro_batch": BATCH, "precision": "32-true"} | keywords
    return hwcfg.estimate_memory(module, example=example, **keywords)


def real_peak(make, example):
    def work():
        batch = {name: torch.stack([tensor] * BATCH) for name, tensor in example.items()}
        trace_memory.train(make().train(), batch)

    return trace_memory.allocator_peak(work)


def traced_peak(module, example, precision="32-true"):
    model = describe(module, example=example)
    case = {"seq_len": None, "micro_batch": BATCH, "precision": precision, "kernels": "cpu"}
    case |= {"attention_mask": False, "attn_implementation": model.attn_implementations[0]}
    return trace_memory.estimate_of(model, case).peak_bytes


ROWS = {"x": torch.ones(256, 8)}
MODULES = {
    "torch's encoder": (
        lambda: Net(
            lambda net, x: net.layer(x), layer=nn.TransformerEncoderLayer(8, 2, batch_first=True)
        ),
        ROWS,
    ),
    "its own checkpoint": (
        lambda: after_linear(
            lambda y: torch.utils.checkpoint.checkpoint(functional.gelu, y, use_reentrant=False)
        ),
        ROWS,
    ),
    "a norm of strided rows": (
        lambda: after_linear(lambda y: functional.layer_norm(y.mT, (256,))),
        ROWS,
    ),
    "squared error": (lambda: after_linear(lambda y: functional.mse_loss(y, y.detach() + 1)), ROWS),
    "tensors in a list": (lambda: after_linear(torch.relu, queue=[torch.zeros(1 << 21)]), ROWS),
    "complex weights": (
        lambda: Net(
            lambda net, x: torch.view_as_real(x.cfloat() @ net.weight),
            weight=nn.Parameter(torch.ones(256, 512, dtype=torch.cfloat)),
        ),
        {"x": torch.ones(64, 256)},
    ),
    "a forward that wraps the old one": (lambda: wrapped(after_linear(torch.relu)), ROWS),
    "one layer patched among many": (llama_with_a_patched_layer, TEXT),
    "eager attention": (lambda: llama(attention="eager"), TEXT),
    "eager attention inside": (
        lambda: Net(lambda net, **text: net.inner(**text).loss, inner=llama(attention="eager")),
        TEXT,
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_real_step_peaks_where_the_trace_does(name):
    make, example = MODULES[name]
    assert traced_peak(make(), example) == pytest.approx(real_peak(make, example), rel=0.02)


@pytest.mark.parametrize(("precision", "element"), [("32-true", 4), ("bf16-mixed", 2)])
def test_a_built_model_keeps_its_cache_as_in_the_users_own_loop(precision, element):
    """A loop that keeps the outputs also keeps the KV cache, which is one of them."""
    cached = llama(use_cache=True)
    on, off = (
        estimate(model, TEXT, precision=precision, keep_logits=True, attention_mask=True).peak_bytes
        for model in (cached, llama())
    )
    layer = cached(TOKENS[None]).past_key_values.layers[0]
    assert on - off >= BATCH * 2 * (layer.keys.numel() + layer.values.numel()) * element


def test_a_triton_kernel_is_not_launched():
    """Triton's launcher asks each tensor for its address, as this stand-in does."""
    launch = eval("lambda rows: rows + rows.data_ptr()", {"__name__": "triton.runtime.jit"})
    with pytest.raises(ValueError, match=r"runs a Triton kernel.* Plan before"):
        estimate(after_linear(launch), ROWS)


def test_a_patch_that_calls_the_old_forward_leaves_the_real_weights_alone():
    model = wrapped(after_linear(torch.relu))
    estimate(model, ROWS)
    assert model.linear.weight.grad is None


def test_a_weight_outside_the_module_is_refused_if_trained_and_counted_if_frozen():
    teacher = nn.Linear(512, 4096, bias=False)
    model = after_linear(lambda y: teacher(y[:, :1]))
    with pytest.raises(ValueError, match=r"trains a tensor of shape \[4096, 512\] .* through self"):
        estimate(model, ROWS)
    assert teacher.weight.grad is None
    teacher.requires_grad_(False)
    assert estimate(model, ROWS).breakdown["buffers"] >= teacher.weight.nbytes


def with_table(dtype, weights, check=True):
    """Returns a model with a buffer of a fixed dtype, like nanochat's rotary tables."""

    def run(net, x):
        assert not check or net.table.dtype == dtype
        return net.linear(x.to(net.linear.weight.dtype)) * net.table[:512]

    model = Net(run, linear=nn.Linear(8, 512, dtype=weights))
    model.register_buffer("table", torch.ones(1 << 22, dtype=dtype))
    return model


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_buffer_keeps_the_type_that_forward_demands(dtype, weights, precision):
    model = with_table(dtype, weights)
    found = estimate(model, ROWS, precision=precision).breakdown["buffers"]
    assert found == pytest.approx(model.table.nbytes, rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "weights", "precision", "planned"),
    [
        (torch.bfloat16, torch.float32, "32-true", None),
        (torch.float32, torch.bfloat16, "bf16-true", None),
        (torch.float32, torch.float32, "bf16-true", torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, "32-true", torch.float32),
    ],
)
def test_buffers_are_converted_only_with_the_weights(dtype, weights, precision, planned):
    model = with_table(dtype, weights, check=False)
    found = estimate(model, ROWS, precision=precision).breakdown["buffers"]
    assert found == pytest.approx((model.to(planned) if planned else model).table.nbytes, rel=0.01)


def test_layers_that_are_skipped_at_random_are_all_counted():
    def stochastic_depth(rate):
        def run(y):
            for _ in range(24):
                y = y if random.random() < rate else y.exp()
            return y

        return after_linear(run)

    real = real_peak(lambda: stochastic_depth(0), ROWS)
    assert traced_peak(stochastic_depth(0.5), ROWS) == pytest.approx(real, rel=0.02)
    assert "random numbers" in " ".join(estimate(stochastic_depth(0.5), ROWS).assumptions)


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("does not reach", lambda: after_linear(torch.relu, unused=nn.Linear(8, 8))),
        ("convolution", lambda: Net(lambda net, x: net.part(x), part=nn.Conv1d(256, 4, 1))),
        ("recurrent", lambda: Net(lambda net, x: net.part(x[:, :2])[0], part=nn.GRU(8, 4))),
        ("compiled", lambda: torch.compile(after_linear(torch.relu))),
    ],
)
def test_an_assumption_is_reported_where_it_applies(words, make):
    _example, assumption = estimate(make(), ROWS).assumptions
    assert words in assumption


def test_float32_adapters_stay_float32():
    traced = traced_peak(adapted_llama(), TEXT, "bf16-true")
    assert traced == pytest.approx(real_peak(adapted_llama, TEXT), rel=0.02)


def test_a_model_without_a_loss_is_charged_for_a_cross_entropy():
    def with_loss():
        def run(net, x):
            net.held = logits = net.linear(x)
            return functional.cross_entropy(logits.flatten(0, 1), torch.zeros(1024, dtype=int))

        return Net(run, linear=nn.Linear(8, 512))

    traced = traced_peak(nn.Linear(8, 512), {"input": ROWS["x"]})
    assert traced == pytest.approx(real_peak(with_loss, ROWS), rel=0.02)


@pytest.mark.parametrize("mask", [{}, {"attention_mask": torch.ones(128, dtype=int)}])
def test_an_example_without_padding_is_traced_as_a_padded_batch(mask):
    model = llama()
    for padded in (True, False):
        settings = {"precision": "bf16-true", "attention_mask": padded}
        expected = estimate(model.config, None, seq_len=128, method="trace", **settings)
        found = estimate(model, TEXT | mask, **settings)
        assert found.peak_bytes == pytest.approx(expected.peak_bytes, rel=0.002)


def test_an_example_shorter_than_seq_len_is_refused():
    assert estimate(llama(), TEXT, seq_len=128) == estimate(llama(), TEXT)
    with pytest.raises(ValueError, match=r"seq_len=4096 contradicts example.* 128"):
        estimate(llama(), TEXT, seq_len=4096)


def test_a_plan_for_a_built_model_keeps_its_attention():
    assert hwcfg.plan(llama(attention="eager"), gpu="H100").attn_implementation == "eager"


def test_forms_of_one_example_agree():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4))
    image = torch.rand(1, 8, 8)
    forms = (image, image[None], image.double().numpy(), image.tolist(), image.to("meta"))
    assert len({estimate(model, {"input": form}).peak_bytes for form in forms}) == 1


def test_a_module_on_meta_needs_no_memory():
    with torch.device("meta"):
        huge = nn.Linear(1 << 20, 1 << 20)
    assert estimate(huge, {"input": torch.ones(1 << 20)}).parameters == (1 << 40) + (1 << 20)
    model = llama()
    assert estimate(copy.deepcopy(model).to("meta"), TEXT) == estimate(model, TEXT)


def test_the_module_is_left_as_it_was():
    model = Net(
        lambda net, x, **text: net.norm(x).sum() + net.inner(**text).loss,
        norm=nn.BatchNorm1d(256),
        inner=llama(),
        lock=threading.Lock(),
    ).eval()

    def state():
        fields = [
            {name: copy.copy(v) if isinstance(v, dict) else v for name, v in vars(part).items()}
            for part in model.modules()
        ]
        tensors = [(id(t), t.tolist(), t.grad) for t in (*model.parameters(), *model.buffers())]
        return fields, tensors, model.inner.config.to_dict()

    before = state()
    estimate(model, TEXT | ROWS, precision="bf16-mixed", lora_rank=4)
    estimate(model.inner, TEXT, checkpointing=True)
    assert state() == before


def test_tied_parameters_count_once_and_frozen_ones_are_not_trained():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8), nn.Linear(8, 8, bias=False))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    found = estimate(model, {"input": torch.ones(8)})
    assert (found.parameters, found.trainable_parameters) == (64 + 72, 64)


def test_compiled_code_is_traced_without_compiling(capfd):
    def never(*_):
        raise AssertionError("it was compiled")

    plain = after_linear(functional.gelu)
    in_part = after_linear(torch.compile(lambda y: functional.gelu(y), backend=never))
    in_part.linear = torch.compile(in_part.linear, backend=never)
    for model in (torch.compile(plain, backend=never), in_part):
        assert estimate(model, ROWS).peak_bytes == estimate(plain, ROWS).peak_bytes
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("then", "operation"),
    [
        (lambda y: y[y > 0], "aten.index"),
        (lambda y: y.masked_select(y > 0), "aten.masked_select"),
        (lambda y: y.nonzero() * y.sum(), "aten.nonzero"),
        (lambda y: y[:, : int(y.max())], r"Tensor\.item"),
        (lambda y: y if y.sum() > 0 else y.exp(), r"Tensor\.item"),
        (lambda y: y if torch.rand(()) > 0.5 else y.exp(), r"Tensor\.item"),
        (lambda y: y.split(y[0, 0].long().tolist()), r"Tensor\.tolist"),
        (lambda y: y.argmax(-1).unique() * y.sum(), "aten._unique"),
        (lambda y: y.repeat_interleave(y[0, 0].long(), -1), "aten.repeat_interleave"),
    ],
)
def test_shapes_that_depend_on_data_are_refused_with_the_operators_name(then, operation):
    with pytest.raises(ValueError, match=f"depends on its data, through {operation}.*{__name__}"):
        estimate(after_linear(then), ROWS)


def test_the_examples_values_decide_no_shape():
    model = Net(lambda net, x, keep: net.linear(x[keep]), linear=nn.Linear(8, 8))
    with pytest.raises(ValueError, match="depends on its data"):
        estimate(model, ROWS | {"keep": torch.arange(256) < 3})


@pytest.mark.parametrize(
    ("make", "example", "kind", "words"),
    [
        (lambda: nn.Linear(8, 8), None, TypeError, "example is needed"),
        (lambda: nn.Linear(8, 8), torch.ones(8), TypeError, "example must be a dict"),
        (lambda: nn.Linear(8, 8), {}, ValueError, "at least one tensor"),
        (lambda: nn.Linear(8, 8), {"input": [[1], [2, 3]]}, ValueError, "does not make a tensor"),
        (lambda: nn.Linear(8, 8), ROWS, ValueError, "unexpected keyword argument 'x'"),
        (lambda: nn.Linear(9, 8), {"input": torch.ones(8)}, ValueError, "from aten.addmm"),
        (nn.ReLU, {"input": torch.ones(8)}, ValueError, "no parameters"),
        (lambda: nn.LazyLinear(8), {"input": torch.ones(8)}, ValueError, "lazy module"),
        (lambda: after_linear(torch.relu).double(), ROWS, ValueError, "is torch.float64"),
        (lambda: after_linear(torch.detach), ROWS, ValueError, "no trained parameter"),
    ],
)
def test_bad_input_is_refused_with_its_cause(make, example, kind, words):
    with pytest.raises(kind, match=words):
        estimate(make(), example)
