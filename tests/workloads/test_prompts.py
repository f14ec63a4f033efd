import pickle
import random
import subprocess
import sys

import pytest
from msgspec.structs import replace

from llmbench.config.workload import DatasetConfig, PoissonConfig, SpecBenchConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Source, Turn
from llmbench.workloads.build import build_plan, warmup_plan
from llmbench.workloads.prompts import PromptBuilder
from llmbench.workloads.tokenizer import load_tokenizer


@pytest.fixture(scope="module", params=["byte_level", "llama_style"])
def tokenizers(request, tokenizer, llama_style_folder):
    """Ours, and transformers' as a server would use it."""
    from transformers import AutoTokenizer

    ours = tokenizer if request.param == "byte_level" else load_tokenizer(llama_style_folder)
    return ours, AutoTokenizer.from_pretrained(ours.name, local_files_only=True)


def prompts(plan, tokenizer=None, token_ids=True):
    builder = PromptBuilder(plan, tokenizer, token_ids)
    return [builder.build(each, 0, []) for each in plan.conversations]


def served_ids(reference, prompt):
    if isinstance(prompt, str):
        return reference(prompt)["input_ids"]
    return reference.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


def shared(first, second):
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def mooncake(write, *rows, **values):
    lines = [
        {"timestamp": 0, "input_length": size, "output_length": 1, "hash_ids": ids} for size, ids in rows
    ]
    return build_plan(TraceConfig(path=write(lines), **values), 0)


def test_token_ids_have_the_exact_length_and_no_special_token(tokenizer):
    plan = build_plan(PoissonConfig(num_prompts=50, input_len=[1, 9000]), 0)
    built = prompts(plan, tokenizer)
    assert [len(ids) for ids in built] == [each.turns[0].prompt.length for each in plan.conversations]
    drawn = set().union(*built)
    assert drawn.isdisjoint(tokenizer.special_ids)
    assert 40_000 < len(drawn) <= max(drawn) < tokenizer.vocab_size


@pytest.mark.slow
@pytest.mark.parametrize(("endpoint", "shortest"), [("completions", 2), ("chat", 40)])
def test_text_has_the_exact_length_as_the_server_counts_it(tokenizers, endpoint, shortest):
    ours, reference = tokenizers
    plan = build_plan(PoissonConfig(num_prompts=150, input_len=[shortest, 120], endpoint=endpoint), 0)
    served = [len(served_ids(reference, prompt)) for prompt in prompts(plan, ours, token_ids=False)]
    assert served == [each.turns[0].prompt.length for each in plan.conversations]


@pytest.mark.slow
def test_the_template_is_applied_once_and_the_start_token_is_not_doubled(tokenizers):
    ours, reference = tokenizers
    built = {}
    for endpoint in ("chat", "completions"):
        plan = build_plan(SpecBenchConfig(category="coding", endpoint=endpoint), 0)
        built[endpoint] = PromptBuilder(plan, ours, True).build(plan.conversations[0], 1, ["It is <é>."])
    assert [message["role"] for message in built["chat"]] == ["user", "assistant", "user"]
    assert built["chat"][1]["content"] == "It is <é>."
    rendered = reference.apply_chat_template(built["chat"], add_generation_prompt=True, tokenize=False)
    assert ours.render_chat(built["chat"]) == rendered
    as_text, as_chat = (served_ids(reference, built[endpoint]) for endpoint in ("completions", "chat"))
    assert as_text.count(reference.bos_token_id) == as_chat.count(reference.bos_token_id)
    assert rendered.endswith(built["completions"])
    assert len(rendered) - len(built["completions"]) <= len(reference.bos_token)


def test_prompts_share_their_prefix_and_nothing_else(tokenizer):
    plan = build_plan(PoissonConfig(num_prompts=10, input_len=40, prefix_len=16, num_prefixes=2), 0)
    texts = [tokenizer.encode(text) for text in prompts(plan, tokenizer, token_ids=False)]
    for first, *rest in (prompts(plan), texts):
        assert {shared(first, other) for other in rest} == {0, 16}


