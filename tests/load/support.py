import json
import time

from llmbench.config.client import ClientConfig
from llmbench.load.driver import Hooks
from llmbench.load.pool import run_load
from llmbench.load.shard import Shard
from llmbench.plan import Conversation, Turn
from llmbench.redaction import Secrets
from llmbench.target import Target

SLACK_S = 0.002


class PlainBodies:
    path = "/v1/chat/completions"

    def encode(self, conversation, turn, answers):
        planned = conversation.turns[turn]
        body = {"messages": [planned.prompt], "max_tokens": planned.max_tokens, "answers": list(answers)}
        return json.dumps(body | {"user": conversation.request_id(turn)}).encode()

    def asked_tokens(self, turn):
        return None, None

    def count_tokens(self, text):
        return len(text.split())


def singles(count=1, tokens=2, every_s=None):
    times = [None if every_s is None else index * every_s for index in range(count)]
    return [Conversation(str(index), (Turn("hi", tokens, at_s=at_s),)) for index, at_s in enumerate(times)]


class Load:
    """Sends conversations, and keeps what came of it."""

    def __init__(
        self, server, conversations=None, concurrency=None, duration_s=None, ca_pem=None, watch=None, **client
    ):
        self.records = []
        target = Target(server.url, ca_pem=ca_pem)
        shard = Shard(
            conversations or singles(),
            concurrency,
            duration_s,
            target,
            PlainBodies(),
            ClientConfig(**client),
            Secrets(),
        )
        self.outcome = run_load(shard, Hooks(self._begin, self.records.append, lambda: watch and watch(self)))
        self.by_id = {record.id: record for record in self.records}

    def _begin(self, lead_s):
        self.origin = time.monotonic() + lead_s
        return self.origin

    def is_timed_by(self, record, milliseconds, write):
        return write[0] - SLACK_S <= self.origin + record.sent_s + milliseconds / 1000 <= write[1] + SLACK_S

    @property
    def only(self):
        (record,) = self.records
        return record

    @property
    def statuses(self):
        return [self.by_id[key].status for key in sorted(self.by_id, key=lambda each: (len(each), each))]
