"""The GPUs of this machine that an engine uses, through NVML. With no NVIDIA driver there are none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import psutil
import pynvml

MIN_MODEL_BYTES = 256 * 2**20  # less than a CUDA context takes
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
READINGS: dict[str, Callable[[Any], float]] = {
    "gpu_utilization": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "gpu_memory_gib": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used / 2**30,
    "gpu_power_w": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "gpu_energy_j": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
}


def _all_gpus() -> Iterator[tuple[int, Any]]:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                yield index, pynvml.nvmlDeviceGetHandleByIndex(index)


def memory_in_use() -> dict[int, int]:
    """Bytes, by the GPU's index."""
    used = {}
    for index, gpu in _all_gpus():
        with contextlib.suppress(pynvml.NVMLError):
            used[index] = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    return used


def gpus_of_launched(pid: int, memory_before: dict[int, int], expected: int) -> list[Any]:
    """In a container NVML knows the host's process ids. There the sign is memory taken during the start."""
    if gpus := _gpus_of_process(pid):
        return gpus
    used = memory_in_use()
    grown = [
        gpu
        for index, gpu in _all_gpus()
        if used.get(index, 0) - memory_before.get(index, 0) > MIN_MODEL_BYTES
    ]
    return grown if len(grown) == expected else []  # any other number is someone else's job too


def gpus_of_attached(url: str) -> list[Any]:
    """Those of the process that listens there. A tunnel to another machine has none."""
    parts = urlsplit(url)
    if parts.hostname in LOCAL_HOSTS and any(_all_gpus()):
        with contextlib.suppress(psutil.Error):
            for each in psutil.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN and each.pid and each.laddr[1:] == (parts.port,):
                    return _gpus_of_process(each.pid)
    return []


def _gpus_of_process(pid: int) -> list[Any]:
    gpus = []
    for _, gpu in _all_gpus():
        with contextlib.suppress(pynvml.NVMLError, psutil.Error):
            family = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
            if family & {user.pid for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}:
                gpus.append(gpu)
    return gpus


def gpu_names(gpus: list[Any]) -> list[str]:
    return [pynvml.nvmlDeviceGetName(gpu) for gpu in gpus]


def read_gpus(gpus: list[Any]) -> dict[str, float]:
    """Summed over the GPUs, but for utilization, which is their mean. A reading that one lacks is left out."""
    values = {}
    for name, read in READINGS.items() if gpus else ():
        with contextlib.suppress(pynvml.NVMLError):
            values[name] = sum(map(read, gpus)) / (len(gpus) if name == "gpu_utilization" else 1)
    return values
