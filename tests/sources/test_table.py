import bz2
import gzip
import json
import lzma
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.parquet
import pytest

from llmbench.config.workload import DatasetConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.sources import files
from llmbench.workloads.build import build_plan

HEADER = "time_s,input_length,output_length\n"
CLEAN = HEADER + "10,100,5\n10.25,2048,6\n11.5,300,7\n"
EXPECTED = [(0, 100, 5), (0.25, 2048, 6), (1.5, 300, 7)]
RECORDS = [{"time_s": at_s, "input_length": length, "output_length": out} for at_s, length, out in EXPECTED]


def plan_of(path, **values):
    return build_plan(TraceConfig(path=path, **values), 0)


def rows(path, **values):
    turns = [each.turns[0] for each in plan_of(path, **values).conversations]
    return [(turn.at_s, turn.prompt.length, turn.max_tokens) for turn in turns]


def offsets(path, **values):
    return [row[0] for row in rows(path, **values)]


def dated(*times):
    return "timestamp;input_length;output_length\n" + "".join(f"{time};1;1\n" for time in times)


def test_azure_2023_keeps_all_seven_fraction_digits(write):
    path = write(
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
        "2023-01-02 03:04:05.0000001,10,2\r\n2023-01-02 03:04:06.0000004,20,3"
    )
    assert rows(path) == [(0, 10, 2), (1.0000003, 20, 3)]
    assert (plan_of(path).source.format, plan_of(path).source.time_unit) == ("azure", "date and time")


def test_azure_2024_has_zones_and_sometimes_no_fraction(write):
    path = write(
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n"
        "2024-01-02 00:00:00.500000+00:00,1,10,2\n2024-01-02 00:00:02+00:00,0,20,3\n"
    )
    assert rows(path) == [(0, 10, 2), (1.5, 20, 3)]
    assert "Images are not sent" in " ".join(plan_of(path).source.notes)


@pytest.mark.parametrize(("more_names", "more"), [("", ""), ("Session ID,Elapsed time,", ",9,")])
def test_burstgpt_counts_and_leaves_out_its_failures(write, more_names, more):
    path = write(
        f"Timestamp,{more_names}Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        f"700.0,{more}ChatGPT,10,2,12,API log\n701.0,{more}GPT-4,9,0,9,API log\n705.0,{more}GPT-4,20,3,23,API log\n"
    )
    source = plan_of(path).source
    assert rows(path) == [(0, 10, 2), (5, 20, 3)]
    assert (source.format, source.time_unit) == ("burstgpt", "s")
    assert "Left out 1 of 3 rows" in source.notes[0]
    assert rows(path, category="GPT-4") == [(0, 20, 3)]


@pytest.mark.parametrize(
    ("more", "name", "last_s", "block_size"),
    [({}, "mooncake", 0.002, 512), ({"chat_id": 1, "parent_chat_id": -1}, "bailian", 2, 16)],
)
def test_mooncake_and_bailian_share_names_but_not_units(write, more, name, last_s, block_size):
    row = {"input_length": 16, "output_length": 2, "hash_ids": [4]} | more
    plan = plan_of(write([row | {"timestamp": 1}, row | {"timestamp": 3}]))
    last = plan.conversations[1].turns[0]
    assert (plan.source.format, last.at_s, last.prompt.block_size) == (name, last_s, block_size)
    assert plan.source.ideal_prefix_reuse == 0.5


def test_rows_at_1_2_9_and_11_ms_start_at_0_1_8_and_10_ms(write):
    assert offsets(write(dated(1, 2, 9, 11)), time_unit="ms") == [0, 0.001, 0.008, 0.010]


def test_a_unit_is_read_from_the_name_or_an_epoch_and_never_guessed(write):
    assert offsets(write("Arrival time (ms),ISL,OSL\n5,1,1\n30,1,1\n")) == [0, 0.025]
    assert offsets(write(dated(1700000000.001, 1700000000.003))) == [0, 0.002]
    assert offsets(write(dated(1700000000001, 1700000000003))) == [0, 0.002]
    assert offsets(write(dated(1700000000000000001, 1700000000000000003))) == [0, 2e-9]
    with pytest.raises(UserError, match=r"workload\.time_unit"):
        plan_of(write(dated(0, 1500)))


