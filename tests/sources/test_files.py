import json

import pytest

from llmbench.config.workload import DatasetConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.sources.nested import MAX_NESTING
from llmbench.workloads.build import build_plan

CHAT = [{"role": "user", "content": "Hi"}]
LOG = [
    {"meta": {"sent.at": at}, "request": {"messages": CHAT}, "response": {"usage": {"in": 9, "out": at}}}
    for at in (1, 3)
]
ROWS = [{"prompt": "A"}, {"prompt": "B"}]


def prompts(path, **values):
    plan = build_plan(DatasetConfig(path=path, **values), 0)
    return [turn.prompt for turn in plan.turns()], " ".join(plan.source.notes)


def as_csv(rows):
    quoted = (
        ",".join('"{}"'.format(json.dumps(cell).replace('"', '""')) for cell in row.values()) for row in rows
    )
    return "\n".join([",".join(rows[0]), *quoted])


@pytest.mark.parametrize("spell", [list, as_csv])
def test_columns_take_paths_into_nested_json_and_into_json_in_a_cell(write, spell):
    path, time = write(spell(LOG)), {"time": "meta.sent.at"}
    lengths = time | {"input_len": "response.usage.in", "output_len": "response.usage.out"}
    plan = build_plan(TraceConfig(path=path, columns=lengths, time_unit="s"), 0)
    assert [(turn.at_s, turn.prompt.length, turn.max_tokens) for turn in plan.turns()] == [
        (0, 9, 1),
        (2, 9, 3),
    ]
    assert prompts(path, columns={"messages": "request.messages"})[0] == [CHAT, CHAT]
    for steps in ("request.messages[0].content", "request.messages.-1.content"):
        assert prompts(path, columns={"prompt": steps})[0] == ["Hi", "Hi"]
    with pytest.raises(UserError, match=r"columns\.prompt is 'request\.text', and .* has only meta, request"):
        prompts(path, columns={"prompt": "request.text"})


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("prompt,max_tokens\nA,1\nB,2\nTotal,3\n", "line 4 (a row of totals)"),
        ("id,prompt\n1,A\n2,B\nGrand total:,2\n\n", "line 4 (a row of totals)"),
        (
            "Here they are:\n```csv\nprompt\nA\nB\n```\nEnjoy, and goodbye.\n",
            "line 6 (the end of a code fence",
        ),
        ("prompt\nA\nprompt\nB\n", "line 3 (the header again)"),
        ("| prompt | category |\n|---|:---:|\n|A|x|\n|B|y|\n", "line 2 (a rule under the header)"),
    ],
)
def test_lines_that_are_not_data_are_left_out_with_a_note(write, text, note):
    read, notes = prompts(write(text))
    assert read == ["A", "B"]
    assert note in notes


def test_a_folder_of_files_is_refused_with_a_way_out(tmp_path):
    with pytest.raises(UserError, match="join its files"):
        prompts(str(tmp_path))


def test_a_space_after_each_separator_is_no_part_of_a_prompt(write):
    assert prompts(write('category, prompt\nx, A\ny, "B, C"\n'))[0] == ["A", "B, C"]
    assert prompts(write("category,prompt\nx, A\n"))[0] == [" A"]


def test_prompts_that_only_look_like_such_lines_are_kept(write):
    text = 'prompt\nTotal\n"Fix:\n```\nx\n```"\nSum 12 + 30\n'
    assert prompts(write(text))[0] == ["Total", "Fix:\n```\nx\n```", "Sum 12 + 30"]


@pytest.mark.parametrize("more", ["Total,30,3\n", "name,isl,osl\n"])
def test_a_table_of_lengths_loses_such_lines_too(write, more):
    plan = build_plan(TraceConfig(path=write("name,isl,osl\na,10,1\nb,20,2\n" + more), keep_times=False), 0)
    assert [turn.max_tokens for turn in plan.turns()] == [1, 2]
    assert "line 4" in plan.source.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps({"data": ROWS, "meta": {"page": 1}}, indent=2),
        "\n".join(json.dumps({"data": [row]}) for row in ROWS),
    ],
)
def test_indented_objects_and_an_apis_pages_are_rows(write, text):
    assert prompts(write(text, "rows.json"))[0] == ["A", "B"]


@pytest.mark.parametrize("layout", ['{"prompt": "A", "x": %s}', '[{"prompt": "A", "x": %s}]', '{\n"x": %s}'])
@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 200_000])
def test_json_past_the_nesting_limit_is_refused_by_naming_the_limit(write, layout, depth):
    with pytest.raises(UserError, match="nested deeper than the limit of 200 levels"):
        prompts(write(layout % ("[" * depth + "]" * depth), "rows.json"))


def test_the_nesting_limit_holds_for_saved_plans_and_spares_what_is_within_it(write):
    def nested(depth):
        return json.loads("[" * depth + "]" * depth)

    assert prompts(write([{"prompt": "[" * 999, "x": nested(MAX_NESTING - 1)}]))[0] == ["[" * 999]
    turn = {"prompt": [{"role": "user", "content": nested(MAX_NESTING)}], "max_tokens": 1}
    lines = [{"llmbench_trace": 1, "endpoint": "chat"}, {"id": "a", "turns": [turn]}]
    with pytest.raises(UserError, match="line 2: the JSON is nested deeper"):
        build_plan(TraceConfig(path=write(lines)), 0)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_real_text_that_is_not_utf_8_is_refused_and_not_sent_mangled(write, encoding):
    path = write(("Déjà vu au café. " * 100).encode(encoding), "book.txt")
    with pytest.raises(UserError, match="not UTF-8"):
        build_plan(TraceConfig(text=path), 0)
