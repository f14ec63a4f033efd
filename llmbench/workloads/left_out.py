"""Counts the rows of a file that are not replayed, for the run's notes and warnings."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

PLACES_NAMED = 5
REASONS_NAMED = 20
MAX_LEFT_OUT_SHARE = 0.1
NOT_A_REQUEST = "are not calls of a model"
REPEATED = "repeat an earlier row's id"


class UnusableRowError(Exception):
    """Raised for a row that is left out. Its message completes "3 rows that ...", as "failed" does."""


class LeftOut:
    """Counts the rows that are not replayed, and names the first few for each reason."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._places: dict[str, list[str]] = {}

    @property
    def count(self) -> int:
        return self._counts.total()

    def add(self, reason: str, place: str) -> None:
        self._counts[reason] += 1
        if self._counts[reason] <= PLACES_NAMED:
            self._places.setdefault(reason, []).append(place)

    @contextmanager
    def catching(self, place: str) -> Iterator[None]:
        try:
            yield
        except UnusableRowError as reason:
            self.add(str(reason), place)

    def warnings(self, total: int) -> dict[str, str]:
        """A replay that lacks many of the requests puts less load on the server than the traffic did."""
        others = sum(self._counts[reason] for reason in (NOT_A_REQUEST, REPEATED))
        lost, requests = self.count - others, total - others
        if lost <= MAX_LEFT_OUT_SHARE * requests:
            return {}
        return {
            "rows_left_out": f"{lost:,} of the file's {requests:,} requests are not replayed, so the server gets "
            "less load than the file describes. The notes on the data name these rows and the reasons."
        }

    def notes(self, total: int) -> list[str]:
        return [
            f"Left out {count:,} of {total:,} rows that {reason} "
            f"({', '.join(self._places[reason])}{', ...' if count > PLACES_NAMED else ''})."
            for reason, count in self._counts.most_common(REASONS_NAMED)
        ]
