"""Hub names, through the real huggingface_hub, against a hub of our own on loopback."""

import hashlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import hwcfg
from hwcfg._cli import main
from hwcfg._model import hub
from support.models import tiny
from support.process import evaluate

constants = pytest.importorskip("huggingface_hub.constants")

LLAMA = tiny("llama")
FOREIGN = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
REPOSITORIES = {
    "lab/llama": {"config.json": LLAMA, "model.safetensors": "weights"},
    "lab/adapter": {"adapter_config.json": {"base_model_name_or_path": "lab/llama"}},
    "lab/weights-only": {"model.gguf": "weights"},
    "lab/list": {"config.json": [LLAMA]},
    "lab/huge": {"config.json": " " * (17 << 20)},
    "lab/own-type": {"config.json": {"model_type": "own", "auto_map": FOREIGN}, "own.py": ""},
    "lab/own-code": {"config.json": tiny("phi", auto_map=FOREIGN), "own.py": ""},
}
# The statuses and codes that huggingface_hub's hf_raise_for_status tells apart.
REFUSALS = {
    "lab/gated": (403, "GatedRepo"),
    "lab/gated-anonymous": (401, "GatedRepo"),
    "lab/absent-anonymous": (401, "RepoNotFound"),
    "lab/forbidden": (403, None),
    "lab/down": (503, None),
    "lab/busy": (429, None),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        file = rest.partition("/")[2]
        self.server.asked.append((self.command, repository, file))
        if self.server.silent == self.command:
            self.server.released.wait()
            return
        files, body = REPOSITORIES.get(repository), b""
        headers = {"X-Repo-Commit": self.server.commit}
        if repository in REFUSALS:
            status, code = REFUSALS[repository]
        elif self.server.refused == self.command:
            status, code = 403, None
        elif files is None or file not in files:
            status, code = 404, "EntryNotFound" if files else "RepoNotFound"
        else:
            status, code, body = 200, None, json.dumps(files[file]).encode()
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        self.send_response(status)
        headers |= {"Content-Length": len(body)} | ({"X-Error-Code": code} if code else {})
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.silent, server.released = [], None, threading.Event()
    server.commit, server.refused = "1" * 40, None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    point_at(monkeypatch, server.server_port)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    settings = {
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.silent = None
    server.released.set()
    for thread in threading.enumerate():  # it must not outlive the settings above
        if thread.name == "hwcfg-hub":
            thread.join()
    server.shutdown()
    server.server_close()


def estimate(model, **recipe):
    return hwcfg.estimate_memory(model, seq_len=64, micro_batch=1, **recipe)


def fetched(server):
    return [f"{repository}/{file}" for verb, repository, file in server.asked if verb == "GET"]


def save(path, config):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(config))


def test_only_the_config_is_fetched_and_only_once(server):
    assert estimate("lab/llama") == estimate("lab/llama") == estimate(LLAMA)
    assert fetched(server) == ["lab/llama/config.json"]


def test_the_command_takes_a_name_and_prints_only_the_plan(capfd):
    assert main(["plan", "lab/llama", "--gpu", "T4", "--json"]) == 0
    out, err = capfd.readouterr()
    assert (json.loads(out)["memory"]["parameters"], err) == (estimate(LLAMA).parameters, "")


def test_a_path_that_exists_wins(server):
    local = tiny("llama", num_hidden_layers=5)
    save("lab/llama/config.json", local)
    assert (estimate("lab/llama"), server.asked) == (estimate(local), [])


@pytest.mark.parametrize("path", ["./lab/llama", "a/b/c", "lab/llama.json", Path("lab/llama")])
def test_what_can_only_be_a_path_is_not_looked_up(server, path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        estimate(path)
    assert server.asked == []


def test_a_slip_inside_a_folder_that_exists_is_a_missing_file():
    Path("runs").mkdir()
    with pytest.raises(FileNotFoundError, match=r"no such file.*runs/lama"):
        estimate("runs/lama")


@pytest.mark.parametrize(
    ("name", "kind", "words"),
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
def test_each_failure_is_told_apart(name, kind, words, server, capsys):
    with pytest.raises(kind, match=words):
        estimate(name)
    assert "lab/huge/config.json" not in fetched(server)
    assert main(["plan", name]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_an_unreachable_hub_leaves_the_cache(monkeypatch):
    expected = estimate("lab/llama")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        point_at(monkeypatch, unheard.getsockname()[1])
        monkeypatch.setattr(hub, "_REQUEST_SECONDS", 0.5)  # macOS drops instead of refusing
        assert estimate("lab/llama") == expected
        with pytest.raises(ConnectionError, match="could not be reached"):
            estimate("lab/adapter")


def publish_newer(server, monkeypatch):
    newer = tiny("llama", num_hidden_layers=5)
    monkeypatch.setitem(REPOSITORIES, "lab/llama", {"config.json": newer})
    server.commit = "2" * 40
    return newer


@pytest.mark.parametrize("has_old_config", [False, True])
def test_a_cache_that_cannot_be_written_is_done_without(has_old_config, server, monkeypatch):
    """A file stands where a folder is needed, as root would write to a read-only folder."""
    if has_old_config:
        estimate("lab/llama")
    save("cache/models--lab--llama/snapshots/" + "2" * 40 if has_old_config else "cache", {})
    newer = publish_newer(server, monkeypatch)
    assert estimate("lab/llama") == estimate(newer)


def test_a_config_that_is_known_to_be_old_is_never_used(server, monkeypatch, tmp_path):
    estimate("lab/llama")
    publish_newer(server, monkeypatch)
    server.refused = "GET"
    with pytest.raises(ConnectionError, match="HTTP 403") as caught:
        estimate("lab/llama")
    assert str(tmp_path / "cache") in str(caught.value)


@pytest.mark.parametrize("verb", ["HEAD", "GET"])
def test_a_hub_that_never_answers_is_given_up_on(server, monkeypatch, verb):
    server.silent = verb
    monkeypatch.setattr(hub, "_DEADLINE_SECONDS", 0.3)
    with pytest.raises(ConnectionError, match=r"no answer in 0\.3 s"):
        estimate("lab/llama")


def test_offline_mode_uses_the_cache_and_asks_nothing(server):
    expected = estimate("lab/llama").peak_bytes
    server.asked.clear()
    code = """
        result = [hwcfg.estimate_memory("lab/llama", seq_len=64, micro_batch=1).peak_bytes]
        try:
            hwcfg.plan("lab/adapter")
        except ConnectionError as error:
            result.append(str(error))
    """
    peak, error = evaluate(code, env={"HF_HUB_OFFLINE": "1"})
    assert (peak, server.asked) == (expected, []) and "HF_HUB_OFFLINE" in error


def test_an_adapter_leads_to_its_base():
    save("tuned/adapter_config.json", {"base_model_name_or_path": "lab/llama"})
    save("again/adapter_config.json", {"base_model_name_or_path": "tuned"})
    for adapter in ("lab/adapter", "tuned", "tuned/adapter_config.json", "again"):
        assert estimate(adapter) == estimate(LLAMA, lora_rank=8)  # peft's default


@pytest.mark.parametrize(
    ("base", "kind", "words"),
    [
        (None, ValueError, "names no model"),
        ("tuned", ValueError, "lead to one another"),
        ("lab/gated", PermissionError, "the base model of the adapter .* gated"),
        ("/scratch/gone", FileNotFoundError, "the base model of the adapter .*gone"),
        ("-", FileNotFoundError, "the base model of the adapter"),  # not standard input
    ],
)
def test_an_adapter_that_leads_nowhere(base, kind, words):
    save("tuned/adapter_config.json", {"base_model_name_or_path": base})
    with pytest.raises(kind, match=words):
        estimate("tuned")


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match="'hub' extra"):
        estimate("lab/llama")


def test_a_repositorys_code_is_neither_fetched_nor_run(server):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    assert estimate("lab/own-code") == estimate(tiny("phi"))
    with pytest.raises(ValueError, match="own code is never run"):
        estimate("lab/own-type")
    assert {file for _, _, file in server.asked} == {"config.json"}

    save("copy/config.json", tiny("phi", auto_map=FOREIGN))
    Path("copy/own.py").write_text("open('ran', 'w')")
    assert estimate("copy") == estimate(tiny("phi")) and not Path("ran").exists()


def test_a_config_cannot_make_transformers_fetch_another(server):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match="'backbone' is another repository"):
        estimate({"model_type": "upernet", "backbone": "lab/llama"})
    assert server.asked == []
