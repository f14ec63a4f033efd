"""The trials of a sweeper plugin, as `trials.json` keeps them, and which of them is best."""

from pathlib import Path

from msgspec import Struct

from llmbench.core.run_folder import FORMAT, read_json, write_json

TRIALS_NAME = "trials.json"


class Trial(Struct):
    number: int
    """The number of the trial's folder in the sweep."""
    overrides: str
    values: dict[str, float] = {}
    """The value of each objective. It is empty if the trial failed."""
    error: str | None = None


class Trials(Struct):
    maximized: dict[str, bool]
    """For each objective, whether a higher value is better."""
    trials: list[Trial] = []
    format: int = FORMAT

    def ranked(self) -> list[Trial]:
        """The trials that have values, best first by the first objective."""
        return sorted((each for each in self.trials if each.values), key=self._scores, reverse=True)

    def best(self) -> list[Trial]:
        """The Pareto front. Of trials with equal values, the earliest stands for all."""
        front: list[Trial] = []
        for trial in self.ranked():  # in this order, only an earlier trial can beat a later one
            pairs = (zip(self._scores(other), self._scores(trial), strict=True) for other in front)
            if not any(all(theirs >= own for theirs, own in each) for each in pairs):
                front.append(trial)
        return front

    def _scores(self, trial: Trial) -> list[float]:
        return [trial.values[name] * (1 if is_max else -1) for name, is_max in self.maximized.items()]


def read_trials(sweep_path: Path) -> Trials | None:
    """None for a sweep that no sweeper plugin drove."""
    path = sweep_path / TRIALS_NAME
    return read_json(path, Trials) if path.is_file() else None


def write_trials(sweep_path: Path, trials: Trials) -> None:
    write_json(sweep_path / TRIALS_NAME, trials)
