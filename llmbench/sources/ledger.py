"""The account of a file's rows and fields that are not replayed, for the run's notes and warnings."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

PLACES_NAMED = 5
NAMES_LISTED = 20
MAX_LEFT_OUT_SHARE = 0.1
FAILED = "failed"
NOT_A_REQUEST = "are not calls of a model"
REPEATED = "repeat another row's request"


class UnusableRowError(Exception):
    """Raised for a row that is left out. Its message completes "3 rows that ...", as "failed" does."""


@dataclass
class Ledger:
    rows: int = 0
    """The rows that have been read so far."""
    unused_fields: set[str] = field(default_factory=set)
    unsent_parameters: set[str] = field(default_factory=set)
    annotations: set[str] = field(default_factory=set)
    remarks: dict[str, None] = field(default_factory=dict)
    """Other notes on how the file was read, each once."""
    _counts: Counter[str] = field(default_factory=Counter)
    _places: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def leave_out(self, reason: str, places: Iterable[str], count: int = 1) -> None:
        if count:
            self._counts[reason] += count
            self._places[reason] += islice(places, PLACES_NAMED - len(self._places[reason]))

    def warnings(self) -> dict[str, str]:
        """A replay that lacks many of the requests puts less load on the server than the traffic did."""
        others = self._counts[NOT_A_REQUEST] + self._counts[REPEATED]
        lost, requests = self._counts.total() - others, self.rows - others
        if lost <= MAX_LEFT_OUT_SHARE * requests:
            return {}
        return {
            "rows_left_out": f"{lost:,} of the file's {requests:,} requests are not replayed, so the server gets "
            "less load than the file describes. The notes on the data name these rows and the reasons."
        }

    def notes(self) -> list[str]:
        rows = [
            f"Left out {count:,} of {self.rows:,} rows that {reason} "
            f"({', '.join(self._places[reason])}{', ...' if count > PLACES_NAMED else ''})."
            for reason, count in self._counts.most_common(NAMES_LISTED)
        ]
        fields = {
            "Logged parameters that are not sent": self.unsent_parameters,
            "Fields that are not used": self.unused_fields,
            "Annotations of messages that are not sent": self.annotations,
        }
        listed = (
            f"{what}: {', '.join(sorted(names)[:NAMES_LISTED])[:500]}."
            for what, names in fields.items()
            if names
        )
        return [*rows, *listed, *self.remarks]
