"""What was run: the date, the model, the server, the hardware, the load, the prices and the command."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

from llmbench.comparison.variants import short_name
from llmbench.core.records import Metrics
from llmbench.core.run_folder import RunFolder
from llmbench.core.sweep_folder import SweepFolder, sweep_of
from llmbench.measure.result import RunResult
from llmbench.measure.summary import Analysis
from llmbench.report.grid import counted, joined, listed, number
from llmbench.report.page import Fact, Page
from llmbench.results.upgrade import upgraded_listing

Ran = Analysis | RunResult

MAX_VALUES = 8  # of one fact, where the runs differ in it
SENT_KEYS = ("extra_body", "tools", "json_schema")
SETTING_WORD = re.compile(r"[\w./:-]{0,60}", re.ASCII)
MIN_PROSE_BYTES = 8
LOAD_UNITS = {
    "rate": "req/s",
    "concurrency": "concurrent users",
    "speedup": "× the recorded pace",
    "multiply": "× the recorded traffic",
    "replicas": "replicas",
    "conversation_rate": "conversations/s",
}
PRICES = {
    "usd_per_hour": "an hour for each replica",
    "usd_per_million_input_tokens": "per million input tokens",
    "usd_per_million_cached_tokens": "per million cached tokens",
    "usd_per_million_cache_write_tokens": "per million tokens written to the cache",
    "usd_per_million_output_tokens": "per million output tokens",
}


def page_about(runs: Sequence[Ran], title: str, *, commands: Iterable[Sequence[str]], load: str = "") -> Page:
    """A page that says what was run, as yet with no answer and no sections. The model is added to its title."""
    models = set(map(model_of, runs))
    return Page(
        title=f"{title} on {models.pop()}" if len(models) == 1 else title,
        answer=[],
        setup=setup_facts(runs, load),
        command="\n".join(dict.fromkeys(map(command_line, filter(None, commands)))),
        prompts=list(dict.fromkeys(text for run in runs for text in _request_texts(run.config))),
    )


def read_runs(paths: Iterable[Path | str]) -> list[RunResult]:
    return [RunResult(folder) for path in paths if (folder := RunFolder(Path(path))).holds_run()]


def command_of(path: Path) -> list[str]:
    """The command of the run or the study in that folder. It is empty for an old study that saved none."""
    if (run := RunFolder(path)).holds_run():
        return run.read_provenance().command
    listing = upgraded_listing(SweepFolder(path))
    return listing.command if listing else []


def job_label(path: Path, name: str | None = None) -> str:
    """What sets a job apart from the others of its sweep, with short keys. It is empty if the folder is no job."""
    if not (sweep := sweep_of(path)):
        return ""
    listing = sweep.read_listing()
    label, keys = name or sweep.job_name(path), [key.lstrip("+~") for key in listing.swept]
    if not label:
        noun = "Probe" if sweep.capacity_path.is_file() or listing.kind == "search" else "Run"
        return f"{noun} {int(path.name) + 1}"
    for key in keys:
        label = re.sub(rf"(?<!\S)[+~]*{re.escape(key)}=", f"{short_name(key, keys)}=", label)
    return label.replace("\\:", ":")


def _request_texts(value: Any, is_sent: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _request_texts(each, is_sent or key in SENT_KEYS or "_target_" in value)
    elif isinstance(value, list):
        for each in value:
            yield from _request_texts(each, is_sent)
    elif is_sent and isinstance(value, str) and _is_prose(value):
        yield value


def _is_prose(text: str) -> bool:
    """A setting's one word is not, and neither is a pattern such as [0-9]+, which would be found in figures."""
    letters = "".join(filter(str.isalpha, text))
    return len(letters.encode()) >= MIN_PROSE_BYTES and not SETTING_WORD.fullmatch(text)


def setup_facts(runs: Sequence[Ran], load: str = "") -> list[Fact]:
    """Where the runs differ, a fact lists their values. `load` stands in for the runs' own, as in a search."""
    if not runs:
        return []
    started = datetime.fromtimestamp(min(run.provenance.started_unix_s for run in runs), UTC)
    values = {
        "Measured by": (run.summary.get("measured_by", "") for run in runs),
        "Model": map(model_of, runs),
        "Server": map(_server, runs),
        "Hardware": map(_hardware, runs),
        "Data": map(_data, runs),
        "Load": [load] if load else map(load_of, runs),
        "Lengths": [_lengths(runs)],
        "Prices": map(_prices, runs),
        "Tags": map(_tags, runs),
    }
    facts = [(label, text) for label, each in values.items() if (text := _distinct(each))]
    return [("Date", f"{started:%Y-%m-%d %H:%M} UTC"), *facts]


def _distinct(texts: Iterable[str]) -> str:
    """The words that all the texts start or end with are said once, as in "a closed loop of 1, 2 and 4 users"."""
    distinct = [each for each in dict.fromkeys(texts) if each]
    if len(distinct) < 2:
        return "".join(distinct)
    phrases = [re.sub(r"\bconcurrent user$", "concurrent users", each).split() for each in distinct]
    start = _shared_start([each[:-1] for each in phrases])
    end = _shared_start([each[: len(start) : -1] for each in phrases])[::-1]
    rests = [" ".join(each[len(start) : len(each) - len(end)]) for each in phrases]
    rests[:-1] = [each.removesuffix(",") for each in rests[:-1]]
    if all(re.fullmatch(r"\d+(\.\d+)?", each) for each in rests):
        rests.sort(key=float)
    if len(rests) > MAX_VALUES:
        rests[MAX_VALUES - 1 :] = [f"{len(rests) - MAX_VALUES + 1} more"]
    return " ".join([*start, "; ".join(rests) if ", " in "|".join(rests) else listed(rests), *end])


