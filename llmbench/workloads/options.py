"""The keys that reshape any workload's requests: endpoint, streaming, images, giving up and real text."""

from itertools import count
from pathlib import Path

from msgspec.structs import replace

from llmbench.config.rules import require_choice
from llmbench.config.workload import DatasetConfig, SpecBenchConfig, WorkloadConfig, length_bounds
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Images, Lane, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.sources.files import open_text
from llmbench.workloads.arrivals import random_stream
from llmbench.workloads.prompts import images_of, plain_text
from llmbench.workloads.replay import load_file
from llmbench.workloads.spec_bench import load_spec_bench
from llmbench.workloads.synthesis import ROUGH_TOKEN

MAX_CORPUS_CHARS = 2_000_000
MIN_CORPUS_CHARS = 1_000
PLAIN_SUFFIXES = {".txt", ".md", ".rst"}


def chosen_endpoint(workload: WorkloadConfig, default: str) -> str:
    require_choice("workload.endpoint", workload.endpoint, ENDPOINTS)
    return workload.endpoint or (
        "chat" if workload.images and ENDPOINTS[default].takes == "text" else default
    )


def route(lane: Lane, workload: WorkloadConfig) -> Lane:
    """Settles each turn's endpoint and streaming. A log's rows for embeddings or reranking keep their own endpoint."""
    own = list(dict.fromkeys(each or "chat" for each in lane.endpoints))
    for each in own:
        require_choice("A row's endpoint", each, ENDPOINTS)
    names = {each: chosen_endpoint(workload, each) if ENDPOINTS[each].generates else each for each in own}
    if workload.endpoint not in (None, *names.values()):
        raise UserError(
            f"workload.endpoint={workload.endpoint} can't send rows that are for {' and '.join(own)}"
        )
    if workload.stream and not any(ENDPOINTS[name].generates for name in names.values()):
        raise UserError(f"workload.stream=true has no effect on {own[0]}, whose replies are never streamed")

    def routed(turn: Turn) -> Turn:
        name = names[turn.endpoint or "chat"]
        is_asked = turn.stream is not False if workload.stream is None else workload.stream
        return replace(turn, endpoint=name, stream=is_asked and ENDPOINTS[name].generates)

    return lane.map_turns(routed)


def add_images(lane: Lane, workload: WorkloadConfig) -> Lane:
    """Each request that opens a context gets images of its own, which its later turns carry in their history."""
    width, height = length_bounds(workload.image_size)
    streams = count()

    def pictured(conversation: Conversation) -> Conversation:
        turns = (
            turn
            if turn.has_history and conversation.waits_for(index)
            else replace(turn, images=Images(workload.images, width, height, next(streams)))
            for index, turn in enumerate(conversation.turns)
        )
        return replace(conversation, turns=tuple(turns))

    if workload.images:
        lane = replace(lane, conversations=tuple(map(pictured, lane.conversations)))
    for turn in lane.turns():
        if ENDPOINTS[name := turn.endpoint].takes != "messages" and images_of(turn):
            raise UserError(f"The {name} endpoint takes no images: set workload.endpoint=chat")
    return lane


def add_giving_up(lane: Lane, workload: WorkloadConfig, seed: int) -> Lane:
    """Chooses the requests whose users give up. A larger share includes all the requests of a smaller one."""
    after_s, after_tokens = workload.cancel_after_s, workload.cancel_after_tokens
    if after_s is None and after_tokens is None:
        return lane
    if after_tokens is not None and not any(turn.stream for turn in lane.turns()):
        raise UserError(
            "workload.cancel_after_tokens counts the tokens of a stream, and these replies are not streamed. "
            "Use workload.cancel_after_s"
        )
    share = 1 if workload.cancel_share is None else workload.cancel_share
    chosen = (random_stream(seed, "giving_up").random(lane.num_requests) < share).tolist()
    is_chosen = iter(chosen)
    lane = lane.map_turns(
        lambda turn: (
            replace(turn, cancel_after_s=after_s, cancel_after_tokens=after_tokens)
            if next(is_chosen)
            else turn
        ),
    )
    limits = [f"{limit:g} {unit}" for limit, unit in ((after_s, "s"), (after_tokens, "tokens")) if limit]
    return lane.noting(
        f"Users give up on {sum(chosen):,} of {len(chosen):,} requests, if the reply has not ended "
        f"after {' or '.join(limits)}."
    )


def add_real_text(lane: Lane, source: str) -> Lane:
    """Fills the plan's synthetic prompts from `source`, which is `spec_bench`, a text file or a data set."""
    recipes = (each for turn in lane.turns() for each in (turn.prompt, turn.inputs))
    longest = max((each.length for each in recipes if isinstance(each, Synthetic)), default=0)
    if not longest:
        raise UserError(
            f"workload.text fills prompts of given lengths, and {lane.source.name} has its own text"
        )
    name, corpus, warnings = _read_corpus(source)
    if len(corpus) < MIN_CORPUS_CHARS:
        raise UserError(
            f"workload.text needs at least {MIN_CORPUS_CHARS:,} characters, and {name} has {len(corpus)}"
        )
    if longest > (tokens := len(ROUGH_TOKEN.findall(corpus))):
        warnings["repeated_text"] = (
            f"The longest prompt has {longest:,} tokens and {name} only about {tokens:,}, so a prompt repeats "
            "itself, which makes n-gram speculation look better than it is. Give workload.text a longer file."
        )
    note = f"Prompts are passages of {name} ({len(corpus):,} characters)."
    return replace(lane, corpus=corpus).noting(note, **warnings)


def _read_corpus(source: str) -> tuple[str, str, dict[str, str]]:
    path = Path(source).expanduser()
    if PLAIN_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        with open_text(path) as file:
            text = file.read(2 * MAX_CORPUS_CHARS).replace("\r\n", "\n")
        return path.name, text[:MAX_CORPUS_CHARS], {}
    if source == "spec_bench":
        rows = load_spec_bench(SpecBenchConfig(num_prompts=0), 0)
    else:
        loaded = load_file(DatasetConfig(path=source, answers="recorded", keep_times=False), 0)
        assert isinstance(loaded, Lane)
        rows = loaded
    parts = (each for turn in rows.turns() for each in (turn.prompt, turn.answer))
    texts = dict.fromkeys(plain_text(each) for each in parts if isinstance(each, str | list))
    return rows.source.name, "\n\n".join(texts)[:MAX_CORPUS_CHARS], dict(rows.source.warnings)
