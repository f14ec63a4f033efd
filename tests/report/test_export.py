import csv
import re

import pytest
from markdown_it import MarkdownIt

from llmbench.comparison.comparison import compare
from llmbench.report.comparison_view import comparison_page
from llmbench.report.grid import plain
from llmbench.report.markdown import markdown_of, write_markdown
from llmbench.report.run_view import run_page
from llmbench.report.spreadsheet import write_csv
from tests.report.saved_runs import HOSTILE, at_pace, failure, save_run, save_sweep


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


@pytest.mark.parametrize("prompt", ["You work for Acme's\nbilling team.", "你是一个机密的助手"])
def test_markdown_holds_no_prompt_and_none_of_a_servers_words(tmp_path, prompt):
    runs = []
    for job, system in enumerate(["Be as brief as you can", prompt]):
        records = [
            *at_pace(1, prompt=prompt, text="the reply"),
            failure(4, f"HTTP 500: cannot serve {prompt}"),
        ]
        settings = {"sampling.extra_body": {"system": system}, "slo.ttft_ms": 1000}
        command = ["+sampling.extra_body.system=" + system.replace(" ", "\\ ")]
        runs.append(save_run(tmp_path / str(job), records, settings, command=command))
    for page in (comparison_page(compare([run.folder for run in runs])), run_page(runs[1])):
        text = markdown_of(page)
        assert ("(failures)" in text, "extra_body.system=(text" in text) == (True, True)
        assert not re.search("Acme|billing|机密|brief|the reply|cannot serve", text)


def test_markdown_that_would_be_too_long_for_a_comment_ends_between_two_blocks(tmp_path):
    page = run_page(save_run(tmp_path, at_pace(1)))
    short = markdown_of(page, max_chars=700)
    assert len(short) <= 700 < len(markdown_of(page))
    assert markdown_of(page).startswith(short.removesuffix("report.html has the rest.\n"))


def test_markdown_keeps_settings_and_the_figures_that_a_schemas_pattern_resembles(tmp_path):
    schema = {"type": "object", "properties": {"n": {"pattern": "^[50-0]+$"}}}
    jobs = [
        ({"sampling.json_schema": schema, "sampling.extra_body": {"effort": effort}}, slowness)
        for effort, slowness in (("minimal", 1), ("thorough", 2))
    ]
    text = markdown_of(comparison_page(compare(save_sweep(tmp_path, jobs))))
    assert ("-50.0%" in text, "thorough" in text, "(text" in text) == (True, True, False)
