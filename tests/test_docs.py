"""The manual's commands, keys and links are real."""

import re
import shlex
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import pytest

from llmbench.cli.entry import VERBS
from llmbench.config.run import RunConfig
from llmbench.config.workload import WORKLOADS
from llmbench.measure.checks import CHECKS
from tests.commands import llmbench

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
MANUAL = "\n".join(PAGES.values())
WORKLOAD_PAGES = PAGES[ROOT / "docs/workloads.md"] + PAGES[ROOT / "docs/traces.md"]
PLACEHOLDERS = {"...": [], "experiment=NAME": ["experiment=penalty_cost"]}
CONFIG_GROUPS = ("engine", "workload", "sampling", "slo", "search", "verdict", "measure", "client", "mlflow")


def commands():
    blocks = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.S)).replace("\\\n", " ")
    texts = [*blocks.splitlines(), *re.findall(r"`((?:python|llmbench) [^`]+)`", MANUAL)]
    # A verb that is only named is no command.
    whole = [text for text in texts if not re.fullmatch(r"llmbench \w+( --[\w-]+)?", text)]
    return [shlex.split(text, comments=True) for text in dict.fromkeys(whole)]


def arguments_of(*program):
    found = (words[len(program) :] for words in commands() if tuple(words[: len(program)]) == program)
    return [[each for word in words for each in PLACEHOLDERS.get(word, [word])] for words in found]


def keys(schema, prefix=""):
    for field in fields(schema):
        if is_dataclass(field.type):
            yield from keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


KEYS = {*keys(RunConfig), *(key for schema in WORKLOADS.values() for key in keys(schema, "workload."))}


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [*arguments_of("llmbench"), *arguments_of("python", "-m", "llmbench")], ids=" ".join
)
def test_every_command_composes(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text, name in re.findall(r"```yaml\n(# @package _global_\n# (\S+)\n.*?)```", MANUAL, re.S):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    verb = arguments[0] if arguments and arguments[0] in VERBS else None
    if verb in (None, "plan", "serve"):
        config = re.sub(r"--json|--export \S+", "", shlex.join(arguments[bool(verb) :]))
        result = llmbench(*shlex.split(config), "--cfg", "job")
        assert result.status == 0, result.err
    elif verb == "record":
        monkeypatch.setattr("llmbench.recorder.proxy.record", lambda *_, **__: 0)  # or it would listen
        assert llmbench(*arguments).status == 0
    else:  # its arguments are taken, and it gets as far as looking for the run
        assert re.search("neither a folder|holds no run|no MLflow store", llmbench(*arguments).err)


@pytest.mark.slow
def test_the_other_programs_exist_and_take_their_flags(capsys):
    programs = [words for words in arguments_of("python") if words[:2] != ["-m", "llmbench"]]
    assert programs
    for words in programs:
        if words[0] == "-m":
            module = import_module(words[1])
            main = import_module(f"{words[1]}.__main__").main if hasattr(module, "__path__") else module.main
            with pytest.raises(SystemExit):
                main(["--help"])
            usage = capsys.readouterr().out
        else:
            usage = "".join(path.read_text() for path in [ROOT / words[0], ROOT / "benchmarks/clients.py"])
        assert [word for word in words if word.startswith("--") and word[2:] not in usage] == []


def test_every_config_key_is_documented():
    def is_documented(key):
        page = WORKLOAD_PAGES if key.startswith("workload.") else MANUAL
        return re.search(rf"`\+?(workload\.)?{re.escape(key.removeprefix('workload.'))}[`=.]", page)

    chosen_by_group = [key for key in KEYS if key.endswith((".name", ".method"))]
    assert [key for key in sorted(KEYS - {*chosen_by_group}) if not is_documented(key)] == []


def test_every_documented_key_exists():
    named = set(re.findall(rf"[`+ ]((?:{'|'.join(CONFIG_GROUPS)})(?:\.[a-z_0-9]+)+)", MANUAL))
    known = [key.split(".") for key in KEYS]
    unknown = [
        name
        for name in sorted(named)
        if not name.endswith((".py", ".log", ".json", ".db"))
        and not any(all(a == b for a, b in zip(name.split("."), key, strict=False)) for key in known)
    ]
    assert (len(named) > 50, unknown) == (True, [])


def test_every_check_is_documented():
    source = "".join(path.read_text() for path in ROOT.glob("llmbench/**/*.py"))
    names = {*CHECKS, *re.findall(r'(?:Check\(|warnings\[)"(\w+)"', source)}
    assert [name for name in sorted(names) if f"`{name}`" not in MANUAL] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
