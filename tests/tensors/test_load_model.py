"""load_model gives the model that from_pretrained does, or a clear error."""

import json
import shutil
import sys
import weakref
from pathlib import Path

import pytest

import hwcfg
from hwcfg.device import _host_memory, _model_target, _read_ahead, load_model
from support.hub import downloaded_files, serving
from support.models import script

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
TOKENS = torch.tensor([[3, 1, 4]])
OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for model_type, dtype, fields in (
        ("llama", torch.bfloat16, {"tie_word_embeddings": True}),
        ("mixtral", torch.float32, {"num_local_experts": 11}),
    ):
        config = transformers.AutoConfig.for_model(model_type, **SIZES, **fields)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.generation_config.max_new_tokens = 3
        model.save_pretrained(folder / model_type, max_shard_size="500KB")
    return folder


@pytest.fixture
def llama(originals, tmp_path):
    return shutil.copytree(originals / "llama", tmp_path / "llama")


@pytest.fixture
def mixtral(originals, tmp_path):
    return shutil.copytree(originals / "mixtral", tmp_path / "mixtral")


def edit(path, **changes):
    """Changes a JSON file. None removes a key."""
    fields = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({k: v for k, v in fields.items() if changes.get(k, 0) is not None}))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) and not ours.training
    assert script("check_load_model").same_tensors(ours, theirs)
    assert torch.equal(ours(TOKENS).logits, theirs(TOKENS).logits)
    assert ours.generation_config.to_dict() == theirs.generation_config.to_dict()


@pytest.mark.parametrize(("name", "dtype"), [("llama", None), ("mixtral", "bfloat16")])
def test_the_model_is_ready_and_the_same_as_from_pretrained(
    originals, tmp_path, capfd, name, dtype
):
    folder, reports = originals / name, []
    model = load_model(folder, "cpu", dtype=dtype, progress=lambda *done: reports.append(done))
    assert capfd.readouterr() == ("", "") and reports[-1][0] == reports[-1][1] > 0
    plain = from_pretrained(str(folder), dtype=dtype)
    assert_same(model, plain)
    assert model.config.to_dict() == plain.config.to_dict()
    assert model.name_or_path == model.model.name_or_path == str(folder)
    assert model.generate(TOKENS).tolist() == plain.generate(TOKENS).tolist()
    model.save_pretrained(tmp_path)
    assert_same(from_pretrained(tmp_path), plain)


@pytest.mark.parametrize("in_index", [None, "float16"])
def test_an_older_config_gives_the_same_dtype_and_generation_settings(mixtral, in_index):
    edit(mixtral / "config.json", dtype=None, no_repeat_ngram_size=2)
    edit(mixtral / "model.safetensors.index.json", metadata={"dtype": in_index} if in_index else {})
    (mixtral / "generation_config.json").unlink()
    model = load_model(mixtral, "cpu")
    assert model.generation_config.no_repeat_ngram_size == 2
    assert_same(model, from_pretrained(mixtral))


def test_a_source_tensor_is_freed_once_it_has_been_converted(mixtral, monkeypatch):
    take, taken, alive = _read_ahead.ReadAhead.take, [], []

    def watched(reader, tensor):
        alive.append(sum(source() is not None for source in taken))
        taken.append(weakref.ref(array := take(reader, tensor)))
        return array

    monkeypatch.setattr(_read_ahead.ReadAhead, "take", watched)
    load_model(mixtral, "cpu", dtype=torch.bfloat16)
    assert len(taken) > 80 and max(alive) <= 4  # one for each of transformers' threads


