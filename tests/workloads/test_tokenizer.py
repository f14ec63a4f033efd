import hashlib
import http.server
import threading
from pathlib import Path

import huggingface_hub.constants
import pytest

from llmbench.core.errors import UserError
from llmbench.workloads.tokenizer import load_tokenizer


@pytest.fixture
def mirror(llama_style_folder, tmp_path, monkeypatch):
    """A hub that serves one model's files, and answers a plain 404 to everything else, listings included."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.paths.append(self.path)
            name = self.path.removeprefix("/team/model/resolve/main/")
            content = server.files.get(name, b"")
            self.send_response(server.statuses.get(name, 200 if content else 404))
            if content:
                self.send_header("ETag", hashlib.sha256(content).hexdigest()[:40])
                self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.files = {each.name: each.read_bytes() for each in Path(llama_style_folder).iterdir()}
    server.paths, server.statuses = [], {}
    url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    yield server
    server.shutdown()
    server.server_close()


def test_a_mirror_that_cannot_list_files_fills_an_empty_cache(mirror):
    assert "generation" in load_tokenizer("team/model").chat_template
    mirror.paths.clear()
    assert "generation" in load_tokenizer("team/model").chat_template
    assert mirror.paths == []


def test_a_refused_chat_template_is_an_error_and_is_fetched_the_next_time(mirror):
    mirror.statuses["chat_template.jinja"] = 403
    with pytest.raises(UserError, match="Cannot load a tokenizer"):
        load_tokenizer("team/model")
    mirror.statuses.clear()
    assert "generation" in load_tokenizer("team/model").chat_template
