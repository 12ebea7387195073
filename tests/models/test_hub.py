"""The real huggingface_hub client, against a small Hub on loopback."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from gaudi_serve.errors import StartupError
from tests.support.checkpoints import CHAT_TEMPLATE, build_model, edit_json
from tests.support.loading import load, open_checkpoint

REPO = "team/model"
FIRST, SECOND = "1" * 40, "2" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {FIRST: folder}
        self.branches = {"main": FIRST}
        self.token = None
        self.requests = []

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = hub.branches.get(revision, revision)
        if repo != REPO:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif commit not in hub.commits:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (path := hub.commits[commit] / name).is_file():
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        else:
            body = path.read_bytes()
            self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    hub = Hub(folder)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_stranger")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    hub.stop()


def start(**settings):
    """Use every file, as a server does. Gives the checkpoint and its download's progress."""
    checkpoint, progress = open_checkpoint(REPO, **settings), []
    assert checkpoint.tokenizer.chat_template == CHAT_TEMPLATE
    load(checkpoint, on_progress=progress.append)
    return checkpoint, [p for p in progress if p.stage == "download"]


def test_only_the_named_shards_are_fetched_and_progress_counts_their_bytes(hub, folder):
    build_model().save_pretrained(folder, max_shard_size="100KB")
    _, progress = start()
    size = sum(path.stat().st_size for path in folder.glob("model-*"))
    assert (progress[-1].done, progress[-1].total) == (size, size)
    assert [p.done for p in progress] == sorted(p.done for p in progress)
    assert not any(path.endswith("/model.safetensors") for path in hub.requests)


def test_second_start_makes_no_request(hub):
    first, _ = start()
    hub.requests.clear()
    second, progress = start()
    assert (hub.requests, progress, second.fingerprint) == ([], [], first.fingerprint)


def test_revisions_keep_their_files_apart(hub, folder, tmp_path):
    hub.commits[SECOND] = shutil.copytree(folder, tmp_path / "second")
    edit_json(hub.commits[SECOND] / "config.json", max_position_embeddings=100)
    hub.branches["v2"] = SECOND
    assert [start(revision=r)[0].max_model_len for r in (None, "v2", SECOND)] == [512, 100, 100]
    with pytest.raises(StartupError, match="has no revision 'v3'"):
        start(revision="v3")


def test_a_push_during_the_start_does_not_mix_commits(hub, tmp_path):
    checkpoint = open_checkpoint(REPO)
    hub.commits[SECOND], hub.branches["main"] = tmp_path, SECOND
    load(checkpoint)
    assert all(FIRST in path for path in hub.requests if not path.endswith("/config.json"))


def test_gated_model_takes_the_users_token(hub, monkeypatch):
    hub.token = "hf_member"
    with pytest.raises(StartupError, match=r"is gated.*HF_TOKEN"):
        start()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert start()[0].vocab_size == 320


def test_unknown_repository(hub):
    with pytest.raises(StartupError, match="team/other is neither a folder nor a repository"):
        open_checkpoint("team/other")


@pytest.mark.parametrize("by_setting", [False, True])
def test_offline_with_a_cache_that_another_tool_filled(hub, tmp_path, monkeypatch, by_setting):
    start()
    shutil.rmtree(next(tmp_path.glob("cache/*/.no_exist")))
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", by_setting)
    assert start()[0].end_token_ids == (2,)
    next(tmp_path.glob("cache/*/snapshots/*/model.safetensors")).unlink()
    for revision in (None, "v2"):
        with pytest.raises(StartupError, match="is not cached, and the Hub cannot be reached"):
            start(revision=revision)


def test_timeouts_of_years_are_no_error(hub, folder, tmp_path):
    variables = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_OFFLINE": "0"}
    variables |= dict.fromkeys(["HF_HOME", "HF_HUB_CACHE"], str(tmp_path))
    variables |= dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1000000000")
    call = f"fetch({REPO!r}, None, 'config.json', None)"
    code = f"from gaudi_serve.models.hub import fetch; print({call})"
    path = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | variables, text=True
    )
    assert Path(path.strip()).read_text() == (folder / "config.json").read_text()
