"""Says how many of a stream's coming events may wait unread, from how the earlier replies ended.

A late read gets the time of its last packet. That is the last token's time too, unless the server pauses before
it closes the reply, or holds data back until its earlier data is read, as Nagle's algorithm does. And a late read
delays whatever waits for the reply's end. In those three cases a stream is read promptly from the earliest point
at which it might end.
"""

from llmbench.core.records import Record
from llmbench.load.stream_sample import Ticket

LAST_EVENTS = 3  # so many events before a reply's expected end are read promptly
MIN_REPLIES_TO_TRUST = 16
SHORT_REPLY_MARGIN = 0.5  # once a reply has had fewer events than tokens, the next may have far fewer
NEGLIGIBLE_PAUSE_SHARE = 0.001  # of the end-to-end time
HELD_EVENTS_PER_PACKET = 1.5


class Foresight:
    def __init__(self, are_ends_awaited: bool) -> None:
        self._are_ends_awaited = are_ends_awaited
        self._forced_replies = 0
        self._forced_share = 1.0  # the share of its max_tokens that no reply of a forced length ends before
        self._pauses_ms = self._e2els_ms = 0.0
        self._unread_events = self._unread_packets = 0

    def safe_share(self, is_length_forced: bool) -> float:
        """The share of its max_tokens up to which a reply may go unread."""
        must_see_end = (
            self._are_ends_awaited
            or self._pauses_ms > NEGLIGIBLE_PAUSE_SHARE * self._e2els_ms
            or self._unread_events > HELD_EVENTS_PER_PACKET * self._unread_packets
        )
        if not must_see_end:
            return 1.0
        return (
            self._forced_share if is_length_forced and self._forced_replies >= MIN_REPLIES_TO_TRUST else 0.0
        )

    def events_to_skip(self, ticket: Ticket, events_so_far: int) -> float:
        return self.safe_share(ticket.is_length_forced) * ticket.max_tokens - LAST_EVENTS - events_so_far

    def note_unread(self, events: int, packets: int) -> None:
        """That many events arrived in that many packets while nobody read them."""
        self._unread_events += events
        self._unread_packets += packets

    def note_reply(self, ticket: Ticket, events: int, record: Record, ended_ms: float) -> None:
        """A reply that failed in its middle counts as a short one."""
        if ticket.is_length_forced and events > LAST_EVENTS and record.status != "gave_up":
            self._forced_replies += 1
            if events < ticket.max_tokens:
                self._forced_share = min(self._forced_share, SHORT_REPLY_MARGIN * events / ticket.max_tokens)
        if record.e2el_ms is not None and ticket.timed_bytes is None:
            self._pauses_ms += ended_ms - record.e2el_ms
            self._e2els_ms += record.e2el_ms
