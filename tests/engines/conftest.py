import sys
from contextlib import ExitStack

import pytest

from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.engines.engine import open_engine
from tests.engines import toy_server


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve_toy(stack, no_collector_pauses):
    return lambda tls=None, **traits: stack.enter_context(
        toy_server.serving(toy_server.Toy(**traits), tls=tls)
    )


@pytest.fixture
def opened(stack, tmp_path):
    def open_with(name="vllm", client=None, **keys):
        config = EngineConfig(name, **keys)
        return stack.enter_context(open_engine(config, client or ClientConfig(), tmp_path / "engine.log"))

    return open_with


@pytest.fixture
def toy_command():
    return [sys.executable, toy_server.__file__]
