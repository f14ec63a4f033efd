"""Scores answers against a data set's references. It runs after the load, so a slow scorer delays no request."""

import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import partial

from llmbench.config.answers import AnswersConfig
from llmbench.core.errors import UserError
from llmbench.core.paths import importable_cwd
from llmbench.core.plan import Plan
from llmbench.core.records import Record
from llmbench.core.run_folder import RunFolder

Scorer = Callable[[str, str], float]
"""Takes the answer and the reference, and returns a score from 0 to 1."""

NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d)(?<![\w.]))(?:\.\d+|/[1-9]\d*)?"
)
MAX_NUMBER_CHARS = 100
FINAL_ANSWER = re.compile(r"####(?= *[-$\d])|\\boxed\{|(?i:answer(?: is\b|\**:))")
LETTER = re.compile(r"\(?([A-Z])[.)]?", re.IGNORECASE)
STATED_CHOICE = re.compile(
    r"(?:(?i:(?:answer|choice|option)(?: is\b|\**:))|\\boxed\{)[\s:*$({]{0,12}(?i:option |choice |\\text\{)?"
    r"([A-Z])\b(?!')(?!(?<=[AI]) (?!because|since)[a-z])"
)
# "A" and "I" are words too, so a letter with a word after it is no choice.
LEADING_CHOICE = re.compile(r"[\s*(\[]*([A-Za-z])(?:[.):\]*]|[ \t]*(?:\n|$)| - | is\b)")
LISTED_CHOICE = re.compile(r"(?<![\w.])([A-Z])(?:\)|\.(?!\w)|\*\*)")


def exact(answer: str, reference: str) -> bool:
    """Case, spacing and a final full stop do not count."""
    return _plain(answer) == _plain(reference)


def contains(answer: str, reference: str) -> bool:
    """The reference must not be part of a longer word or number, so 7 is not found in 17 or in 7.5."""
    pattern = rf"(?<![a-z0-9])(?<!\d[.,]){re.escape(_plain(reference))}(?![a-z0-9]|[.,]\d)"
    return bool(re.search(pattern, _plain(answer)))


def number(answer: str, reference: str) -> bool:
    expected = final_number(reference)
    return expected is not None and final_number(answer) == expected


def choice(answer: str, reference: str) -> bool:
    expected = LETTER.fullmatch(reference.strip())
    return expected is not None and chosen_letter(answer) == expected[1].upper()


def final_number(text: str) -> Fraction | None:
    """The first number after a closing `####`, `\\boxed{` or "answer is", or else the last number."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    *before, closing = FINAL_ANSWER.split(text)
    stated = NUMBER.findall(closing.lstrip("*: \n").partition("\n")[0].rpartition("=")[2]) if before else []
    found = stated[:1] or NUMBER.findall(text)[-1:]
    return Fraction(re.sub("[,$]", "", found[0])) if found and len(found[0]) <= MAX_NUMBER_CHARS else None


def chosen_letter(text: str) -> str | None:
    """The letter last stated as the answer, or the one that opens the text, or the only one that it lists."""
    if stated := STATED_CHOICE.findall(text):
        return str(stated[-1])
    if leading := LEADING_CHOICE.match(text):
        return leading[1].upper()
    listed = set(LISTED_CHOICE.findall(text))
    return listed.pop() if len(listed) == 1 else None


def _by_form(answer: str, reference: str) -> bool:
    if "####" in reference or NUMBER.fullmatch(reference.strip()):
        return number(answer, reference)
    return choice(answer, reference) if LETTER.fullmatch(reference.strip()) else exact(answer, reference)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


BUILT_IN: dict[str, Scorer] = {
    "auto": _by_form,
    "exact": exact,
    "contains": contains,
    "number": number,
    "choice": choice,
}


def load_scorer(config: AnswersConfig) -> Scorer:
    """Keys beside a `_target_` are passed to the function as keyword arguments."""
    if isinstance(config.scorer, str):
        return BUILT_IN[config.scorer]
    arguments = dict(config.scorer)
    target = arguments.pop("_target_")
    try:
        with importable_cwd():
            return partial(pkgutil.resolve_name(target), **arguments)
    except Exception as error:  # the user's code can raise anything
        raise UserError(
            f"answers.scorer={target} can't be loaded: {type(error).__name__}: {error}"
        ) from error


def check_scorer(config: AnswersConfig, plan: Plan) -> None:
    """Refuses, before any load, a scorer that can't be loaded or that would give every answer zero."""
    load_scorer(config)
    if config.scorer == "auto":
        return
    references = [turn.reference for turn in plan.turns() if turn.reference is not None]
    if not references:
        raise UserError(
            "answers.scorer needs references: set workload=dataset and workload.columns.reference"
        )
    # These two give a reference no score even as its own answer if it is not a number, or not a letter.
    for reference in references if config.scorer in ("number", "choice") else ():
        if not BUILT_IN[config.scorer](reference, reference):
            raise UserError(
                f"answers.scorer={config.scorer} finds no {config.scorer} in the reference {reference!r:.80}"
            )


def score_run(folder: RunFolder, config: AnswersConfig) -> None:
    """Saves the scores in the records, so that opening a run never has to import the user's function."""
    folder.replace_records(scored(folder.read_records(), load_scorer(config)))


def scored(records: Iterable[Record], scorer: Scorer) -> Iterator[Record]:
    """Sets the score of each record that has a reference. A request that did not succeed scores zero."""
    for record in records:
        if record.reference is not None:
            record.score = _score(record, record.reference, scorer) if record.status == "ok" else 0.0
        yield record


def _score(record: Record, reference: str, scorer: Scorer) -> float:
    # A server without a reasoning parser leaves the reasoning in the text.
    answer = record.answer.rpartition("</think>")[2]
    try:
        score = float(scorer(answer, reference))
    except Exception as error:  # the user's code can raise anything
        raise UserError(
            f"answers.scorer failed on {record.id} with {type(error).__name__}: {error}"
        ) from error
    if not 0 <= score <= 1:
        raise UserError(
            f"answers.scorer gave {record.id} the score {score:g}, and a score must be from 0 to 1"
        )
    return score