def test_keys_map_other_column_names(write):
    path = write("t0,n_in,n_out\n0,4,5\n")
    columns = {"time": "t0", "input_len": "n_in", "output_len": "n_out"}
    assert rows(path, columns=columns, time_unit="s") == [(0, 4, 5)]
    with pytest.raises(UserError, match=r"workload\.columns\.time is 'when'.*t0, n_in"):
        plan_of(path, columns=columns | {"time": "when"})


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("2048", "2.048"),
        CLEAN.replace("2048", '"2,048"'),
        CLEAN.replace("300", "300.0"),
        CLEAN.replace(HEADER, " TIME (s),Input Length ,OutputLength\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("\n", "\n  \n"),
        CLEAN.replace("\n", ",,\n"),
        'Traffic, by "time"\n\nExported;today\n' + CLEAN,
        "output_length,input_length,time_s\n7,300,11.5\n5,100,10\n6,2048,10.25\n",
        json.dumps(RECORDS, indent=1),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_plan(write, text):
    assert rows(write(text)) == EXPECTED


COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_container_works_compressed(write, suffix):
    parquet = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.Table.from_pylist(RECORDS), parquet)
    lines = "\n".join(map(json.dumps, RECORDS)).encode()
    for name, data in {
        "csv": CLEAN.encode(),
        "jsonl": lines,
        "parquet": parquet.getvalue().to_pybytes(),
    }.items():
        assert rows(write(COMPRESSORS[suffix](data), f"rows.{name}{suffix}")) == EXPECTED


def test_parquet_has_its_own_times_and_lists(tmp_path):
    start = datetime(2024, 1, 1)
    times = [start, start + timedelta(milliseconds=250)]
    table = pa.table(
        {"timestamp": times, "input_length": [9, 9], "output_length": [1, 1], "hash_ids": [[7], [7]]}
    )
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    plan = plan_of(str(tmp_path / "rows.parquet"))
    assert (plan.conversations[1].turns[0].at_s, plan.source.ideal_prefix_reuse) == (0.25, 0.5)


@pytest.mark.parametrize(
    "times",
    [
        ("2024-03-12T23:59:59.5Z", "2024-03-13T00:00:01Z"),
        ("2024-03-12T23:59:59.5+00:00", "2024-03-13T01:00:01+01:00"),
        ("2024-03-12 23:59:59,500", "2024-03-13 00:00:01,000"),
        ("2024/03/12 23:59:59.5", "2024/03/13 00:00:01"),
        ("12/03/2024 23:59:59.5", "13/03/2024 00:00:01"),
        ("3/12/24 11:59:59.5 PM", "3/13/24 12:00:01 AM"),
        ("01.02.2024 23:59:59,5", "02.02.2024 00:00:01"),
        ("01/02/2024 10:59:59.5", "01/02/2024 11:00:01"),
        ("Tue, 12 Mar 2024 23:59:59.5 PST", "Wed, 13 Mar 2024 00:00:01 PST"),
        ("12/Mar/2024:23:59:59.5 +0000", "13/Mar/2024:00:00:01 +0000"),
        ("Sun Mar 31 2024 01:59:59.5 GMT+0100 (CET)", "Sun Mar 31 2024 03:00:01 GMT+0200 (CEST)"),
        ("10:59:59.5", "11:00:01"),
    ],
)
def test_other_date_spellings_give_the_same_offsets(write, times):
    assert offsets(write(dated(*times))) == [0, 1.5]


def test_a_date_and_a_time_in_two_columns_are_one_time(write):
    assert offsets(write("date,time,isl,osl\n2024-03-12,23:59:59,1,1\n2024-03-13,00:00:01,1,1\n")) == [0, 2]


def test_day_or_month_first_is_asked_only_when_it_matters(write):
    path = write(dated("01/02/2024 00:00", "02/02/2024 00:00"))
    with pytest.raises(UserError, match=r"line 3.*workload\.day_first"):
        plan_of(path)
    assert offsets(path, day_first=True) == [0, 86_400]
    assert offsets(path, day_first=False) == [0, 31 * 86_400]


