import pytest

from llmbench.config.workload import DatasetConfig, PoissonConfig, SpecBenchConfig, TraceConfig
from llmbench.errors import UserError
from llmbench.workloads.build import build_plan
from llmbench.workloads.context import fit_context
from llmbench.workloads.prompts import PromptBuilder

TRACE = "time_s,isl,osl\n0,90,10\n1,91,10\n2,10,500\n3,500,500\n"


def fitted(workload, limit, tokenizer=None, truncate_prompt_tokens=None):
    return fit_context(build_plan(workload, 0), workload, limit, tokenizer, truncate_prompt_tokens)


def lengths(plan):
    return [(each.turns[0].prompt.length, each.turns[0].max_tokens) for each in plan.conversations]


def test_rows_past_the_context_stop_the_run_with_their_count(write):
    with pytest.raises(UserError, match=r"3 of 4 rows exceed the context of 100.*workload\.overflow"):
        fitted(TraceConfig(path=write(TRACE)), 100)


def test_they_can_be_skipped_or_truncated_and_the_run_says_so(write):
    skipped = fitted(TraceConfig(path=write(TRACE), overflow="skip"), 100)
    truncated = fitted(TraceConfig(path=write(TRACE), overflow="truncate"), 100)
    assert lengths(skipped) == [(90, 10)]
    assert lengths(truncated) == [(90, 10), (90, 10), (10, 90), (50, 50)]
    assert "3 of 4 rows exceed the context of 100 tokens and were skipped" in skipped.source.notes[-1]


def test_skipping_everything_is_an_error():
    with pytest.raises(UserError, match="selection is empty"):
        fitted(PoissonConfig(overflow="skip"), 10)


def test_an_unknown_context_or_the_servers_own_truncation_lets_rows_through():
    workload = PoissonConfig(num_prompts=1, input_len=500, output_len=10)
    assert lengths(fitted(workload, None)) == lengths(fitted(workload, 100, None, 90)) == [(500, 10)]


def test_846_mooncake_rows_exceed_32768_tokens(real_file):
    with pytest.raises(UserError, match="846 of 12,031 rows"):
        fitted(TraceConfig(path=real_file("conversation_trace.jsonl")), 32_768)


def test_text_is_counted_to_the_token_with_its_template(write, tokenizer):
    workload = DatasetConfig(path=write([{"prompt": "word " * 50}]), output_len=10)
    need = tokenizer.count_prompt([{"role": "user", "content": "word " * 50}]) + 10
    assert fitted(workload, need, tokenizer).num_requests == 1
    with pytest.raises(UserError, match=f"the longest needs {need}"):
        fitted(workload, need - 1, tokenizer)


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_truncated_text_fits_even_after_the_longest_first_answer(tokenizer, endpoint):
    workload = SpecBenchConfig(num_prompts=0, output_len=32, overflow="truncate", endpoint=endpoint)
    plan = fitted(workload, 150, tokenizer)
    builder, answer = PromptBuilder(plan, tokenizer, True), "the" + " the" * 31
    needs = [
        tokenizer.count_prompt(builder.build(each, index, [answer])) + turn.max_tokens
        for each in plan.conversations
        for index, turn in enumerate(each.turns)
    ]
    assert (len(plan.conversations), max(needs)) == (52, 150)
    assert any("chat template" in note for note in plan.source.notes)
