import json
import ssl
import threading
import time

import trustme
from msgspec.structs import replace

from llmbench.config.client import ClientConfig
from llmbench.core.plan import Conversation, Lane, Plan, Source, Turn
from llmbench.core.records import Record
from llmbench.core.redaction import Secrets
from llmbench.endpoints.target import Request, Route, Target
from llmbench.load.coordinator import run_load
from llmbench.load.driver import LoadHooks
from llmbench.load.shard import Shard

SLACK_S = 0.002


class PlainBodies:
    def request(self, conversation, turn, answers):
        planned = conversation.turns[turn]
        body = {
            "messages": [planned.prompt],
            "max_tokens": planned.max_tokens,
            "answers": [each and each["content"] for each in answers[:turn]],
            "user": conversation.request_id(turn),
        }
        headers = (("x-tenant", conversation.tenant),) if conversation.tenant else ()
        return Request(Route("/chat/completions", headers), json.dumps(body).encode(), planned.max_tokens)

    def blank_record(self, conversation, turn):
        names = {"conversation": conversation.id, "turn": turn, "tenant": conversation.tenant}
        return Record(conversation.request_id(turn), "cancelled", endpoint="chat", **names)

    def count_tokens(self, text):
        return len(text.split())


def plan_of(conversations, concurrency=None, duration_s=None, **fields):
    return Plan.of(Lane(tuple(conversations), Source("test", "test"), 0, concurrency, duration_s, **fields))


def mix_of(**parts):
    def lane(name, part):
        conversations = [replace(each, id=f"{name}:{each.id}", tenant=name) for each in part.conversations]
        return replace(part.lanes[0], conversations=tuple(conversations), tenant=name)

    return Plan(tuple(lane(*each) for each in parts.items()), Source("mix", "mix"))


def shard_of(plan, targets=(), sticky=False, **client):
    return Shard.of(plan, targets, PlainBodies(), ClientConfig(**client), Secrets(), sticky=sticky)


def certified():
    """A server's TLS context, and the certificate that a client must trust."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context, authority.cert_pem.bytes().decode()


def singles(count=1, tokens=2, every_s=None):
    times = [None if every_s is None else index * every_s for index in range(count)]
    return [Conversation(str(index), (Turn("hi", tokens, at_s=at_s),)) for index, at_s in enumerate(times)]


class Ticks:
    """A `watch` that lets a script wait for the client to read, however busy the machine is."""

    def __init__(self):
        self._count, self._ticked = 0, threading.Condition()

    def __call__(self, _load):
        with self._ticked:
            self._count += 1
            self._ticked.notify_all()

    def wait(self):
        """Returns once the client's event loop has looked at its sockets several times."""
        with self._ticked:
            enough = self._count + 4
            assert self._ticked.wait_for(lambda: self._count >= enough, 30)


class Load:
    """Sends conversations, and keeps what came of it."""

    def __init__(
        self,
        server,
        work=None,
        concurrency=None,
        duration_s=None,
        ca_pem=None,
        watch=None,
        drain=None,
        **client,
    ):
        """`server` may be a list of replicas, and `work` is conversations or a whole plan."""
        self.records = []
        servers = server if isinstance(server, list) else [server]
        targets = [Target(each.url, {"X-Tenant": "none"}, ca_pem=ca_pem) for each in servers]
        plan = work if isinstance(work, Plan) else plan_of(work or singles(), concurrency, duration_s)
        hooks = LoadHooks(
            self._begin,
            self.records.append,
            lambda: watch and watch(self),
            lambda: bool(drain and drain(self)),
        )
        self.result = run_load(shard_of(plan, targets, **client), hooks)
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
