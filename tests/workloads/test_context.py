import pytest

from llmbench.config.workload import AgentConfig, DatasetConfig, PoissonConfig, SpecBenchConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.workloads.build import build_plan
from llmbench.workloads.context import ContextLimits, fit_context
from llmbench.workloads.prompts import PromptBuilder

TRACE = "time_s,isl,osl\n0,90,10\n1,91,10\n2,10,500\n3,500,500\n"


def fitted(workload, limit, tokenizer=None, truncate_prompt_tokens=None, input_limit=None):
    limits = limit and ContextLimits(limit, input_limit)
    return Plan.of(
        fit_context(build_plan(workload, 0).lanes[0], workload, limits, tokenizer, truncate_prompt_tokens)
    )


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


def test_truncated_rows_also_keep_to_a_servers_limit_on_input(write):
    workload = TraceConfig(
        path=write("time_s,isl,osl\n0,94,1\n1,95,1\n2,500,3\n3,500,20\n"), overflow="truncate"
    )
    assert lengths(fitted(workload, 96, input_limit=94)) == [(94, 1), (94, 1), (93, 3), (76, 20)]


def test_an_agents_task_is_held_to_the_context_that_it_grows_into():
    values = {"system_len": 100, "input_len": 10, "steps": 4, "tool_result_len": 30, "output_len": 5}
    assert fitted(AgentConfig(**values), 220).num_requests == 8 * 4
    with pytest.raises(UserError, match="the longest needs 220"):
        fitted(AgentConfig(**values), 219)
    cut = fitted(AgentConfig(**values, overflow="truncate"), 170)
    assert [turn.prompt.length for turn in cut.conversations[0].turns] == [110, 30, 15]


def test_each_input_of_a_batch_has_the_context_to_itself(write, tokenizer):
    synthetic = PoissonConfig(
        endpoint="rerank", input_len=100, query_len=20, batch_size=50, overflow="truncate"
    )
    assert fitted(synthetic, 110).conversations[0].turns[0].inputs.length == 90
    rows = write([{"prompt": "short"}, {"prompt": "word " * 80}, {"prompt": "word " * 60}])
    text = DatasetConfig(path=rows, endpoint="embeddings", batch_size=3, overflow="truncate")
    inputs = fitted(text, 50, tokenizer).conversations[0].turns[0].inputs
    assert list(map(tokenizer.count_prompt, inputs)) == [1, 50, 50]
