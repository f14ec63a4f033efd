import base64
import io

import pytest
from PIL import Image

from llmbench.config.workload import AgentConfig, DatasetConfig, PoissonConfig, SpecBenchConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Source, Turn
from llmbench.workloads.build import build_plan, warmup_plan
from llmbench.workloads.describe import PlanDescription
from llmbench.workloads.options import route
from llmbench.workloads.prompts import PromptBuilder


def first_prompts(plan, tokenizer=None):
    builder = PromptBuilder(plan, tokenizer, True)
    return [builder.build(each, 0, []) for each in plan.conversations]


def image_urls(messages):
    parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def test_synthetic_images_have_their_size_and_all_differ():
    plan = build_plan(PoissonConfig(images=2, image_size=[96, 40], num_prompts=10), 0)
    warm = warmup_plan(plan, 2)
    urls = [url for each in (plan, warm) for prompt in first_prompts(each) for url in image_urls(prompt)]
    images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
    assert (plan.endpoints[0], {image.size for image in images}) == ("chat", {(96, 40)})
    assert len({image.tobytes() for image in images}) == 24


def test_a_later_turn_carries_the_same_images_and_plan_says_that_their_tokens_are_unknown(tokenizer):
    workload = SpecBenchConfig(category="coding", num_prompts=1, images=1, image_size=32)
    plan = build_plan(workload, 0)
    builder, chat = PromptBuilder(plan, None, False), plan.conversations[0]
    assert image_urls(builder.build(chat, 1, ["Yes."])) == image_urls(builder.build(chat, 0, [])) != []
    assert builder.images(chat, 1) == 1
    described = PlanDescription.of(workload, 0, lambda: tokenizer).figures()
    assert (described["input_tokens"], described["images"]) == (None, 1)
    assert "tokens are unknown" in described["notes"][-1]


def test_synthetic_batches_have_exact_and_different_inputs(tokenizer):
    plan = build_plan(PoissonConfig(endpoint="embeddings", batch_size=5, input_len=30, num_prompts=4), 0)
    batches = first_prompts(plan, tokenizer)
    texts = {text for batch in batches for text in batch.inputs}
    assert (len(texts), set(map(tokenizer.count_prompt, texts)), batches[0].query) == (20, {30}, None)
    assert PromptBuilder(plan, tokenizer, True).asked_tokens(plan.conversations[0], 0) == 150
    ranked = first_prompts(build_plan(PoissonConfig(endpoint="rerank", query_len=7), 0), tokenizer)[0]
    assert (tokenizer.count_prompt(ranked.query), len(ranked.inputs)) == (7, 8)
    assert not ranked.inputs[0].startswith(ranked.query)


def test_a_files_texts_are_batched_in_order_and_sent_once(write):
    path = write([{"prompt": text} for text in "abcde"])

    def batches(**values):
        plan = build_plan(DatasetConfig(path=path, batch_size=2, **{"endpoint": "embeddings"} | values), 0)
        return [(each.query, "".join(each.inputs)) for each in first_prompts(plan)], plan.source.warnings

    assert batches() == ([(None, "ab"), (None, "cd"), (None, "e")], {})
    assert batches(num_prompts=2) == ([(None, "ab"), (None, "cd")], {})
    assert batches(endpoint="rerank")[0] == [("a", "bc"), ("d", "ea")]
    assert "repeated_prompts" in batches(num_prompts=4)[1]


def test_rate_and_num_prompts_count_batches_of_rows_that_have_times(write):
    path = write([{"prompt": f"text {at}", "time_s": at} for at in range(20)])
    values = {"endpoint": "embeddings", "batch_size": 4, "rate": 2, "num_prompts": 3}
    plan = build_plan(DatasetConfig(path=path, **values), 0)
    assert [(turn.at_s, len(turn.inputs)) for turn in plan.turns()] == [(0, 4), (0.5, 4), (1, 4)]


def test_the_endpoint_key_leaves_a_logs_embeddings_rows_alone():
    turns = (Turn("a", 1, endpoint="chat", stream=False), Turn("", 0, endpoint="embeddings", inputs=("b",)))
    log = Lane(tuple(Conversation(str(at), (turn,)) for at, turn in enumerate(turns)), Source("", ""))
    routed = route(log, TraceConfig(endpoint="responses", stream=True))
    assert [(turn.endpoint, turn.stream) for turn in routed.turns()] == [
        ("responses", True),
        ("embeddings", False),
    ]
    assert [turn.stream for turn in route(log, TraceConfig()).turns()] == [False, False]


def test_a_share_of_users_gives_up_and_the_prompts_stay_the_same():
    def giving_up(share):
        plan = build_plan(PoissonConfig(num_prompts=2000, cancel_share=share, cancel_after_tokens=3), 0)
        assert plan.digest() == build_plan(PoissonConfig(num_prompts=2000), 0).digest()
        return {at for at, turn in enumerate(plan.turns()) if turn.cancel_after_tokens == 3}

    assert len(giving_up(0.2)) == pytest.approx(400, abs=60)
    assert set() == giving_up(0) < giving_up(0.1) < giving_up(0.2) < giving_up(None) == set(range(2000))


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (PoissonConfig(endpoint="embedding"), "Did you mean embeddings"),
        (PoissonConfig(batch_size=4), "needs workload.endpoint=embeddings or rerank"),
        (PoissonConfig(query_len=4, endpoint="embeddings"), "workload.endpoint=rerank"),
        (PoissonConfig(endpoint="embeddings", output_len=5), "generates no tokens"),
        (PoissonConfig(endpoint="embeddings", stream=True), "never streamed"),
        (PoissonConfig(endpoint="completions", images=1), "takes no images"),
        (PoissonConfig(endpoint="embeddings", images=1), "takes no images"),
        (PoissonConfig(stream=False, cancel_after_tokens=3), "not streamed"),
        (AgentConfig(endpoint="rerank"), "needs answers"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(workload, message):
    with pytest.raises(UserError, match=message):
        build_plan(workload, 0)


def test_giving_up_after_tokens_is_refused_for_a_log_whose_requests_are_not_streamed(write):
    path = write([{"url": "/v1/completions", "body": {"prompt": "Hi", "stream": False}}])
    with pytest.raises(UserError, match="not streamed"):
        build_plan(DatasetConfig(path=path, cancel_after_tokens=5), 0)
    assert build_plan(DatasetConfig(path=path, cancel_after_tokens=5, stream=True), 0).num_requests == 1
