import json

import pytest

from llmbench.config.workload import DatasetConfig, PoissonConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.paths import TRACES_DIR
from llmbench.workloads.describe import PlanDescription

TOTALS = ("requests", "input_tokens", "output_tokens", "span_s")


def described(workload, get_tokenizer=lambda: pytest.fail("lengths need no tokenizer")):
    return json.loads(json.dumps(PlanDescription.of(workload, 0, get_tokenizer).figures(), allow_nan=False))


@pytest.mark.parametrize(
    ("name", "duration_s", "totals"),
    [
        ("AzureLLMInferenceTrace_conv.csv", None, [19_366, 22_361_870, 4_088_665, 3501.72]),
        ("AzureLLMInferenceTrace_conv.csv", 60, [191, 171_999, 44_229, 59.99]),
        ("conversation_trace.jsonl", None, [12_031, 144_793_823, 4_122_048, 3537.00]),
    ],
)
def test_the_real_traces_give_their_known_totals(real_file, name, duration_s, totals):
    figures = described(TraceConfig(path=real_file(name), duration_s=duration_s))
    assert [round(figures[key], 2) for key in TOTALS] == totals


def test_mooncakes_ideal_reuse_is_known_and_survives_scaling(real_file):
    path = real_file("conversation_trace.jsonl")
    assert round(described(TraceConfig(path=path))["ideal_prefix_reuse"], 4) == 0.3736
    scaled = described(TraceConfig(path=path, length_scale=0.01))
    assert scaled["ideal_prefix_reuse"] == pytest.approx(0.3736, abs=0.015)


def test_the_figures_of_a_small_trace_equal_those_worked_out_on_paper(write):
    figures = described(
        TraceConfig(path=write("time_s,isl,osl,category\n0,10,1,a\n.5,20,2,a\n1,60,3,b\n3,30,4,\n"))
    )
    assert [figures[key] for key in TOTALS] == [4, 120, 10, 3]
    assert (figures["mean_rate"], figures["peak_rate"], figures["burstiness"]) == (1, 2, 2)
    assert figures["input_len"] == {"mean": 30, "min": 10, "median": 20, "p90": 60, "p99": 60, "max": 60}
    assert figures["categories"] == {"a": 2, "b": 1}


def test_burstiness_is_on_the_scale_of_the_key():
    assert described(PoissonConfig(num_prompts=50_000, burstiness=0.5))["burstiness"] == pytest.approx(
        0.5, 0.05
    )
    assert described(PoissonConfig(rate=10, burstiness=float("inf")))["burstiness"] is None
    assert described(PoissonConfig(concurrency=2))["span_s"] is None


def test_text_is_counted_when_there_is_a_tokenizer(write, tokenizer):
    def missing():
        raise UserError("Set engine.tokenizer")

    workload = DatasetConfig(path=write("prompt\none two three\n"), endpoint="completions")
    assert described(workload, lambda: tokenizer)["input_tokens"] == 3
    assert described(workload, missing)["input_tokens"] is None


@pytest.mark.parametrize(
    ("workload", "name", "requests"),
    [
        (TraceConfig, "shared_prefixes.jsonl", 8),
        (TraceConfig, "saved_plan.jsonl", 6),
        (DatasetConfig, "prompts.jsonl", 5),
    ],
)
def test_the_shipped_examples_load(workload, name, requests, tokenizer):
    assert described(workload(path=str(TRACES_DIR / name)), lambda: tokenizer)["requests"] == requests