def test_a_large_file_whose_spelling_changes_late_is_read_whole(write):
    read = rows(write(HEADER + "1,100,5\n" * 140_000 + "2.5,7.0,8\n"), start_s=1)
    assert read == [(0, 7, 8)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows under its header"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "Git LFS pointer"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode() + b"1,2,\xe9\n", "not UTF-8"),
        ("1,2,3\n", "no header"),
        ("time_s,input_length\n0,1\n", r"workload\.columns\.output_len"),
        ("when,input_length,output_length\n0,1,1\n", r"workload\.columns\.time"),
        ("prompt\nHello\n", "workload=dataset"),
        ("time_s,isl,osl,osl\n0,1,1,2\n", "two columns"),
        (
            "Title\n" + CLEAN + "\n12,many,3\n",
            r"rows\.csv, line 7, field input_length: 'many' is not a number",
        ),
        (CLEAN + "12,,3\n", "line 5, field input_length: has no value"),
        (CLEAN + "12,4\n", "line 5, field output_length: has no value"),
        (CLEAN + "12,4,5,6\n", "line 5: 4 values under 3"),
        (CLEAN + "12,-4,3\n", "line 5, field input_length"),
        (CLEAN + "12,4.5,3\n", "line 5, field input_length.*whole number"),
        (CLEAN + "12,99999999999999999999999,3\n", "line 5, field input_length.*limit of 10,000,000"),
        (CLEAN + "nan,4,3\n", "line 5, field time_s"),
        (CLEAN + "1e12,4,3\n", "line 5, field time_s.*longer than a year"),
        (HEADER + "0,1.000,1\n", "decimals or thousands"),
        (HEADER + '"1,500",1,1\n', "decimals or thousands"),
        (dated("13/01/2024 10:00", "01/14/2024 10:00"), "day and month"),
        (HEADER + "0,5,0\n", "selection is empty"),
        ('time_s,isl,osl,category\n0,1,1,"open\n1,1,1,b\n', "line 2.*quotes"),
        (dated("15:46.7", "15:51.0"), "hours or minutes"),
        (dated("2024-03-12 10:00", "2024-13-45 10:00"), "line 3, field timestamp"),
        (dated("2024-03-10 01:00 PST", "2024-03-10 03:00 PDT"), "line 3.*zone"),
        ("time_s,isl,osl,hash_ids\n0,1,1,[1]\n", r"workload\.block_size"),
        ([RECORDS[0], RECORDS[1] | {"input_length": True}], "line 2, field input_length"),
        ([RECORDS[0], RECORDS[1] | {"input_length": [1]}], "line 2, field input_length"),
        ([RECORDS[0], RECORDS[1] | {"time_s": None}], "line 2, field time_s: has no value"),
        ("// exported today\n" + json.dumps(RECORDS[0]), "line 1: JSON is malformed"),
        (f"```json\n{json.dumps(RECORDS)}\n```", "line 1.*code fence"),
        (dated("45363.9999", "45364.0001"), "spreadsheet's count of days"),
        ([RECORDS[0], [1]], "line 2: Expected `object`"),
        (json.dumps(RECORDS[0]) + '\n{"time_s": ', "line 2"),
        ([{"timestamp": 0, "input_length": 64, "output_length": 1, "hash_ids": [1, 2, 3, 4]}], "block_size"),
    ],
)
def test_a_bad_file_says_what_is_wrong_and_where(write, content, message):
    with pytest.raises(UserError, match=message):
        plan_of(write(content))


def test_missing_cut_and_overlong_files_are_refused(write, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="No such file"):
        plan_of(str(tmp_path / "absent.csv"))
    with pytest.raises(UserError, match="Cannot read"):
        plan_of(write(gzip.compress((CLEAN + "12,1,1\n" * 50_000).encode())[:-9], "cut.csv.gz"))
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 100)
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        plan_of(write([RECORDS[0], {"padding": "x" * 200}]))


def test_sorting_keeps_ties_in_the_files_order(write):
    path = write(HEADER + "5,1,1\n0,2,1\n5,3,1\n5,4,1\n")
    assert rows(path) == [(0, 2, 1), (5, 1, 1), (5, 3, 1), (5, 4, 1)]
    assert "Sorted by time" in plan_of(path).source.notes[0]


def test_a_window_is_cut_in_the_traces_own_time_and_then_compressed(write):
    path = write(HEADER + "".join(f"{100 + second},{second + 1},1\n" for second in range(10)))
    assert rows(path, start_s=2, duration_s=3, speedup=4) == [(0, 3, 1), (0.25, 4, 1), (0.5, 5, 1)]
    assert offsets(path, num_prompts=3, rate=10) == pytest.approx([0, 0.1, 0.2])
    with pytest.raises(UserError, match=r"selection is empty.*spans 9\.000 s"):
        plan_of(path, start_s=60)