def test_missing_weights_are_named(llama):
    weights = safetensors.load((llama / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    safetensors.save_file(weights, llama / "model.safetensors")
    with pytest.warns(UserWarning, match=r"lacks 1 of .* newly initialized: 'model\.norm\.weight'"):
        load_model(llama, "cpu")


@pytest.mark.parametrize("architectures", [None, ["FSDPLlamaForCausalLM"]])
def test_another_class_than_the_config_names_is_announced(llama, architectures):
    edit(llama / "config.json", architectures=architectures)
    with pytest.warns(UserWarning, match="is loaded as LlamaForCausalLM"):
        assert_same(load_model(llama, "cpu"), from_pretrained(llama))


def test_the_file_that_the_caller_or_the_config_names_is_loaded(llama):
    plain = from_pretrained(llama)
    (llama / "model.safetensors").rename(llama / "best.safetensors")
    (llama / "model.safetensors").touch()
    assert_same(load_model(llama / "best.safetensors", "cpu"), plain)
    edit(llama / "config.json", transformers_weights="best.safetensors")
    assert_same(load_model(llama, "cpu"), plain)


def test_a_4_bit_checkpoint_loads(llama, tmp_path):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("accelerate")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    from_pretrained(llama, quantization_config=nf4).save_pretrained(tmp_path / "nf4")
    model = load_model(tmp_path / "nf4", "cpu")
    assert model.is_loaded_in_4bit
    assert_same(model, from_pretrained(tmp_path / "nf4"))


def test_a_repositorys_code_is_neither_fetched_nor_run(llama, monkeypatch, tmp_path):
    plain = from_pretrained(llama)
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "lab/kernel")
    edit(llama / "config.json", auto_map=OWN_CODE, **kernels)
    needed = {path.name: path.read_bytes() for path in llama.iterdir()}
    code = dict.fromkeys(("own.py", "custom_generate/generate.py"), b"open('ran', 'w')")
    (llama / "own.py").write_bytes(code["own.py"])
    with serving({"lab/llama": needed | code}, monkeypatch, tmp_path) as server:
        for name in (str(llama), "lab/llama"):
            model = load_model(name, "cpu")
            assert_same(model, plain)
            assert (model.name_or_path, model.config._attn_implementation) == (name, "sdpa")
        assert set(downloaded_files(server)) == {f"lab/llama/{file}" for file in ("", *needed)}
        assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "own", "auto_map": OWN_CODE}, "no model_type 'own'. hwcfg never runs"),
        ({"architectures": ["OwnForCausalLM"], "auto_map": OWN_CODE}, "no class .* never runs"),
        ({"architectures": ["Reward"]}, "none of transformers' classes for llama"),
        ({"model_type": None}, "'model_type' is missing"),
        ({"vision_config": {"backbone": "lab/other"}}, "another repository"),
        ({"id2label": 3}, "transformers rejects this config"),
        ({"quantization_config": {"quant_method": "torchao"}}, "torchao.*from_pretrained"),
        ({"transformers_weights": "../w.safetensors"}, "not a file within this folder"),
    ],
)
def test_a_config_that_cannot_be_loaded_is_refused(llama, changes, words):
    edit(llama / "config.json", **changes)
    with pytest.raises(ValueError, match=rf"config\.json: .*{words}"):
        load_model(llama, "cpu")


@pytest.mark.parametrize(
    ("removed", "added", "error", "words"),
    [
        ("model.safetensors", "pytorch_model.bin", ValueError, "no .safetensors.*save_pretrained"),
        ("config.json", "notes", FileNotFoundError, "has no config.json"),
        (None, "adapter_config.json", ValueError, "saved adapter. Load its base model, 'lab/base'"),
    ],
)
def test_a_folder_that_is_not_a_whole_model_is_refused(llama, removed, added, error, words):
    if removed:
        (llama / removed).unlink()
    (llama / added).write_text('{"base_model_name_or_path": "lab/base"}')
    with pytest.raises(error, match=words):
        load_model(llama, "cpu")


@pytest.mark.parametrize(
    ("target", "options", "error", "words"),
    [
        (str.upper, {}, TypeError, "target must be a device"),
        ("auto", {}, hwcfg.DeviceError, "plan_inference"),
        ("cuda:99", {}, hwcfg.DeviceError, "there is no cuda:99"),
        ("cpu", {"dtype": "int8"}, ValueError, "dtype must be"),
        ("cpu", {"dtype": 16}, TypeError, "dtype must be"),
        ("cpu", {"progress": lambda done, total: 1 / 0}, ZeroDivisionError, "division"),
    ],
)
def test_an_error_names_the_wrong_argument(llama, target, options, error, words):
    with pytest.raises(error, match=words):
        load_model(llama, target, **options)


