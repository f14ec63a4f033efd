"""`llmbench profile`: from a server over HTTP, from saved data, and with bad input."""

import json
import shlex

import pytest

import llmbench as api
from llmbench.predict import loads
from llmbench.predict.profile import read_profile
from llmbench.runner.profiling import told_limits
from tests.commands import attached, llmbench
from tests.predict.scripted_servers import exact_profile, linear_model
from tests.queueing import Model, Queueing, open_loop

SERVER = Model(slots=4, prefill_s=0.0002)
SHAPE = {"input_len": (40, 200), "output_len": (10, 30)}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(records, timed=lambda row: True):
    for row, each in enumerate(sorted(records, key=lambda each: each.sent_s)):
        latencies = [f"{each.ttft_ms:.1f}", f"{each.e2el_ms:.1f}"] if timed(row) else ["", ""]
        yield [f"{each.sent_s:.4f}", str(each.prompt_tokens), str(each.output_tokens), *latencies]


def write_table(path, rows, header="at_s,input_tokens,output_tokens,ttft_ms,e2el_ms"):
    path.write_text("\n".join([header, *map(",".join, rows)]))
    return path


def test_the_first_third_of_a_table_predicts_the_rest(tmp_path):
    records = open_loop(SERVER, 3.2, 60, **SHAPE)
    table = write_table(tmp_path / "day.csv", rows_of(records, lambda row: row < len(records) / 3))
    made = llmbench("profile", "--from", table, "--limits", "requests=4", "--output", "new/a.json")
    assert made.status == 0, made.err
    assert "the limit of 4 running requests comes first" in " ".join(made.out.split())
    assert "Predicted against measured" in (tmp_path / "new/a.html").read_text()
    assert f"llmbench profile --from {table} --limits requests=4 --output new/a.json" in made.out
    engine = ["engine=predicted", "engine.profile=new/a.json", "mlflow.enabled=false"]
    run = llmbench(*engine, "workload=trace", f"workload.path={table}", folder=tmp_path / "run")
    truth_ms = sum(each.e2el_ms for each in records) / len(records)
    assert run.summary["mean_e2el_ms"] == pytest.approx(truth_ms, rel=0.03)
    assert "To confirm it, run: llmbench engine=vllm engine.url=URL " in run.out
    assert "is a prediction" in llmbench("profile", "--from", run.folder).err


def test_a_refusal_is_saved_and_exits_with_1_and_the_earlier_profile_is_kept(tmp_path):
    halves = [each for seed in (1, 2) for each in open_loop(SERVER, 3, 15, seed=seed, **SHAPE)]
    table = write_table(tmp_path / "two.csv", rows_of(halves), "at_s,input_tokens,output_tokens,first,all")
    (earlier := exact_profile(linear_model())).write(tmp_path / "profile.json")
    columns = ["+workload.columns.ttft_ms=first", "+workload.columns.e2el_ms=all"]
    made = llmbench("profile", "--limits", "requests=4", "--from", table, *columns)
    assert (made.status, "gives no prediction" in made.out) == (1, True)
    assert "--replicas" in read_profile(tmp_path / "profile.json").refusal
    assert read_profile(tmp_path / "profile.json.earlier") == earlier


def test_a_long_recording_is_fitted_by_its_excerpts(tmp_path, monkeypatch):
    monkeypatch.setattr(loads, "EXCERPT_REQUESTS", 40)
    table = write_table(tmp_path / "day.csv", rows_of(open_loop(SERVER, 2.5, 400, **SHAPE)))
    profile = api.profile(saved=table, limits={"requests": 4}, quiet=True)
    assert (profile.ok, profile.data["requests"] <= 160) == (True, True)
    assert read_profile(profile.path).model.costs.decode_step_s(4, 100) == pytest.approx(0.054, rel=0.02)


@pytest.mark.slow
def test_a_server_is_profiled_over_http_and_the_printed_run_gives_the_error(tmp_path):
    """A busy machine may spoil the fit, so this asserts what was sent and saved, and no figure."""
    shape = ["workload=poisson", "workload.input_len=[20,60]", "workload.output_len=[4,8]"]
    with Queueing(Model(slots=2, step_s=0.004, prefix_cache=True)) as server:
        made = llmbench("profile", *attached(server), "+client.headers.Key=hush", *shape, "--budget-s", "1")
        assert made.status in (0, 1), made.err
        saved = json.loads(text := (tmp_path / "profile.json").read_text())
        assert (saved["prefix_cache"], saved["server"]["model"], len(saved["trials"])) == (
            True,
            "queueing",
            3,
        )
        assert saved["range"]["prompt_tokens"] > 120
        assert "hush" not in text

        saved["server"]["arguments"].pop()  # the header, whose value is masked
        usable = exact_profile(linear_model(0.004, requests=2), server=saved["server"])
        usable.write(tmp_path / "profile.json")
        load = [*shape, "workload.rate=40", "workload.num_prompts=40", "mlflow.enabled=false"]
        predicted = llmbench("engine=predicted", "engine.profile=profile.json", *load, folder=tmp_path / "p")
        confirm = shlex.split(predicted.out.partition("To confirm it, run: ")[2].splitlines()[0])
        real = llmbench(*confirm[1:], folder=tmp_path / "real")
    assert real.summary["plan_hash"] == predicted.summary["plan_hash"]
    errors = json.loads(llmbench("compare", real.folder, predicted.folder, "--json").out)["prediction_errors"]
    error_pct = 100 * (predicted.summary["median_ttft_ms"] / real.summary["median_ttft_ms"] - 1)
    assert (errors[0]["metric"], errors[0]["error_pct"]) == ("median_ttft_ms", pytest.approx(error_pct))
    assert (
        f"error is {error_pct:+.1f}% in median TTFT" in llmbench("compare", predicted.folder, real.folder).out
    )
    assert llmbench("compare", real.folder, predicted.folder, "--gate", "median_ttft_ms:1000").status == 3

    again = api.profile(saved=real.folder, output="again.json", quiet=True).data
    assert (again["requests"], again["server"]["arguments"][1]) == (40, saved["server"]["arguments"][1])


def test_limits_are_read_from_what_a_server_tells_and_from_its_launch_flags():
    settings = {"max_batch": 48, "prefill_chunk_tokens": -1, "kv_cache_tokens": 9000}
    assert told_limits(settings, []) == {"requests": 48, "kv": 9000}
    assert told_limits({}, ["--max-num-batched-tokens=4096"]) == {"budget": 4096}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--from lengths.csv", "has no column e2el_ms"),
        ("--from missing.csv", "no file or folder missing.csv"),
        ("--from lengths.csv --limits requests=many", "--limits takes whole numbers"),
        ("--from lengths.csv --limits request=4", "Did you mean requests?"),
        ("--from lengths.csv --limits kv=0", "The limit kv must be"),
        ("--from lengths.csv --output lengths.csv", "exists already, and is no profile"),
        ("--from lengths.csv --output lengths.csv/a.json", "cannot be written"),
        ("--replicas 2", "needs --from"),
        ("engine=predicted engine.profile=a.json", "one real replica"),
        ("engine=vllm workload=poisson workload.endpoint=embeddings", "text generation alone"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(tmp_path, arguments, message):
    write_table(tmp_path / "lengths.csv", [["0", "5", "5"]], "at_s,input_tokens,output_tokens")
    made = llmbench("profile", *arguments.split())
    assert made.status == 2
    assert message in made.err
