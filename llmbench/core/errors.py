"""The one exception that users see as a message, with no traceback."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

# The modules that the full distribution installs and `llmbench-client` leaves out, with what each is needed for.
NOT_IN_CLIENT = {
    "mlflow": "An MLflow store that is not a tracking server",
    "pandas": "A data frame",
    "pyarrow": "Reading this file",
    "safetensors": "engine/lora=random",
    "torch": "The embedded engine",
    "transformers": "The embedded engine",
}


class UserError(Exception):
    """A mistake in a config, a file or a server's set-up. The message names the cause and the remedy."""


def require_package(module: str, needed_for: str) -> None:
    """Raises UserError if the module is not installed, without the cost of importing it."""
    if importlib.util.find_spec(module) is None:
        raise _not_installed(module, needed_for)


@contextmanager
def missing_packages_refused() -> Iterator[None]:
    """Turns a failed import of a package that the light client leaves out into a one-line message."""
    try:
        yield
    except ModuleNotFoundError as fault:
        module = (fault.name or "").partition(".")[0]
        if module not in NOT_IN_CLIENT:
            raise
        raise _not_installed(module, NOT_IN_CLIENT[module]) from None


def _not_installed(module: str, needed_for: str) -> UserError:
    packages = "torch transformers" if module in ("torch", "transformers") else module
    return UserError(
        f"{needed_for} needs {module}, which is not installed: run `pip install {packages}`, or install the "
        "full llmbench in place of llmbench-client"
    )
