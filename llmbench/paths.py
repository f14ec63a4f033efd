"""The bundled folders: inside the package when installed from a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE_DIR = Path(__file__).resolve().parent
_ROOT_DIR = _PACKAGE_DIR if (_PACKAGE_DIR / "conf").is_dir() else _PACKAGE_DIR.parent

CONF_DIR = _ROOT_DIR / "conf"
TRACES_DIR = _ROOT_DIR / "traces"
