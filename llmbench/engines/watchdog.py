"""A script that leads an engine's process group, and ends the group when llmbench says so or is gone.

It is a process of its own because nothing inside llmbench runs after a SIGKILL.
"""

import contextlib
import os
import select
import signal
import sys
import time

import psutil

POLL_S = 0.05


def engine_processes(known: set[psutil.Process]) -> set[psutil.Process]:
    """The live ones among `known`, the group's members and their descendants, which may have left the group."""
    found = set(known)
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.getpgid(process.pid) == os.getpid() != process.pid:
                found.add(process)
    alive = set()
    for process in found:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.update([process, *process.children(recursive=True)])
    return alive


def main(parent_pid: int, grace_s: float) -> None:
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    # The pipe closes as soon as llmbench ends, unless a forked worker holds it open. The parent's id covers that.
    while os.getppid() == parent_pid and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    processes: set[psutil.Process] = set()
    for each in (signal.SIGTERM, signal.SIGKILL):
        processes = engine_processes(processes)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(each)
        deadline = time.monotonic() + grace_s
        while (processes := engine_processes(processes)) and time.monotonic() < deadline:
            time.sleep(POLL_S)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
