from base64 import b64encode

import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from llmbench.config.workload import DatasetConfig
from llmbench.core.errors import UserError
from llmbench.workloads.build import build_plan

TEXT = {"type": "text", "text": "What is it?"}


@pytest.fixture
def picture(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "red.png")
    url = "data:image/png;base64," + b64encode((tmp_path / "red.png").read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def content(path):
    return build_plan(DatasetConfig(path=str(path)), 0).conversations[0].turns[0].prompt[0]["content"]


def asking(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def test_files_and_data_urls_become_parts_of_the_message(write, picture):
    for row in (
        {"prompt": "What is it?", "image": "red.png"},
        {"prompt": "What is it?", "images": [picture["image_url"]["url"]]},
        {"conversations": [{"from": "human", "value": "<image>\nWhat is it?"}], "image": "red.png"},
        asking({"type": "image_url", "image_url": {"url": "red.png"}}, TEXT),
        asking({"type": "image"}, TEXT) | {"images": ["red.png"]},
        asking(picture, TEXT),
    ):
        assert content(write([row])) == [picture, TEXT], row


def test_parquet_holds_an_images_bytes(tmp_path, picture):
    row = {
        "question": "What is it?",
        "image": {"bytes": (tmp_path / "red.png").read_bytes(), "path": "gone.png"},
    }
    pyarrow.parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    assert content(tmp_path / "rows.parquet") == [picture, TEXT]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"prompt": "Hi", "image": "absent.png"},
            r"line 1, field image: cannot read the image .*absent\.png",
        ),
        ({"prompt": "Hi", "image": "rows.jsonl"}, "is not a PNG"),
        (asking({"type": "image"}), "more places for an image than images"),
    ],
)
def test_what_is_not_an_image_is_never_sent(write, row, message):
    with pytest.raises(UserError, match=message):
        content(write([row]))
