"""Logs runs to MLflow. MLflow is imported, and a store is contacted, only when one of these functions is called."""

from llmbench.tracking.runs import (
    Logged,
    fetch_runs,
    forget_failed_stores,
    log_result,
    log_run,
    open_parent,
)
from llmbench.tracking.ui import serve_ui

__all__ = [
    "Logged",
    "fetch_runs",
    "forget_failed_stores",
    "log_result",
    "log_run",
    "open_parent",
    "serve_ui",
]