def test_content_depends_on_the_seed_and_the_request_not_on_the_worker(tokenizer):
    plan = build_plan(PoissonConfig(num_prompts=10), 0)
    built = prompts(plan, tokenizer, token_ids=False)
    worker = pickle.loads(pickle.dumps(PromptBuilder(plan, tokenizer, False)))
    assert [worker.build(each, 0, []) for each in plan.conversations[::-2]] == built[::-2]
    assert len({tuple(text.split()[:4]) for text in built}) == 10
    assert set(built).isdisjoint(prompts(build_plan(PoissonConfig(num_prompts=10), 1), tokenizer, False))


def test_a_builder_does_not_grow_with_its_plan():
    plans = (build_plan(PoissonConfig(num_prompts=count), 0) for count in (1, 5000))
    assert len({len(pickle.dumps(PromptBuilder(plan, None, True))) for plan in plans}) == 1


def test_a_short_tail_is_a_prefix_of_the_full_block_and_large_ids_stay_distinct(write):
    tail, full, one, huge = prompts(
        mooncake(write, (100, [7]), (600, [7, 8]), (512, [1]), (512, [2**32 + 1]))
    )
    assert full[:100] == tail
    assert shared(one, huge) == 0


def test_a_child_is_sent_with_its_own_length(write):
    parent, child = prompts(mooncake(write, (521, [1, 2]), (676, [1, 3])))
    assert (len(parent), len(child), shared(parent, child)) == (521, 676, 512)


