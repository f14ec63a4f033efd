import csv

import pytest
from markdown_it import MarkdownIt

from llmbench.comparison.comparison import compare
from llmbench.report.comparison_view import comparison_page
from llmbench.report.grid import plain
from llmbench.report.markdown import write_markdown
from llmbench.report.spreadsheet import write_csv
from tests.report.saved_runs import HOSTILE, at_pace, save_run, save_sweep


def test_markdown_renders_foreign_text_as_text(tmp_path):
    text = HOSTILE + " [link](http://127.0.0.1/) *bold* _slanted_ `code`"
    runs = save_sweep(tmp_path, [({"sampling.stop": "a"}, 1), ({"sampling.stop": text}, 2)])
    write_markdown(comparison_page(compare(runs)), tmp_path / "out.md")
    tokens = MarkdownIt().enable("table").parse((tmp_path / "out.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    texts = [child.content for child in inline]
    assert {f"stop={plain(text)}", f"stop={plain(text)} against stop=a"} <= set(texts)
    assert {"-50.0%", "needs repeats"} <= set(texts)


def test_csv_keeps_numbers_as_numbers_and_formulas_as_text(tmp_path):
    runs = [
        save_run(tmp_path / name, at_pace(slowness)).folder for name, slowness in (("a", 1), ("=1+1,\x1b", 2))
    ]
    write_csv(compare(runs), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        first = next(csv.DictReader(file))
    assert (first["variant"], first["metric"], first["low_pct"]) == ("'=1+1,\\x1b", "output_throughput", "")
    assert float(first["change_pct"]) == pytest.approx(-50)
