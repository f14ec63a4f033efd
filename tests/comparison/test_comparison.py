import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from llmbench.comparison.comparison import MAIN_METRICS, _find_changes, compare
from llmbench.comparison.matchups import Matchup
from llmbench.comparison.variants import Repeats, SavedRun
from llmbench.config.run import with_defaults
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.records import Acceptance
from llmbench.core.run_folder import RunFolder
from llmbench.measure.summary import Summary
from llmbench.report.comparison_view import answer
from tests.comparison.saved import find_runs, regressions
from tests.report.saved_runs import at_pace, failure, record, save_run, save_sweep

PENALTY = "sampling.frequency_penalty"
NOISE = (1.0, 1.01, 0.99)


def penalty_sweep(path, slowness, repeats=3):
    jobs = [
        ({"repeat": repeat, PENALTY: penalty}, NOISE[repeat - bool(penalty)] * factor)
        for repeat in range(repeats)
        for penalty, factor in ((0.0, 1), (0.5, slowness))
    ]
    return save_sweep(path, jobs)


def verdicts(comparison):
    return {change.verdict for change in comparison.comparisons}


def warnings(comparison):
    return {warning.name: warning.message for warning in comparison.warnings}


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    """Sweeps in which each run's five metrics have their own 2% noise."""
    provenance = save_run(tmp_path_factory.mktemp("run"), at_pace(1)).provenance

    def run(repeat, values):
        made = SavedRun(RunFolder(Path(f"repeat-{repeat}")))
        vars(made).update(config=with_defaults({"repeat": repeat}), provenance=provenance)
        vars(made)["summary"] = Summary(zip(MAIN_METRICS, values, strict=True), partial=False, checks=[])
        return made

    def sweeps(count, factors, repeats):
        for noises in np.random.default_rng(0).normal(100, 2, (count, len(factors), repeats, 5)):
            baseline, *others = (
                Repeats(f"seed={seed}", {}, [run(*each) for each in enumerate((factor * own).tolist())])
                for seed, (factor, own) in enumerate(zip(factors, noises, strict=True))
            )
            matchups, nothing = [Matchup(baseline, each) for each in others], [()] * len(others)
            yield _find_changes(matchups, dict.fromkeys(MAIN_METRICS), [], nothing, nothing)

    return sweeps


@pytest.mark.parametrize(("variants", "repeats"), [(2, 2), (2, 5), (4, 3)])
def test_identical_variants_get_a_verdict_in_at_most_one_sweep_of_twenty(simulate, variants, repeats):
    sweeps = list(simulate(200, [1] * variants, repeats))
    assert len(sweeps[0]) == 5 * (variants - 1)
    false_alarms = sum(any(change.verdict != "no_clear_difference" for change in each) for each in sweeps)
    assert false_alarms / 200 <= 0.05 + 2 * 0.0154  # two standard errors


def test_a_tenth_of_change_is_found_with_five_repeats(simulate):
    changes = [change for sweep in simulate(50, [1, 1.1, 0.9], 5) for change in sweep]
    found = [
        change.verdict
        == ("better" if (change.variant == "seed=1") != change.metric.endswith("_ms") else "worse")
        for change in changes
    ]
    assert np.mean(found) >= 0.9


def test_a_slower_variant_is_worse_by_its_signed_change(tmp_path):
    comparison = compare(penalty_sweep(tmp_path, 1.25), [PENALTY, "repeat"])
    assert [(each.label, len(each.runs)) for each in comparison.variants] == [
        ("frequency_penalty=0", 3),
        ("frequency_penalty=0.5", 3),
    ]
    assert comparison.differing == {PENALTY: ["0", "0.5"]}
    assert comparison.warnings == comparison.speedups == []
    saved = json.loads(msgspec.json.encode(comparison))
    assert saved["format"] == 1
    assert {
        each["metric"]: (round(each["change_pct"], 6), each["verdict"]) for each in saved["comparisons"]
    } == {
        "output_throughput": (-20, "worse"),
        **dict.fromkeys(("median_ttft_ms", "median_tpot_ms", "median_e2el_ms"), (25, "worse")),
    }
    assert all(each.low_pct < each.change_pct < each.high_pct for each in comparison.comparisons)
    assert len(regressions(comparison)) == 4


