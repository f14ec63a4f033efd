import hashlib
import os
import socket
from collections import Counter
from pathlib import Path

import pytest

from llmbench.config.workload import SPEC_BENCH_GROUPS, SpecBenchConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.sources import downloads
from llmbench.workloads.build import build_plan
from llmbench.workloads.spec_bench import SAMPLE_PATH

QUESTION = b'{"question_id": 1, "category": "qa", "turns": ["Why?"]}\n'


def labels(plan):
    return Counter(each.category for each in plan.conversations)


def test_the_official_file_has_480_questions_and_560_requests(real_file):
    path = real_file("question.jsonl")
    plan = build_plan(SpecBenchConfig(path=path, num_prompts=0, require_official=True), 0)
    assert (len(plan.conversations), plan.num_requests) == (480, 560)
    assert (plan.source.name, plan.source.warnings) == ("Spec-Bench", {})
    assert build_plan(SpecBenchConfig(path=path, num_prompts=-1, max_turns=1), 0).num_requests == 480


def test_the_sample_has_four_questions_for_each_label_and_two_turns_in_mt_bench():
    plan = build_plan(SpecBenchConfig(num_prompts=0), 0)
    assert labels(plan) == dict.fromkeys(SPEC_BENCH_GROUPS, 4)
    for each in plan.conversations:
        assert len(each.turns) == (2 if SPEC_BENCH_GROUPS[each.category] == "mt_bench" else 1)


@pytest.mark.parametrize("path", [None, str(SAMPLE_PATH)])
def test_the_sample_is_never_taken_for_spec_bench(path):
    source = build_plan(SpecBenchConfig(path=path), 0).source
    assert "not Spec-Bench" in source.name
    assert "NOT Spec-Bench" in source.warnings["sample_data"]
    assert source.digest == hashlib.sha256(SAMPLE_PATH.read_bytes()).hexdigest()
    with pytest.raises(UserError, match=r"not cached|not the official"):
        build_plan(SpecBenchConfig(path=path, require_official=True), 0)


@pytest.mark.parametrize("count", [1, 7, 12, 20])
def test_a_subset_is_spread_evenly_over_the_six_groups(count):
    plan = build_plan(SpecBenchConfig(num_prompts=count), count)
    groups = Counter(SPEC_BENCH_GROUPS[each.category] for each in plan.conversations)
    assert groups.total() == count
    assert len(groups) == min(count, 6)
    assert max(groups.values()) - min(groups.values()) <= 1


def test_the_default_is_a_seeded_dozen_and_says_how_to_get_all():
    plan = build_plan(SpecBenchConfig(), 0)
    assert len(plan.conversations) == 12
    assert "workload.num_prompts=0" in plan.source.notes[0]
    assert (
        plan.digest()
        == build_plan(SpecBenchConfig(), 0).digest()
        != build_plan(SpecBenchConfig(), 1).digest()
    )


def test_categories_select_labels_or_the_mt_bench_group():
    assert labels(build_plan(SpecBenchConfig(category=["qa", "math"]), 0)) == {"qa": 4, "math": 4}
    assert set(labels(build_plan(SpecBenchConfig(category="mt_bench", num_prompts=8), 0)).values()) == {1}


def test_asking_for_more_than_there_are_repeats_nothing_and_says_so():
    plan = build_plan(SpecBenchConfig(category="qa", num_prompts=9), 0)
    assert (plan.num_requests, "fewer_prompts" in plan.source.warnings) == (4, True)


def test_another_file_is_checked_by_its_own_rows(write):
    with pytest.raises(UserError, match="Valid: qa"):
        build_plan(SpecBenchConfig(path=write(QUESTION), category="rag"), 0)
    with pytest.raises(UserError, match="line 2, field turns"):
        build_plan(SpecBenchConfig(path=write(QUESTION + b'{"turns": "Why?"}')), 0)


@pytest.fixture
def official(file_server, monkeypatch):
    served = file_server.folder / "question.jsonl"
    served.write_bytes(QUESTION)
    pinned = downloads.PublicFile(f"{file_server.url}/question.jsonl", hashlib.sha256(QUESTION).hexdigest())
    monkeypatch.setattr(downloads, "SPEC_BENCH", pinned)
    return served


@pytest.mark.usefixtures("official")
def test_the_file_is_downloaded_once_into_the_data_folder(file_server, tmp_path):
    sources = [build_plan(SpecBenchConfig(), 0).source for _ in range(2)]
    assert [each.name for each in sources] == ["Spec-Bench"] * 2
    assert sources[0].location == str(tmp_path / "data" / "question.jsonl")
    assert file_server.paths == ["/question.jsonl"]


@pytest.mark.usefixtures("official")
def test_a_read_only_data_folder_sends_the_download_to_the_users_cache(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    access = os.access  # permissions alone would not bind root
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "data" and access(path, mode))
    assert build_plan(SpecBenchConfig(), 0).source.location == str(tmp_path / "cache/llmbench/question.jsonl")


def test_a_download_with_another_hash_is_not_kept(official, tmp_path):
    official.write_bytes(b"<html>Sign in to this network</html>")
    assert "SHA-256" in build_plan(SpecBenchConfig(), 0).source.warnings["sample_data"]
    assert not list((tmp_path / "data").iterdir())


@pytest.mark.usefixtures("official")
def test_a_cached_file_with_another_hash_is_refused_and_left_alone(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/question.jsonl").write_text("mine")
    with pytest.raises(UserError, match="not the pinned file"):
        build_plan(SpecBenchConfig(), 0)
    assert (tmp_path / "data/question.jsonl").read_text() == "mine"


@pytest.mark.usefixtures("file_server")
@pytest.mark.parametrize("accepts", [False, True])
def test_a_host_that_refuses_or_never_answers_gives_the_sample(monkeypatch, accepts):
    monkeypatch.setattr(downloads, "READ_TIMEOUT_S", 0.1)
    with socket.socket() as host:
        host.bind(("127.0.0.1", 0))
        if accepts:
            host.listen()
        url = f"http://127.0.0.1:{host.getsockname()[1]}/question.jsonl"
        monkeypatch.setattr(downloads, "SPEC_BENCH", downloads.PublicFile(url, "0" * 64))
        assert url in build_plan(SpecBenchConfig(), 0).source.warnings["sample_data"]


def test_a_public_trace_is_downloaded_by_name(file_server, monkeypatch):
    (file_server.folder / "day.csv").write_text("time_s,isl,osl\n0,5,6\n")
    traces = {name: downloads.PublicFile(f"{file_server.url}/{name}.csv") for name in ("day", "gone")}
    monkeypatch.setattr(downloads, "PUBLIC_TRACES", traces)
    assert build_plan(TraceConfig(source="day"), 0).source.name == "day"
    with pytest.raises(UserError, match="404"):
        build_plan(TraceConfig(source="gone"), 0)
    with pytest.raises(UserError, match="Valid: day, gone"):
        build_plan(TraceConfig(source="week"), 0)
