"""Logs runs to MLflow. MLflow is imported, and a store is contacted, only when one of these functions is called."""

from llmbench.tracking.runs import (
    Logged,
    close_parent,
    fetch_runs,
    forget_failed_stores,
    log_folder,
    log_run,
    open_parent,
)
from llmbench.tracking.ui import serve_ui

__all__ = [
    "Logged",
    "close_parent",
    "fetch_runs",
    "forget_failed_stores",
    "log_folder",
    "log_run",
    "open_parent",
    "serve_ui",
]
