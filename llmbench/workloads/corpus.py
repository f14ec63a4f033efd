"""The real text that synthetic prompts are cut from, when `workload.text` asks for it."""

from pathlib import Path

from msgspec.structs import replace

from llmbench.config.workload import DatasetConfig, SpecBenchConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Lane, Synthetic
from llmbench.workloads.files import open_text
from llmbench.workloads.prompts import plain_text
from llmbench.workloads.spec_bench import load_spec_bench
from llmbench.workloads.synthesis import ROUGH_TOKEN

MAX_CHARS = 2_000_000
MIN_CHARS = 1_000
PLAIN_SUFFIXES = {".txt", ".md", ".rst"}


def add_real_text(lane: Lane, source: str) -> Lane:
    """Fills the plan's synthetic prompts from `source`, which is `spec_bench`, a text file or a data set."""
    recipes = (each for turn in lane.turns() for each in (turn.prompt, turn.inputs))
    longest = max((each.length for each in recipes if isinstance(each, Synthetic)), default=0)
    if not longest:
        raise UserError(
            f"workload.text fills prompts of given lengths, and {lane.source.name} has its own text"
        )
    name, corpus, warnings = _read(source)
    if len(corpus) < MIN_CHARS:
        raise UserError(
            f"workload.text needs at least {MIN_CHARS:,} characters, and {name} has {len(corpus)}"
        )
    if longest > (tokens := len(ROUGH_TOKEN.findall(corpus))):
        warnings["repeated_text"] = (
            f"The longest prompt has {longest:,} tokens and {name} only about {tokens:,}, so a prompt repeats "
            "itself, which makes n-gram speculation look better than it is. Give workload.text a longer file."
        )
    note = f"Prompts are passages of {name} ({len(corpus):,} characters)."
    return replace(lane, corpus=corpus).noting(note, **warnings)


def _read(source: str) -> tuple[str, str, dict[str, str]]:
    path = Path(source).expanduser()
    if PLAIN_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        with open_text(path) as file:
            text = file.read(2 * MAX_CHARS).replace("\r\n", "\n")
        return path.name, text[:MAX_CHARS], {}
    if source == "spec_bench":
        rows = load_spec_bench(SpecBenchConfig(num_prompts=0), 0)
    else:
        from llmbench.workloads.dataset import load_dataset

        rows = load_dataset(DatasetConfig(path=source, answers="recorded", keep_times=False), 0)
    parts = (each for turn in rows.turns() for each in (turn.prompt, turn.answer))
    texts = dict.fromkeys(plain_text(each) for each in parts if isinstance(each, str | list))
    return rows.source.name, "\n\n".join(texts)[:MAX_CHARS], dict(rows.source.warnings)
