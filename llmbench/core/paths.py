"""Where llmbench is installed. Its folders are inside the package in a wheel, and beside it in a checkout."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE_DIR = Path(__file__).resolve().parents[1]
_ROOT_DIR = _PACKAGE_DIR if (_PACKAGE_DIR / "conf").is_dir() else _PACKAGE_DIR.parent

CONF_DIR = _ROOT_DIR / "conf"
TRACES_DIR = _ROOT_DIR / "traces"

DISTRIBUTIONS = ("llmbench", "llmbench-client")


def installed_version() -> str:
    from importlib.metadata import distributions

    return next((each.version for name in DISTRIBUTIONS for each in distributions(name=name)), "unknown")


@contextmanager
def importable_cwd() -> Iterator[None]:
    """Lets a `_target_` name a module in the current folder. Only `python -m` puts that on the import path."""
    before = list(sys.path)
    sys.path.append(str(Path.cwd()))
    try:
        yield
    finally:
        sys.path[:] = before