def _shared_start(phrases: Sequence[Sequence[str]]) -> list[str]:
    return [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*phrases, strict=False))]


def command_line(words: Iterable[str]) -> str:
    """The folder is left out, since it is taken. Hydra escapes the colons of a URL, but reads them as they are."""
    words = (word for word in words if not word.startswith(("hydra.run.dir=", "hydra.sweep.dir=")))
    return shlex.join(["llmbench", *(word.replace("\\:", ":") for word in words)])


def model_of(run: Ran) -> str:
    return str(run.provenance.engine.get("model") or run.provenance.engine.get("name") or "an unnamed model")


def _server(run: Ran) -> str:
    engine, config = run.provenance.engine, run.config["engine"]
    urls = engine.get("replicas") or [engine.get("url")] if config.get("url") else []
    place = f"at {listed(urls)}" if 0 < len(urls) <= MAX_VALUES else f"with {len(urls)} replicas"
    server = joined(engine.get("name"), engine.get("version"), all(urls) and urls and place, separator=" ")
    return joined(server, engine.get("dtype"), engine.get("launch_command") and "launched by llmbench")


def _hardware(run: Ran) -> str:
    """llmbench sees only the machine that it runs on, which an attached server may not share."""
    host, engine = run.provenance.hardware, run.config["engine"]
    cores, memory_gib = host.get("cpu_count"), host.get("memory_gib")
    machine = joined(host.get("cpu"), cores and counted(cores, "core"), memory_gib and f"{memory_gib} GiB")
    names = Counter[str](run.provenance.engine.get("gpus"))
    gpus = listed([f"{count} × {name}" for name, count in names.items()])
    if gpus or not engine.get("url"):
        return joined(gpus, machine)
    count = engine.get("gpus")
    server = f"{count:g} GPU{'s' * (count != 1)} for each replica" if count else "the server's is not known"
    return f"{server} (the client ran on {machine})" if machine else ""


def _tags(run: Ran) -> str:
    return ", ".join(f"{name}={value}" for name, value in run.config["mlflow"].get("tags", {}).items())


def _data(run: Ran) -> str:
    data = run.provenance.data
    if data.get("format") == "synthetic":
        return f"synthetic prompts (workload={data['name']})"
    return joined(
        data["name"],
        data.get("format") not in (None, "mix") and f"format {data['format']}",
        data.get("time_unit") and f"time unit {data['time_unit']}",
        data.get("digest") and f"SHA-256 {data['digest'][:12]}",
    )


def load_of(run: Ran) -> str:
    workload, summary = run.config["workload"], run.summary
    if tenants := summary["groups"].get("tenant"):
        return f"a mix of {listed(list(tenants))}"
    if stages := run.provenance.stages:
        return (
            f"{'an open' if run.provenance.open_loop else 'a closed'} loop in {counted(len(stages), 'stage')}"
        )
    if run.provenance.open_loop or (run.provenance.imported and workload["rate"]):
        return _open_loop(workload, summary)
    users = workload.get("concurrency")
    users = users if isinstance(users, int) else summary.get("max_concurrent_requests")
    return f"a closed loop of {load_in_words(users, 'concurrency')}" if users else "a closed loop"


def _open_loop(workload: Mapping[str, Any], summary: Metrics) -> str:
    rate, offered = workload.get("rate"), summary.get("offered_request_rate")
    if rate == float("inf"):
        return "all requests at once"
    if rate:
        return f"an open loop at {load_in_words(rate, 'conversation_rate' if has_follow_ups(summary) else 'rate')}"
    if speedup := workload.get("speedup"):
        traffic = (
            f" of {load_in_words(workload['multiply'], 'multiply')}"
            if workload.get("multiply", 1) != 1
            else ""
        )
        return f"a replay{traffic} at {load_in_words(speedup, 'speedup')}"
    return f"an open loop at about {load_in_words(offered, 'rate')}" if offered else "an open loop"


def _lengths(runs: Sequence[Ran]) -> str:
    def span(kind: str) -> str:
        means = sorted(mean for run in runs if (mean := run.summary.get(f"mean_{kind}_tokens")))
        ends = dict.fromkeys(number(round(each)) for each in [*means[:1], *means[-1:]])
        return f"{' to '.join(ends)} {kind}" if ends else ""

    spans = list(filter(None, map(span, ("input", "output"))))
    return f"{listed(spans)} tokens in the mean request" if spans else ""


def _prices(run: Ran) -> str:
    engine = run.config["engine"]
    prices = [f"${_price(engine[key])} {unit}" for key, unit in PRICES.items() if engine.get(key) is not None]
    return listed(prices) or "none given"


def _price(usd: float) -> str:
    return f"{usd:,.2f}" if round(usd, 2) == usd else f"{usd:,g}"


def has_follow_ups(summary: Metrics) -> bool:
    """Whether a conversation has several requests. `workload.rate` counts conversations, not requests."""
    return any(turn != "0" for turn in summary["groups"].get("turn", ()))


def load_in_words(load: float, name: str) -> str:
    unit = "concurrent user" if (name, load) == ("concurrency", 1) else LOAD_UNITS[name]
    return f"{load_figure(load)}{'' if unit.startswith('×') else ' '}{unit}"


def load_figure(load: float) -> str:
    return f"{load:,.0f}" if load >= 1000 else f"{load:.3g}"