@pytest.mark.parametrize("scale", [1, 0.5, 0.1])
def test_the_ideal_reuse_is_what_the_built_prompts_really_share(write, scale):
    draw = random.Random(3)
    sizes = [draw.randint(1, 90) for _ in range(60)]
    rows = [(size, draw.choices([0, 0, 0, 1], k=-(-size // 16))) for size in sizes]
    plan = mooncake(write, *rows, block_size=16, length_scale=scale)
    built = prompts(plan)
    reused = sum(
        max((shared(ids, earlier) for earlier in built[:at]), default=0) for at, ids in enumerate(built)
    )
    assert plan.source.ideal_prefix_reuse == pytest.approx(reused / sum(map(len, built)))


def test_real_mooncake_rows_share_their_first_block(real_file):
    plan = build_plan(TraceConfig(path=real_file("conversation_trace.jsonl"), num_prompts=3), 0)
    first, *rest = prompts(plan)
    assert [shared(first, other) for other in rest] == [512, 512]


def test_warm_up_shares_no_prefix_with_what_is_measured():
    plan = build_plan(PoissonConfig(prefix_len=32), 0)
    assert {
        shared(warm, measured) for warm in prompts(warmup_plan(plan, 5)) for measured in prompts(plan)
    } == {0}
    texts = [prompt[0]["content"] for prompt in prompts(warmup_plan(build_plan(SpecBenchConfig(), 0), 5))]
    assert len({text[:8] for text in texts}) == 5


def test_a_missing_tokenizer_names_the_key(tmp_path):
    with pytest.raises(UserError, match=r"engine\.tokenizer"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(UserError, match=r"engine\.tokenizer"):
        PromptBuilder(build_plan(SpecBenchConfig(endpoint="completions"), 0), None, token_ids=False)


def test_a_template_cannot_reach_outside_its_sandbox(llama_style_folder):
    tokenizer = load_tokenizer(llama_style_folder)
    tokenizer.chat_template = "{{ messages.__class__.__mro__ }}"
    with pytest.raises(UserError, match="unsafe"):
        tokenizer.render_chat([])


@pytest.mark.slow
def test_a_cached_tokenizer_and_a_plan_need_no_network_and_no_heavy_import(tokenizer):
    script = f"""
import sys
def refuse(event, args):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(refuse)
from llmbench.config.workload import SpecBenchConfig
from llmbench.workloads import build, context, fitting, prompts, tokenizer
plan = build.build_plan(SpecBenchConfig(), 0)
limits = context.ContextLimits(2048)
context.fit_context(plan.lanes[0], SpecBenchConfig(), limits, tokenizer.load_tokenizer({tokenizer.name!r}), None)
print(sorted({{"torch", "transformers", "pyarrow", "pooch"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_without_a_tokenizer_a_chat_prompt_is_one_common_word_for_each_token(tokenizer):
    plan = build_plan(PoissonConfig(endpoint="chat", input_len=2000, num_prompts=3), 0)
    texts = [prompt[0]["content"] for prompt in prompts(plan)]
    assert [tokenizer.count(" " + text) for text in texts] == [2000] * 3
    assert len({text[:40] for text in texts}) == 3
    assert PromptBuilder(plan, None, True).asked_tokens(plan.conversations[0], 0) is None
    assert PromptBuilder(plan, tokenizer, True).asked_tokens(plan.conversations[0], 0) == 2000


def test_history_is_whole_messages_and_follows_the_first_turn_waited_for():
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    result = {"role": "tool", "tool_call_id": "1", "content": "42"}
    live = {"role": "assistant", "content": "live"}
    turns = (
        Turn("ask", 1, answer=[call]),
        Turn([result], 1),
        Turn("aside", 1, whole=True, after=(0,), answer=[]),
        Turn("join", 1, after=(1, 2)),
        Turn("more", 1, after=(2,)),
    )
    task = Conversation("task", tuple(replace(turn, endpoint="chat") for turn in turns))
    builder = PromptBuilder(Plan.of(Lane((task,), Source("", ""))), None, False)
    ask, aside, join, more = ({"role": "user", "content": text} for text in ("ask", "aside", "join", "more"))
    assert [builder.build(task, index, [None, live, None, None]) for index in range(5)] == [
        [ask],
        [ask, call, result],
        [aside],
        [ask, call, result, live, join],
        [aside, more],
    ]
    assert [task.live_answers(index) for index in range(5)] == [[], [], [], [1], []]


def test_real_text_has_the_traces_lengths_and_shared_blocks(write, tokenizer):
    plan = mooncake(write, (700, [1, 2]), (900, [1, 3]), (600, [4, 5]), text="spec_bench")
    first, second, third = built = prompts(plan, tokenizer)
    assert (list(map(len, built)), shared(first, second), shared(first, third)) == ([700, 900, 600], 512, 0)
    assert tokenizer.backend.decode(first[10:60]) in plan.lanes[0].corpus * 2
    assert "sample_data" in plan.source.warnings
    as_text = [tokenizer.encode(text) for text in prompts(plan, tokenizer, token_ids=False)]
    assert list(map(len, as_text)) == pytest.approx([700, 900, 600], abs=2)
    assert shared(*as_text[:2]) == pytest.approx(512, abs=2)


def test_prompts_cut_from_a_small_file_still_all_differ_and_a_repeating_one_is_flagged(write, tokenizer):
    path = write(" ".join(f"Line {number} says something." for number in range(60)), "notes.txt")
    plan = build_plan(PoissonConfig(num_prompts=500, text=path), 0)
    assert len({tuple(ids[:3]) for ids in prompts(plan, tokenizer)}) == 500
    assert not plan.source.warnings
    assert "repeated_text" in build_plan(PoissonConfig(input_len=900, text=path), 0).source.warnings
    rows = write([{"prompt": "A question. " * 50, "answer": "Its answer. " * 50}])
    assert "Its answer." in build_plan(PoissonConfig(text=rows), 0).lanes[0].corpus
    assert build_plan(DatasetConfig(path=rows), 0).lanes[0].corpus is None
