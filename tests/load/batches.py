import time
from collections import Counter

from llmbench.load import batch_reader
from llmbench.load.batch_reader import BatchReader
from tests.load.support import Load, certified


class Batches:
    """Counts the batch reader's work, and lets a script wait for it."""

    def __init__(self, monkeypatch, serve):
        self.reads, self.other_reads = Counter(), 0
        self.stall_s = 0.0
        self._serve, self._adopted = serve, {}
        adopt, read, take_other = BatchReader.adopt, BatchReader._read, BatchReader._take_other

        def adopting(reader, connection, transport, ticket):
            adopt(reader, connection, transport, ticket)
            self._adopted |= {
                each.connection.getsockname(): each.tape
                for each in reader._timed.streams.values()
                if each.connection is connection
            }

        def reading(reader, passes, ready):
            streams = (passes.streams.get(descriptor) for descriptor, _ in ready)
            addresses = [each.transport.get_extra_info("sockname") for each in streams if each]
            time.sleep(self.stall_s)
            read(reader, passes, ready)
            self.reads.update(addresses)

        def taking_other(*arguments):
            self.other_reads += 1
            take_other(*arguments)

        monkeypatch.setattr(batch_reader, "MIN_STREAMS_TO_BATCH", 0)
        monkeypatch.setattr(BatchReader, "adopt", adopting)
        monkeypatch.setattr(BatchReader, "_read", reading)
        monkeypatch.setattr(BatchReader, "_take_other", taking_other)

    def load(self, script, conversations, tls=False, **options):
        def opened_script(call):
            address = call.connection.getpeername()
            self._adopted.pop(address, None)
            while address not in self._adopted and len(call.writes) < 1000:
                call.send(b":\n\n")
                time.sleep(0.005)
            script(call)

        context, ca_pem = certified() if tls else (None, None)
        server = self._serve(opened_script, tls=context)
        load = Load(server, conversations, ca_pem=ca_pem, **options)
        assert self.reads
        return load, [(load.by_id[call.body["user"]], call) for call in server.calls]

    def send_alone(self, call, data):
        """Returns once the client has read it."""
        tape = self._adopted[call.connection.getpeername()]
        before = tape.data.count(b"content")
        call.send(data)
        while tape.data.count(b"content") == before and not call.stopping.wait(0.002):
            pass
