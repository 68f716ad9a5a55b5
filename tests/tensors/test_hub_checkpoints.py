"""load_weights and open_weights take names on the Hub, which is a fake one on loopback."""

import sys
from pathlib import Path

import pytest

from hwcfg.device import ensure_on, load_weights, open_weights
from support.checkpoints import encoded
from support.hub import constants, downloaded_files, serving

INDEX = "model.safetensors.index.json"
OLD, NEW = (encoded({"a": ("U8", [4])}, seed=seed) for seed in (1, 2))
OTHER_COPIES = dict.fromkeys(
    (
        *("consolidated.safetensors", "model.fp16.safetensors", "original/model.safetensors"),
        *("pytorch_model.bin", "onnx/model.onnx", "config.json", "modeling_own.py"),
    ),
    b"",
)
SHARDS = {"1.safetensors": OLD, "2.safetensors": encoded({"b": ("U8", [4])})}


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    repositories = {
        "lab/single": {"model.safetensors": OLD, **OTHER_COPIES},
        "lab/sharded": {
            INDEX: {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}},
            **SHARDS,
            **OTHER_COPIES,
        },
        "lab/gated": {"model.safetensors": OLD},
        "lab/pickle": {"pytorch_model.bin": b""},
        "lab/two": SHARDS,
        "lab/incomplete": {INDEX: {"weight_map": {"a": "1.safetensors", "c": "3"}}, **SHARDS},
        "lab/outside": {INDEX: {"weight_map": {"a": "../1.safetensors"}}},
    }
    with serving(repositories, monkeypatch, tmp_path) as server:
        yield server


def fetched(server):
    names = (name.split("/", 2)[2] for name in downloaded_files(server))
    return [*filter(None, names)]


def first_weight(name, **options):
    return load_weights(name, "cpu", **options)["a"].tobytes()


@pytest.mark.parametrize(
    ("name", "files"), [("lab/single", ["model.safetensors"]), ("lab/sharded", [INDEX, *SHARDS])]
)
def test_only_one_checkpoint_is_fetched_and_only_once(server, name, files):
    assert first_weight(name) == ensure_on(open_weights(name)["a"], "cpu").tobytes() == OLD[-4:]
    assert fetched(server) == files


def test_a_shard_whose_tensors_are_skipped_is_not_fetched(server):
    asked = []
    weights = load_weights("lab/sharded", lambda key: asked.append(key) or {"b": "cpu"}.get(key))
    assert (list(weights), asked, fetched(server)) == (["b"], ["a", "b"], [INDEX, "2.safetensors"])


def test_the_newest_commit_or_the_given_revision_is_loaded(server):
    assert first_weight("lab/single") == OLD[-4:]
    server.tags["v1"] = server.commit, server.repositories["lab/single"]
    server.commit, server.repositories["lab/single"] = "2" * 40, {"model.safetensors": NEW}
    server.refused_method = "HEAD"  # The cache has only the older commit, which must not be used.
    with pytest.raises(PermissionError, match="HTTP 403"):
        first_weight("lab/single")
    server.refused_method = None
    assert first_weight("lab/single") == NEW[-4:]
    assert first_weight("lab/single", revision="v1") == OLD[-4:]
    with pytest.raises(FileNotFoundError, match="no such branch, tag or commit"):
        open_weights("lab/single", revision="v2")
    with pytest.raises(ValueError, match="revision is only for a name on the Hub"):
        open_weights(".", revision="v1")


def test_offline_mode_uses_what_is_cached(server, monkeypatch):
    first_weight("lab/single")
    load_weights("lab/sharded", {"a": "cpu"}.get)
    server.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert first_weight("lab/single") == OLD[-4:]
    with pytest.raises(ValueError, match=r"its cached files.*'2\.safetensors' is missing"):
        first_weight("lab/sharded")
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        first_weight("lab/two")
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("lab/gated", PermissionError, "gated repository: accept its terms"),
        ("lab/absent", FileNotFoundError, "not a file or folder, and .* no such repository"),
        ("lab/down", FileNotFoundError, "not a file or folder.*HTTP 503"),
        ("lab/pickle", ValueError, "lab/pickle: has no .safetensors file.*'pytorch_model.bin'"),
        ("lab/two", ValueError, "has several checkpoints"),
        ("lab/incomplete", ValueError, "lab/incomplete.*the shard '3' is missing"),
        ("lab/outside", ValueError, "not a file within this folder"),
    ],
)
def test_a_failure_is_reported_before_any_weight_is_fetched(server, name, error, words):
    with pytest.raises(error, match=words):
        first_weight(name)
    assert set(fetched(server)) <= {INDEX}


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    Path("cache").touch()
    with pytest.raises(OSError, match=r"could not be downloaded .* into .*cache") as caught:
        first_weight("lab/single")
    assert not isinstance(caught.value, ConnectionError)


@pytest.mark.parametrize(
    "path", ["./lab/single", Path("lab/single"), "lab/w.safetensors", "runs/typo"]
)
def test_a_missing_path_is_reported_as_a_missing_file(server, path):
    Path("runs").mkdir()
    with pytest.raises(FileNotFoundError) as caught:
        first_weight(path)
    assert caught.value.filename == str(path)
    assert len(server.requests) == (path == "runs/typo")


def test_without_huggingface_hub_a_name_is_a_missing_file(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match="'hub' extra"):
        first_weight("lab/single")