@pytest.mark.parametrize(
    ("slowness", "repeats", "verdict", "regressed"),
    [
        (0.8, 3, "better", 0),
        (1.01, 3, "no_clear_difference", 0),
        (0.8, 1, "needs_repeats", 0),
        (1.25, 1, "needs_repeats", 0),
    ],
)
def test_verdicts_and_what_counts_as_a_regression(tmp_path, slowness, repeats, verdict, regressed):
    comparison = compare(penalty_sweep(tmp_path, slowness, repeats))
    assert verdicts(comparison) == {verdict}
    assert len(regressions(comparison)) == regressed


def test_a_run_named_twice_or_copied_is_no_repeat(tmp_path):
    penalty_sweep(tmp_path / "sweep", 2, repeats=1)
    shutil.copytree(tmp_path / "sweep", tmp_path / "copy")
    runs = find_runs([tmp_path / "sweep", tmp_path / "sweep" / "0", tmp_path / "copy"])
    assert verdicts(compare(runs)) == {"needs_repeats"}


def test_one_config_run_anew_is_compared_by_its_folders(tmp_path):
    for name, slowness in (("before", 1), ("after", 2)):
        save_sweep(
            tmp_path / name, [({"repeat": repeat}, slowness * each) for repeat, each in enumerate(NOISE)]
        )
    comparison = compare(find_runs([tmp_path / "before", tmp_path / "after"]))
    assert [variant.label for variant in comparison.variants] == ["before", "after"]
    assert verdicts(comparison) == {"worse"}
    assert compare(find_runs([tmp_path / "before"])).comparisons == []


@pytest.mark.parametrize(
    ("extra", "states", "verdict", "warning"),
    [
        ([failure(0)], ["finished"] * 3, "no_clear_difference", "failures"),
        ([], ["finished", "finished", "running"], "no_clear_difference", "partial"),
        ([], ["killed"] * 3, "needs_repeats", "partial"),
    ],
)
def test_failures_and_partial_runs_never_earn_better(tmp_path, extra, states, verdict, warning):
    runs = penalty_sweep(tmp_path, 0.5)
    for repeat, state in enumerate(states):
        records = at_pace(0.5 * NOISE[repeat]) + extra
        runs[2 * repeat + 1].summary_path.unlink()
        save_run(runs[2 * repeat + 1].path, records, {"repeat": repeat, PENALTY: 0.5}, state=state)
    comparison = compare(runs)
    assert verdicts(comparison) == {verdict}
    assert all(change.caveat for change in comparison.comparisons)
    assert "frequency_penalty=0.5" in warnings(comparison)[warning]


def test_a_variant_with_no_good_request_is_a_regression(tmp_path):
    runs = penalty_sweep(tmp_path, 1)
    for repeat in range(3):
        save_run(runs[2 * repeat + 1].path, [failure(0)], {"repeat": repeat, PENALTY: 0.5})
    (change,) = regressions(compare(runs))
    assert (change.metric, change.change_pct, change.verdict) == ("output_throughput", -100, "worse")


def test_goodput_from_zero_is_better_by_no_percentage(tmp_path):
    jobs = [
        ({"repeat": repeat, "slo.ttft_ms": 80, PENALTY: penalty}, noise * factor)
        for repeat, noise in enumerate(NOISE)
        for penalty, factor in ((0, 1), (1, 0.5))
    ]
    change = compare(save_sweep(tmp_path, jobs)).comparisons[-1]
    assert (change.metric, change.change_pct, change.verdict) == ("request_goodput", None, "better")


