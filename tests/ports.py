"""Ports for servers that take seconds to start."""

import itertools
import os
import socket
from contextlib import suppress

# The kernel hands out ports from 32768 up, so another test's server could get one of those before ours binds it.
# Each test process starts at its own place below that range, and above the ports of Ray's workers.
_candidates = itertools.count(20_000 + os.getpid() % 120 * 100)


def free_port():
    while True:
        port = next(_candidates)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