def test_host_memory_is_checked_for_the_dtype_that_is_loaded(mixtral, monkeypatch):
    size = from_pretrained(mixtral).num_parameters() * 4
    monkeypatch.setattr(_read_ahead, "_SMALLEST_BATCH_BYTES", 1)
    monkeypatch.setattr(_host_memory, "available", lambda: size * 3 // 2)
    with pytest.raises(MemoryError, match=r"mixtral: the weights need .* smaller dtype"):
        load_model(mixtral, "cpu")
    assert load_model(mixtral, "cpu", dtype="float16").dtype == torch.float16


def test_a_missing_or_old_library_is_named(llama, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"transformers 5\.1 or later"):
        load_model(llama, "cpu")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="'model' extra"):
        load_model(llama, "cpu")


def test_a_plan_gives_the_dtype_and_the_attention_kernel(llama):
    settings = {"dtype": "float32", "attn_implementation": "eager", "device": "cpu"}
    plan = hwcfg.plan_inference(llama, context=8, **settings)
    model = load_model(llama, plan)
    assert (model.dtype, model.config._attn_implementation) == (torch.float32, "eager")
    assert_same(model, from_pretrained(llama, dtype="float32", attn_implementation="eager"))
    with pytest.raises(ValueError, match="the plan is for float32"):
        load_model(llama, plan, dtype="bfloat16")


def test_another_models_plan_is_refused(llama, mixtral):
    plan = hwcfg.plan_inference(llama, context=8, device="cpu")
    with pytest.raises(ValueError, match="the plan is for another model"):
        load_model(mixtral, plan)
    assert load_model(llama, hwcfg.plan_inference("1B", context=8, device="cpu", ram_gib=64))


def test_a_plan_selects_the_cache_that_it_counted_and_warns_of_beams(llama):
    edit(llama / "generation_config.json", cache_implementation="static", num_beams=4)
    with pytest.warns(UserWarning, match="generates 4 sequences for each prompt"):
        model = load_model(llama, hwcfg.plan_inference(llama, context=8, device="cpu"))
    settings = model.generation_config
    assert (settings.use_cache, settings.cache_implementation, settings.num_beams) == (
        True,
        None,
        4,
    )


def test_a_plan_without_room_for_one_prompts_beams_is_refused(llama):
    plan = hwcfg.plan_inference(llama, context=8, device="cpu")
    edit(llama / "generation_config.json", num_beams=plan.max_concurrency + 1)
    with pytest.raises(ValueError, match="plan again with concurrency="):
        load_model(llama, plan)


def test_a_plans_device_map_places_weights_that_are_renamed(mixtral, monkeypatch):
    """torch's meta device stands in for a second device."""
    pytest.importorskip("accelerate")
    plan = hwcfg.plan_inference(mixtral, context=8, device="cpu")
    rest = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    device_map = dict.fromkeys(rest, "cpu") | {"model.layers.1": "meta"}
    monkeypatch.setitem(vars(plan), "device_map", device_map)
    monkeypatch.setattr("transformers.modeling_utils.accelerate_dispatch", lambda *_: None)
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda *_: None)
    ours, theirs = (
        {name: weight.device.type for name, weight in model.named_parameters()}
        for model in (load_model(mixtral, plan), from_pretrained(mixtral, **plan.model_args()))
    )
    assert ours == theirs and ours["model.layers.1.mlp.experts.down_proj"] == "meta"


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"gpu": "T4", "concurrency": 10**9}, ValueError, "does not fit.*\n  fits=False: "),
        ({"gpu": "H100", "engine": "vllm"}, ValueError, "this plan is for vllm"),
        ({"gpu": "H100"}, hwcfg.DeviceError, "there is no cuda:0"),
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused_first(
    llama, monkeypatch, settings, error, words
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(error, match=words):
        load_model(llama / "absent", hwcfg.plan_inference(llama, context=8, **settings))


def test_a_full_gpu_raises_hwcfgs_error(llama, monkeypatch):
    def full(model, device_map, quantizer):
        raise torch.OutOfMemoryError(f"CUDA out of memory on {set(device_map.values())}")

    pytest.importorskip("accelerate")
    monkeypatch.setattr(_model_target, "_check_torch_has", lambda place: None)
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", full)
    with pytest.raises(hwcfg.OutOfMemoryError, match=r"llama: CUDA out of memory on \{1\}"):
        load_model(llama, "cuda:1")


def test_the_gpu_checks_row_runs_on_the_cpu():
    pytest.importorskip("accelerate")
    same, timed = script("gpu_checks.copies").model_rows({"model_type": "llama", **SIZES}, "cpu")
    assert same.met and timed.result.endswith("x")
