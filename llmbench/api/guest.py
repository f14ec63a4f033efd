"""Lets llmbench run inside another program, such as a notebook or a test, and leave that program as it was."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from llmbench.config.job import environment
from llmbench.core.errors import UserError, missing_packages_refused

NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1"}


@contextmanager
def as_guest(quiet: bool = False) -> Iterator[None]:
    """Inside the block, every mistake is a UserError."""
    with ExitStack() as stack:
        stack.enter_context(missing_packages_refused())
        stack.enter_context(environment(NO_TELEMETRY))
        stack.enter_context(_callers_loop_hidden())
        if quiet:
            from llmbench.report.progress import only_warnings

            stack.enter_context(only_warnings())
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as fault:
            raise UserError(str(fault)) from fault


@contextmanager
def _callers_loop_hidden() -> Iterator[None]:
    """asyncio refuses to start our event loop inside a running one, such as Jupyter's.

    The caller's loop is blocked until we return in any case. Staying on its thread keeps Ctrl-C working, which a
    helper thread would not. asyncio exports this function for the authors of event loops.
    """
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)