@pytest.mark.parametrize(
    ("fields", "provenance", "warning", "explained_by"),
    [
        ({}, {"plan_hash": "other"}, "plan", "workload.num_prompts"),
        ({}, {"data": {"name": "sample"}}, "data", "workload.path"),
        ({}, {"hardware": {"cpu": "many cores"}}, "hardware", "engine/gpu"),
        ({}, {"engine": {"name": "embedded", "model": "tiny", "version": "2"}}, "server", "engine"),
        ({}, {"logit_bias": {"size": 1, "digest": "aa"}}, "logit_bias", "sampling.logit_bias_file"),
        ({"tokens": 8}, {}, "mean_output_tokens", "workload.output_len"),
        ({"cached_tokens": 10}, {}, "cached_token_share", "workload.prefix_len"),
        (
            {"acceptance": Acceptance(8, 6, 4)},
            {},
            "spec_decode_acceptance_length",
            "engine.speculative.num_tokens",
        ),
        ({}, {"checks": [Check("warm_cache", "Warm.")]}, "warm_cache", None),
    ],
)
def test_what_differs_and_was_not_swept_is_a_warning(tmp_path, fields, provenance, warning, explained_by):
    usual = {"cached_tokens": 0, "acceptance": Acceptance(8, 2, 4)}
    runs = [
        save_run(tmp_path / "a", at_pace(1, **usual)).folder,
        save_run(tmp_path / "b", at_pace(1, **usual | fields), {PENALTY: 1}, **provenance).folder,
    ]
    assert list(warnings(compare(runs, [PENALTY]))) == [warning]
    if explained_by:
        assert warnings(compare(runs, [PENALTY, explained_by])) == {}


def test_repeats_must_share_a_plan_whatever_was_swept(tmp_path):
    runs = [
        save_run(tmp_path / str(each), at_pace(1), {"repeat": each}, plan_hash=str(each)).folder
        for each in (0, 1)
    ]
    assert list(warnings(compare(runs, ["workload.path"]))) == ["plan"]


def test_an_open_loop_is_said_to_cap_throughput(tmp_path):
    runs = [
        save_run(tmp_path / str(each), at_pace(1), {PENALTY: each}, open_loop=True).folder for each in (0, 1)
    ]
    assert list(warnings(compare(runs))) == ["open_loop"]


def test_a_group_is_labelled_by_its_option_and_not_by_every_key(tmp_path):
    chat = {
        "sampling.temperature": 0.7,
        "sampling.top_p": 0.9,
        "engine.lora.name": "random",
        "engine.lora.rank": 8,
    }
    runs = [
        save_run(tmp_path / "a", at_pace(1), command=["hydra.run.dir=a"]).folder,
        save_run(tmp_path / "b", at_pace(1), chat, command=["sampling=chat", "engine/lora=random"]).folder,
    ]
    comparison = compare(runs)
    assert [each.label for each in comparison.variants] == [
        "sampling=unset lora=none",
        "sampling=chat lora=random",
    ]
    assert comparison.differing.keys() == chat.keys()


def test_speedup_is_the_ratio_of_mean_question_speeds(tmp_path):
    def run(name, seconds, last_text, settings):
        questions = [("a", 0, "writing"), ("a", 1, "writing"), ("b", 0, "math"), ("c", 0, "qa")]
        records = [
            record(0, 1000 * took, 0, 10, id=f"{question}/{turn}", conversation=question, category=category)
            for (question, turn, category), took in zip(questions, seconds, strict=True)
        ]
        records[-1].text = last_text
        lost = failure(9, category="rag") if settings else record(9, category="rag")
        return save_run(tmp_path / name, [*records, lost], settings).folder

    ngram = {"engine.speculative.method": "ngram"}
    runs = [
        run("none", [1, 3, 1, 2], "same", {}),  # 5, 10 and 5 tokens/s
        run("ngram", [0.5, 0.5, 1, 4], "other", ngram),  # 20, 10 and 2.5
        run("sampled", [1, 3, 1, 2], "same", ngram | {"sampling.temperature": 1}),
    ]
    greedy, sampled = compare(runs).speedups
    assert greedy.groups == pytest.approx({"mt_bench": 2, "qa": 0.5})
    assert (greedy.overall, greedy.equal_output_share) == pytest.approx((32.5 / 20, 0.75))
    assert (sampled.overall, sampled.equal_output_share) == (1, None)


def test_a_sweep_folder_gives_its_jobs_in_order_and_what_was_swept(tmp_path):
    for job in ("10", "2", ".engine"):
        save_run(tmp_path / job, at_pace(1), {"seed": job}, plan_hash=job)
    (tmp_path / "0").mkdir()
    (tmp_path / "sweep.json").write_text('{"swept": ["seed"]}')
    runs = find_runs([tmp_path])
    assert [run.path.name for run in runs] == ["2", "10"]
    assert list(warnings(compare(runs))) == ["lost_jobs"]
    assert "left no run" not in " ".join(answer(compare(runs)))  # the warning says it, once
    with pytest.raises(UserError, match="holds no run"):
        find_runs([tmp_path / "absent"])
