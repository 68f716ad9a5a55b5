"""Looks up Hub names with the real huggingface_hub, against a fake Hub server on loopback."""

import json
import socket
import sys
from pathlib import Path

import pytest

import hwcfg
from hwcfg._cli import main
from hwcfg._model import hub_access
from support.hub import downloaded_files, serving, use_hub_at_port
from support.models import tiny
from support.process import evaluate

LLAMA = tiny("llama")
REMOTE_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
REPOSITORIES = {
    "lab/llama": {"config.json": LLAMA, "model.safetensors": "weights"},
    "lab/adapter": {"adapter_config.json": {"base_model_name_or_path": "lab/llama"}},
    "lab/weights-only": {"model.gguf": "weights"},
    "lab/list": {"config.json": [LLAMA]},
    "lab/huge": {"config.json": " " * (17 << 20)},
    "lab/own-type": {"config.json": {"model_type": "own", "auto_map": REMOTE_CODE}, "own.py": ""},
    "lab/own-code": {"config.json": tiny("phi", auto_map=REMOTE_CODE), "own.py": ""},
}


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with serving(REPOSITORIES, monkeypatch, tmp_path) as server:
        yield server


def estimate(model, **recipe):
    return hwcfg.estimate_memory(model, seq_len=64, micro_batch=1, **recipe)


def save(path, config):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(config))


def test_only_the_config_is_fetched_and_only_once(server):
    assert estimate("lab/llama") == estimate("lab/llama") == estimate(LLAMA)
    assert downloaded_files(server) == ["lab/llama/config.json"]


def test_the_command_takes_a_name_and_prints_only_the_plan(capfd):
    assert main(["plan", "lab/llama", "--gpu", "T4", "--json"]) == 0
    out, err = capfd.readouterr()
    assert (json.loads(out)["memory"]["parameters"], err) == (estimate(LLAMA).parameters, "")


def test_an_existing_path_is_preferred_to_a_repository_of_the_same_name(server):
    local = tiny("llama", num_hidden_layers=5)
    save("lab/llama/config.json", local)
    assert (estimate("lab/llama"), server.requests) == (estimate(local), [])