def test_a_trace_keeps_its_times_unless_told_otherwise(write):
    path = write(CLEAN)
    assert offsets(path, concurrency=2) == [0, 0.25, 1.5]
    assert offsets(path, concurrency=2, keep_times=False) == [None] * 3
    assert rows(path, concurrency=2, keep_times=False, start_s=1) == [(None, 300, 7)]
    assert offsets(path, burstiness=float("inf")) == [0, 0.75, 1.5]


def test_lengths_scale_down_to_no_less_than_one_token_or_are_replaced(write):
    assert rows(write(CLEAN), length_scale=0.01) == [(0, 1, 1), (0.25, 20, 1), (1.5, 3, 1)]
    assert rows(write(CLEAN), input_len=8, output_len=2)[1] == (0.25, 8, 2)


def test_a_table_that_mixes_endpoints_keeps_its_embeddings_rows(write):
    text = "time_s,endpoint,isl,osl\n0,/v1/chat/completions,40,5\n1,/v1/embeddings,9,\n2,/health,1,1\n3,chat,8,2\n"
    plan = plan_of(write(text))
    assert [(turn.at_s, turn.endpoint, turn.max_tokens) for turn in plan.turns()] == [
        (0, "chat", 5),
        (1, "embeddings", 0),
        (3, "chat", 2),
    ]
    assert plan.conversations[1].turns[0].inputs.length == 9
    assert "1 of 4 rows that go to an endpoint" in plan.source.notes[0]
    own_labels = plan_of(write("time_s,endpoint,isl,osl\n0,chat,4,1\n1,summaries,4,1\n"))
    assert (own_labels.num_requests, own_labels.endpoints) == (2, ["completions"])


def test_the_trace_workload_alone_runs_a_generated_example():
    plan = plan_of(None)
    assert (plan.num_requests, plan.endpoints[0]) == (24, "completions")
    assert "generated" in plan.source.name


@pytest.mark.parametrize(
    ("separator", "times", "counts", "expected"),
    [
        (";", ("0", "1,5"), ("1", "2"), [(0, 1), (1.5, 2)]),
        (";", ("0", "1,500"), ("1.200", "1.000"), [(0, 1200), (1.5, 1000)]),
        (";", ("0,5", "1.000,5"), ("7", "1.000"), [(0, 7), (1000, 1000)]),
        (";", ("0", "1 000,5"), ("1'200", "1\u202f000"), [(0, 1200), (1000.5, 1000)]),
        (",", ("0.5", "1,000.5"), ("1,000", "2,000"), [(0, 1000), (1000, 2000)]),
        (",", ("0", "1 000,500"), ("1 000,000", "5,000"), [(0, 1000), (1000.5, 5)]),
        (",", ("-1.500", "1.500"), ("1.000E+03", "2.0"), [(0, 1000), (3, 2)]),
        ("\t", ("0.5", "1,5"), ("1,000,000", "2,000"), [(0, 1_000_000), (1, 2000)]),
    ],
)
def test_decimal_marks_and_thousands_separators_are_told_apart(write, separator, times, counts, expected):
    lines = [
        ("time_s", "prompt_tokens", "osl", "prompt"),
        *((*row, "1", "Hi") for row in zip(times, counts, strict=True)),
    ]
    path = write("\n".join(separator.join(f'"{cell}"' for cell in line) for line in lines))
    assert [row[:2] for row in rows(path)] == expected
    as_text = build_plan(DatasetConfig(path=path), 0)
    assert [turn.at_s for turn in as_text.turns()] == [at_s for at_s, _ in expected]


def test_a_date_that_contradicts_day_first_is_refused(write):
    with pytest.raises(UserError, match=r"line 3.*day and month"):
        plan_of(write(dated("03/12/2024 10:00", "03/13/2024 10:00")), day_first=True)


def test_unix_seconds_under_mooncakes_names_are_not_taken_for_milliseconds(write):
    row = {"input_length": 16, "output_length": 2, "hash_ids": [4]}
    assert offsets(write([row | {"timestamp": 1700000000 + at_s} for at_s in (0, 60)])) == [0, 60]


def test_a_row_past_the_nesting_limit_is_refused_by_naming_the_limit(write):
    deep = '{"time_s": 1, "isl": 1, "osl": 1, "x": ' + "[" * 200_000 + "]" * 200_000 + "}"
    with pytest.raises(UserError, match="line 2: the JSON is nested deeper than the limit of 200 levels"):
        plan_of(write(json.dumps(RECORDS[0]) + "\n" + deep, "rows.jsonl"))
