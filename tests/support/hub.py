"""A fake Hugging Face Hub on loopback, for the real huggingface_hub to talk to."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

constants = pytest.importorskip("huggingface_hub.constants")

# The HTTP statuses and error codes that huggingface_hub's hf_raise_for_status() distinguishes.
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
        path = self.path[1:].partition("?")[0]
        if is_listing := path.startswith("api/models/"):
            repository, _, revision = path.removeprefix("api/models/").partition("/revision/")
            file = ""
        else:
            repository, _, rest = path.partition("/resolve/")
            revision, _, file = rest.partition("/")
        self.server.requests.append((self.command, repository, file))
        if self.server.hanging_method == self.command:
            self.server.released.wait()
            return
        files, commit, body = self.server.repositories.get(repository), self.server.commit, b""
        for tag, (tagged_commit, tagged_files) in self.server.tags.items():
            if revision in (tag, tagged_commit):
                files, commit, revision = tagged_files, tagged_commit, tagged_commit
        headers = {"X-Repo-Commit": commit}
        # The Hub lists the files of a gated repository for anyone.
        if repository in REFUSALS and not (is_listing and files):
            status, code = REFUSALS[repository]
        elif self.server.refused_method == self.command:
            status, code = 403, None
        elif files is None:
            status, code = 404, "RepoNotFound"
        elif revision not in ("", "main", commit):
            status, code = 404, "RevisionNotFound"
        elif is_listing:
            siblings = [{"rfilename": name} for name in files]
            listing = {"id": repository, "sha": commit, "siblings": siblings}
            status, code, body = 200, None, json.dumps(listing).encode()
        elif file not in files:
            status, code = 404, "EntryNotFound"
        else:
            status, code, body = 200, None, files[file]
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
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


def use_hub_at_port(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@contextlib.contextmanager
def serving(repositories, monkeypatch, tmp_path):
    """Serves {name: {file: bytes or a JSON value}}, with an empty cache and working folder."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.tags = repositories, {}  # A tag has a commit and its files.
    server.requests, server.hanging_method, server.released = [], None, threading.Event()
    server.commit, server.refused_method = "1" * 40, None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    use_hub_at_port(monkeypatch, server.server_port)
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
    server.hanging_method = None
    server.released.set()
    for thread in threading.enumerate():  # A request must not outlive the settings above.
        if thread.name == "hwcfg-deadline":
            thread.join()
    server.shutdown()
    server.server_close()


def downloaded_files(server):
    return [f"{repository}/{file}" for verb, repository, file in server.requests if verb == "GET"]