@pytest.mark.parametrize("path", ["./lab/llama", "a/b/c", "lab/llama.json", Path("lab/llama")])
def test_a_name_that_can_only_be_a_path_is_not_looked_up(server, path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        estimate(path)
    assert server.requests == []


def test_a_typo_inside_an_existing_folder_is_reported_as_a_missing_file():
    Path("runs").mkdir()
    with pytest.raises(FileNotFoundError, match=r"no such file.*runs/lama"):
        estimate("runs/lama")


@pytest.mark.parametrize(
    ("name", "error_type", "message"),
    [
        ("lab/gated", PermissionError, "gated repository: accept its terms"),
        ("lab/gated-anonymous", PermissionError, "gated repository: accept its terms"),
        ("lab/absent", FileNotFoundError, "has no such repository"),
        ("lab/absent-anonymous", FileNotFoundError, "has no such repository. If it is private"),
        ("lab/weights-only", FileNotFoundError, "has no config.json"),
        ("lab/forbidden", PermissionError, "HTTP 403"),
        ("lab/down", ConnectionError, r"could not be reached \(HTTP 503\)"),
        ("lab/busy", ConnectionError, "HTTP 429"),
        ("lab/list", ValueError, "expected a JSON object"),
        ("lab/huge", ValueError, "limit of 16 MiB"),
    ],
)
def test_each_failure_has_its_own_error(name, error_type, message, server, capsys):
    with pytest.raises(error_type, match=message):
        estimate(name)
    assert "lab/huge/config.json" not in downloaded_files(server)
    assert main(["plan", name]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_the_cache_is_used_if_the_hub_is_unreachable(monkeypatch):
    expected = estimate("lab/llama")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        use_hub_at_port(monkeypatch, not_listening.getsockname()[1])
        monkeypatch.setattr(hub_access, "REQUEST_SECONDS", 0.5)  # macOS hangs instead of refusing.
        assert estimate("lab/llama") == expected
        with pytest.raises(ConnectionError, match="could not be reached"):
            estimate("lab/adapter")


def publish_newer_config(server, monkeypatch):
    newer = tiny("llama", num_hidden_layers=5)
    monkeypatch.setitem(REPOSITORIES, "lab/llama", {"config.json": newer})
    server.commit = "2" * 40
    return newer


@pytest.mark.parametrize("has_old_config", [False, True])
def test_a_config_is_fetched_even_if_the_cache_is_not_writable(has_old_config, server, monkeypatch):
    """A file is put where the cache needs a folder, since root can write to a read-only folder."""
    if has_old_config:
        estimate("lab/llama")
    save("cache/models--lab--llama/snapshots/" + "2" * 40 if has_old_config else "cache", {})
    newer = publish_newer_config(server, monkeypatch)
    assert estimate("lab/llama") == estimate(newer)


def test_a_cached_config_that_is_known_to_be_outdated_is_never_used(server, monkeypatch, tmp_path):
    estimate("lab/llama")
    publish_newer_config(server, monkeypatch)
    server.refused_method = "GET"
    with pytest.raises(ConnectionError, match="HTTP 403") as caught:
        estimate("lab/llama")
    assert str(tmp_path / "cache") in str(caught.value)


@pytest.mark.parametrize("verb", ["HEAD", "GET"])
def test_a_hub_that_never_answers_times_out(server, monkeypatch, verb):
    server.hanging_method = verb
    monkeypatch.setattr(hub_access, "DEADLINE_SECONDS", 0.3)
    with pytest.raises(ConnectionError, match=r"no answer in 0\.3 s"):
        estimate("lab/llama")


def test_offline_mode_uses_the_cache_and_sends_no_request(server):
    expected = estimate("lab/llama").peak_bytes
    server.requests.clear()
    code = """
        result = [hwcfg.estimate_memory("lab/llama", seq_len=64, micro_batch=1).peak_bytes]
        try:
            hwcfg.plan("lab/adapter")
        except ConnectionError as error:
            result.append(str(error))
    """
    peak, error = evaluate(code, env={"HF_HUB_OFFLINE": "1"})
    assert (peak, server.requests) == (expected, []) and "HF_HUB_OFFLINE" in error


def test_an_adapter_is_estimated_as_lora_on_its_base_model():
    save("tuned/adapter_config.json", {"base_model_name_or_path": "lab/llama"})
    save("again/adapter_config.json", {"base_model_name_or_path": "tuned"})
    for adapter in ("lab/adapter", "tuned", "tuned/adapter_config.json", "again"):
        assert estimate(adapter) == estimate(LLAMA, lora_rank=8)  # peft's default


def test_the_first_adapter_in_a_chain_gives_the_rank():
    save("older/adapter_config.json", {"base_model_name_or_path": "lab/llama", "r": 4})
    save("newer/adapter_config.json", {"base_model_name_or_path": "older", "r": 32})
    assert estimate("newer") == estimate(LLAMA, lora_rank=32)


@pytest.mark.parametrize(
    ("base", "error_type", "message"),
    [
        (None, ValueError, "names no model"),
        ("tuned", ValueError, "lead to one another"),
        ("lab/gated", PermissionError, "the base model of the adapter .* gated"),
        ("/scratch/gone", FileNotFoundError, "the base model of the adapter .*gone"),
        ("-", FileNotFoundError, "the base model of the adapter"),  # not standard input
    ],
)
def test_an_adapter_whose_base_model_cannot_be_found_is_an_error(base, error_type, message):
    save("tuned/adapter_config.json", {"base_model_name_or_path": base})
    with pytest.raises(error_type, match=message):
        estimate("tuned")


def test_without_huggingface_hub_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match="'hub' extra"):
        estimate("lab/llama")


def test_a_repositorys_code_is_neither_fetched_nor_run(server):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    assert estimate("lab/own-code") == estimate(tiny("phi"))
    with pytest.raises(ValueError, match="own code is never run"):
        estimate("lab/own-type")
    assert {file for _, _, file in server.requests} == {"config.json"}

    save("copy/config.json", tiny("phi", auto_map=REMOTE_CODE))
    Path("copy/own.py").write_text("open('ran', 'w')")
    assert estimate("copy") == estimate(tiny("phi")) and not Path("ran").exists()


def test_a_config_cannot_make_transformers_fetch_another(server):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match="'backbone' is another repository"):
        estimate({"model_type": "upernet", "backbone": "lab/llama"})
    assert server.requests == []
