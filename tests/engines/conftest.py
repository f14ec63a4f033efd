import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pynvml
import pytest

from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.engines.engine import open_engine
from tests import scripted

GIB = 2**30


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that launches the toy server starts two processes."""
    for item in items:
        if "toy_command" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve_toy(stack, no_collector_pauses):
    return lambda **traits: stack.enter_context(scripted.Toy(**traits))


@pytest.fixture
def opened(stack, tmp_path):
    def open_with(name="vllm", client=None, **keys):
        config = EngineConfig(name, **keys)
        return stack.enter_context(open_engine(config, client or ClientConfig(), tmp_path / "engine.log"))

    return open_with


@pytest.fixture
def toy_command(monkeypatch):
    monkeypatch.setattr("llmbench.engines.process.READY_POLL_S", 0.02)
    return [sys.executable, scripted.__file__]


@pytest.fixture
def cards(monkeypatch):
    """Three GPUs behind NVML's functions. The first version of the memory call adds what the driver reserves."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cards = [SimpleNamespace(used=GIB, pids=[], busy=20 * index, energy_mj=None) for index in range(3)]

    def energy_mj(card):
        if card.energy_mj is None:  # as on GPUs before Volta
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return card.energy_mj

    for name, function in {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetMemoryInfo": lambda card, version=None: SimpleNamespace(
            used=card.used + GIB * (not version)
        ),
        "DeviceGetUUID": lambda card: f"GPU-{card.busy // 20}",
        "DeviceGetComputeRunningProcesses": lambda card: [SimpleNamespace(pid=pid) for pid in card.pids],
        "DeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=card.busy),
        "DeviceGetPowerUsage": lambda _: 100_000,
        "DeviceGetTotalEnergyConsumption": energy_mj,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    return cards
