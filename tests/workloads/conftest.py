import functools
import http.server
import json
import os
import threading
from pathlib import Path

import pytest

from llmbench.workloads.tokenizer import load_tokenizer

DATA_DIR = os.environ.get("LLMBENCH_DATA_DIR")


@pytest.fixture(autouse=True)
def empty_offline_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMBENCH_OFFLINE", "1")
    monkeypatch.setenv("LLMBENCH_DATA_DIR", str(tmp_path / "data"))


@pytest.fixture
def real_file():
    def find(name):
        if DATA_DIR is None or not (Path(DATA_DIR) / name).is_file():
            pytest.skip(f"{name} is not in LLMBENCH_DATA_DIR")
        return str(Path(DATA_DIR) / name)

    return find


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes as they are, and a list as JSON Lines. Returns the path."""

    def save(content, name=None):
        path = tmp_path / (name or ("rows.jsonl" if isinstance(content, list) else "rows.csv"))
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def llama_style_folder(tmp_path_factory):
    """A SentencePiece-like tokenizer that adds a start token, with a template that writes one too."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

    from llmbench.workloads.spec_bench import SAMPLE_PATH

    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator([SAMPLE_PATH.read_text("utf-8").replace("\n", " "), "\n"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}\n{%- for message in messages %}\n  {% if message.role == 'assistant' %}\n"
        "{%- generation %}{{ message.content | tojson }}{% endgeneration %}{{ eos_token }}\n  {% else %}\n"
        "{{ message.role }}:\n{{ message.content | trim }}{{ eos_token }}\n  {% endif %}\n{% endfor %}\n"
        "{% if add_generation_prompt and tools is none %}assistant:{% endif %}"
    )
    return str(folder)


@pytest.fixture
def file_server(tmp_path, monkeypatch):
    """Serves its `folder` on loopback, and lifts the ban on downloads."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.paths.append(self.path)

    folder = tmp_path / "served"
    folder.mkdir()
    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    server.folder, server.paths, server.url = folder, [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.delenv("LLMBENCH_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()
