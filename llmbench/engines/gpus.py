"""The GPUs of this machine that an engine uses, through NVML. With no NVIDIA driver there are none."""

import contextlib
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import psutil
import pynvml

from llmbench.config.engine import EngineConfig

MIN_MODEL_BYTES = 256 * 2**20  # less than a CUDA context takes
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
READINGS: dict[str, Callable[[Any], float]] = {
    "gpu_utilization": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "gpu_memory_gib": lambda gpu: _used_bytes(gpu) / 2**30,
    "gpu_power_w": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "gpu_energy_j": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
}


def _used_bytes(gpu: Any) -> int:
    """Used memory as nvidia-smi shows it. Version 1 of this call would add the memory that the driver reserves."""
    return int(pynvml.nvmlDeviceGetMemoryInfo(gpu, version=pynvml.nvmlMemory_v2).used)


def _all_gpus() -> Iterator[tuple[int, Any]]:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                yield index, pynvml.nvmlDeviceGetHandleByIndex(index)


def memory_in_use() -> dict[int, int]:
    """The bytes in use on each GPU, by its index."""
    used = {}
    for index, gpu in _all_gpus():
        with contextlib.suppress(pynvml.NVMLError):
            used[index] = _used_bytes(gpu)
    return used


def gpus_of_launched(pid: int, memory_before: dict[int, int], expected: int) -> list[Any]:
    """The GPUs that a launched server uses.

    In a container, NVML reports the host's process ids, which match none of ours. The server's GPUs are then
    those whose used memory grew while it started.
    """
    if gpus := _gpus_of_process(pid):
        return list(gpus.values())
    used = memory_in_use()
    grown = [
        gpu
        for index, gpu in _all_gpus()
        if used.get(index, 0) - memory_before.get(index, 0) > MIN_MODEL_BYTES
    ]
    return grown if len(grown) == expected else []  # otherwise another job started meanwhile


def gpus_of_attached(urls: list[str]) -> list[Any]:
    """The GPUs of the local processes that listen at these addresses.

    If one replica has no local GPU, as behind a tunnel, the list is empty. Otherwise the energy of some replicas
    would be reported as that of all.
    """
    addresses = [urlsplit(url) for url in urls]
    if not all(each.hostname in LOCAL_HOSTS for each in addresses) or not any(_all_gpus()):
        return []
    with contextlib.suppress(psutil.Error):
        listeners = [each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        pids = {each.laddr[1]: each.pid for each in listeners if each.pid and each.laddr}
        used = [_gpus_of_process(pids[each.port]) if each.port in pids else {} for each in addresses]
        return list(ChainMap(*used).values()) if all(used) else []
    return []


def devices_for(config: EngineConfig) -> set[str]:
    """The indices of the GPUs that a launch with this config would take."""
    indices = {}
    for index, gpu in _all_gpus() if config.gpu.name != "cpu" else ():
        with contextlib.suppress(pynvml.NVMLError):
            indices[pynvml.nvmlDeviceGetUUID(gpu)] = str(index)
    if not indices:
        return set()
    visible = config.env.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    devices = config.gpu.devices or (list(indices) if visible is None else re.findall(r"[^, ]+", visible))
    spreads = config.gpu.devices or (config.name == "llamacpp" and config.gpu.name == "auto")
    return {indices.get(each, each) for each in devices[: None if spreads else config.gpu.tensor_parallel]}


def _gpus_of_process(pid: int) -> dict[int, Any]:
    gpus = {}
    for index, gpu in _all_gpus():
        with contextlib.suppress(pynvml.NVMLError, psutil.Error):
            family = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
            if family & {user.pid for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}:
                gpus[index] = gpu
    return gpus


def gpu_names(gpus: list[Any]) -> list[str]:
    return [pynvml.nvmlDeviceGetName(gpu) for gpu in gpus]


def read_gpus(gpus: list[Any]) -> dict[str, float]:
    """Sums each reading over the GPUs, and averages utilization. A reading that one GPU lacks is left out."""
    values = {}
    for name, read in READINGS.items() if gpus else ():
        with contextlib.suppress(pynvml.NVMLError):
            values[name] = sum(map(read, gpus)) / (len(gpus) if name == "gpu_utilization" else 1)
    return values
