"""The manual's commands, keys and links are real."""

import re
import shlex
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import pytest

from docs.reference import generate
from llmbench.cli.entry import VERBS
from llmbench.config.run import RunConfig
from llmbench.config.workload import WORKLOADS
from llmbench.core.checks import CHECKS
from llmbench.core.errors import UserError
from tests.commands import llmbench

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
MANUAL = "\n".join(PAGES.values())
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
    elif verb == "gate" and "=" in arguments[1]:
        monkeypatch.setattr("llmbench.api.commands.execute", Mock(side_effect=UserError("It composed")))
        assert "It composed" in llmbench(*arguments).err
    elif verb == "record":
        monkeypatch.setattr("llmbench.recorder.proxy.record", lambda *_, **__: 0)  # or it would listen
        assert llmbench(*arguments).status == 0
    else:  # its arguments are taken, and it gets as far as looking for the run
        assert re.search(
            "neither a folder|holds no run|no MLflow store|There is no file|No such file",
            llmbench(*arguments).err,
        )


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


@pytest.mark.parametrize(("path", "text"), generate.pages().items(), ids=["keys", "metrics", "checks"])
def test_a_reference_page_is_current(path, text):
    assert path.read_text() == text, "run `make docs`"


def test_the_reference_gives_every_key_a_meaning():
    rows = re.findall(r"^\| `(\S+)` \|.*\| (.*) \|$", generate.pages()[ROOT / "docs/reference/keys.md"], re.M)
    assert {key for key, _ in rows} == {key for key in KEYS if not key.endswith((".name", ".method"))}
    assert [key for key, meaning in rows if not meaning] == [], "give each a docstring below its field"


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


def test_every_check_that_the_source_raises_is_in_the_table():
    source = "".join(path.read_text() for path in ROOT.glob("llmbench/**/*.py"))
    assert set(re.findall(r'(?:Check\(|warnings\[)\s*"(\w+)"', source)) - CHECKS.keys() == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
